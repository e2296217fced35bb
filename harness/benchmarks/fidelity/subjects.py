"""The models that the fidelity benchmark samples, each with its prompts and its decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_advanced import ModelSamplingSD3

from ...demo.pretrained import pretrained_folder
from ...demo.standins import words
from ...demo.standins.cifar10 import Cifar10
from ...demo.standins.loaders import Autoencoder, PixelAutoencoder
from ...demo.standins.pixel_models import pixel_model
from ...demo.swap import MODELS, require_demo_models
from .mixture import Mixture

PHOTOGRAPHS = {
    "a": ("astronaut", "coffee", "chelsea"),
    "b": ("rocket", "immunohistochemistry", "retina"),
}
MIXTURE_SIDE = 8
PROMPTS = (
    "red ball grass left",
    "blue box sand up",
    "white ring slate right",
    "yellow pyramid water down",
)


@dataclass(frozen=True)
class Subject:
    model: ModelPatcher
    latent: torch.Tensor
    text: torch.Tensor  # a prompt for each picture
    cfg: float
    decode: Callable[[torch.Tensor], torch.Tensor]

    def conditioning(self, negative: bool = False) -> list[Any]:
        text = torch.zeros_like(self.text) if negative else self.text
        return [[text, {"pooled_output": text.sum(1)}]]


def _pretrained(kind: str) -> Subject:
    model = pixel_model(Cifar10(str(pretrained_folder())), kind)
    return Subject(
        model, torch.zeros(6, 3, 32, 32), torch.zeros(6, 1, 1), 1, PixelAutoencoder().decode
    )


def _demo(family: str) -> Subject:
    require_demo_models()
    model = comfy.sd.load_diffusion_model(str(MODELS / f"demo_{family}.safetensors"))
    text, decode = torch.stack([words.embed(p) for p in PROMPTS]), Autoencoder(family).decode
    if family == "flux":
        return Subject(model, torch.zeros(8, 16, 12, 12), text.repeat(2, 1, 1), 1, decode)
    (shifted,) = ModelSamplingSD3().patch(model, 8)  # as the Wan workflows do
    return Subject(shifted, torch.zeros(4, 16, 3, 10, 10), text, 5, decode)


def _mixture(name: str, kind: str, cfg: float) -> Subject:
    model = pixel_model(Mixture(PHOTOGRAPHS[name], MIXTURE_SIDE), kind)
    text = torch.eye(len(PHOTOGRAPHS[name])).repeat(16, 1)[:, None]
    latent = torch.zeros(len(text), 3, MIXTURE_SIDE, MIXTURE_SIDE)
    return Subject(model, latent, text, cfg, PixelAutoencoder().decode)


BUILDERS: dict[str, Callable[[], Subject]] = {
    "cifar10-flow": partial(_pretrained, "flow"),
    "cifar10-eps": partial(_pretrained, "eps"),
    "demo-flux": partial(_demo, "flux"),
    "demo-wan": partial(_demo, "wan"),
    "mixture-a-flow": partial(_mixture, "a", "flow", 1),
    "mixture-a-eps": partial(_mixture, "a", "eps", 1),
    "mixture-b-flow": partial(_mixture, "b", "flow", 3),
    "mixture-b-eps": partial(_mixture, "b", "eps", 3),
}
HELD_OUT = ("mixture-b-flow", "mixture-b-eps")  # none of Auto Cache's constants was chosen on these


@cache
def subject(name: str) -> Subject:
    return BUILDERS[name]()
