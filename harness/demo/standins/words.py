"""The demo models' text encoder: the first known word of each kind, one-hot."""

import re

import torch

COLOURS = ("red", "yellow", "blue", "white", "purple", "orange")
SHAPES = ("ball", "box", "pyramid", "ring")
GROUNDS = ("grass", "sand", "water", "slate")
MOTIONS = ("left", "right", "up", "down")
KINDS = (COLOURS, SHAPES, GROUNDS, MOTIONS)
VOCABULARY = [word for kind in KINDS for word in kind]
TEXT_WIDTH = 32


def embed(prompt: str) -> torch.Tensor:
    """Returns one token for each kind of word. A kind that the prompt lacks gets a zero token."""
    words = re.findall(r"[a-z]+", prompt.lower())
    tokens = torch.zeros(len(KINDS), TEXT_WIDTH)
    for token, kind in zip(tokens, KINDS, strict=True):
        word = next((word for word in words if word in kind), None)
        if word is not None:
            token[VOCABULARY.index(word)] = 4.0
    return tokens
