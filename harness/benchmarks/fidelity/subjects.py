"""The models that the fidelity benchmark samples, each with its prompts and its decoder."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_advanced import ModelSamplingSD3

from ...demo.distil import distilled_flux
from ...demo.pretrained import pretrained_folder
from ...demo.standins import large, words
from ...demo.standins.cifar10 import Cifar10
from ...demo.standins.loaders import Autoencoder, PixelAutoencoder
from ...demo.standins.pixel_models import pixel_model
from ...demo.standins.sensitive import sensitive
from ...demo.swap import MODELS, require_demo_models
from .mixture import Mixture
from .roughness import roughened

PHOTOGRAPHS = {
    "a": ("astronaut", "coffee", "chelsea"),
    "b": ("rocket", "immunohistochemistry", "retina"),
}
MIXTURE_SIDE = 8
DISTILLED = "demo-flux-distilled"  # it runs only when asked for, and is for 8 euler steps
OTHER_PROMPTS = (
    "purple box water left",
    "orange ball slate down",
    "red ring sand up",
    "blue pyramid grass right",
)
PROMPTS = (
    "red ball grass left",
    "blue box sand up",
    "white ring slate right",
    "yellow pyramid water down",
)


@dataclass(frozen=True)
class Setting:
    model: str
    scheduler: str
    sampler: str
    steps: int
    seed: int
    roughness: str = "0"
    side: int | None = None  # It is the latent's, where that is not the model's usual one.

    @property
    def subject(self) -> "Subject":
        usual = subject(self.model, self.roughness)
        return usual.at_side(self.side) if self.side else usual

    @property
    def sampling(self) -> str:
        rough = "" if self.roughness == "0" else f", noise {self.roughness}"
        return f"{self.sampler}, {self.scheduler}, {self.steps} steps{rough}"

    def __str__(self) -> str:
        side = f", side {self.side}" if self.side else ""
        return f"{self.model}{side}, {self.sampling}"


@dataclass(frozen=True)
class Subject:
    model: ModelPatcher
    latent: torch.Tensor
    text: torch.Tensor  # a prompt for each picture
    cfg: float
    decode: Callable[[torch.Tensor], torch.Tensor]
    other_text: torch.Tensor  # prompts for a profile to learn from
    learning_batch: int = 1

    def for_learning(self, queue: int) -> "Subject":
        first = queue * self.learning_batch
        chosen = torch.arange(first, first + self.learning_batch) % len(self.other_text)
        return replace(self, latent=self.latent[: len(chosen)], text=self.other_text[chosen])

    def with_sensitive_decoder(self) -> "Subject":
        return replace(self, decode=lambda latent: sensitive(self.decode(latent)))

    def with_prompt(self, number: int) -> "Subject":
        """Returns one picture's job. On the demo models, `number` seeds the choice of words."""
        text = self.text[number % len(self.text)]
        if text.shape[-1] == words.TEXT_WIDTH:
            text = words.embed(" ".join(map(random.Random(number).choice, words.KINDS)))
        return replace(self, latent=self.latent[:1], text=text[None])

    def at_side(self, side: int) -> "Subject":
        return replace(self, latent=torch.zeros(*self.latent.shape[:-2], side, side))

    def conditioning(self, negative: bool = False) -> list[Any]:
        text = torch.zeros_like(self.text) if negative else self.text
        return [[text, {"pooled_output": text.sum(1)}]]


def _pretrained(kind: str) -> Subject:
    model = pixel_model(Cifar10(str(pretrained_folder())), kind)
    text = torch.zeros(6, 1, 1)
    return Subject(model, torch.zeros(6, 3, 32, 32), text, 1, PixelAutoencoder().decode, text)


def _demo(family: str, distilled: bool = False) -> Subject:
    require_demo_models()
    path = distilled_flux() if distilled else MODELS / f"demo_{family}.safetensors"
    model, decode = comfy.sd.load_diffusion_model(str(path)), Autoencoder(family).decode
    text, other = (torch.stack([*map(words.embed, each)]) for each in (PROMPTS, OTHER_PROMPTS))
    if family == "flux":
        return Subject(model, torch.zeros(8, 16, 12, 12), text.repeat(2, 1, 1), 1, decode, other)
    (shifted,) = ModelSamplingSD3().patch(model, 8)  # as the Wan workflows do
    return Subject(shifted, torch.zeros(4, 16, 3, 10, 10), text, 5, decode, other)


def _mixture(name: str, kind: str, cfg: float) -> Subject:
    model = pixel_model(Mixture(PHOTOGRAPHS[name], MIXTURE_SIDE), kind)
    text = torch.eye(len(PHOTOGRAPHS[name])).repeat(16, 1)[:, None]
    latent = torch.zeros(len(text), 3, MIXTURE_SIDE, MIXTURE_SIDE)
    crops = (32 // MIXTURE_SIDE) ** 2  # with as many values as one of the real weights' pictures
    return Subject(model, latent, text, cfg, PixelAutoencoder().decode, text, crops)


def _large_pretrained(kind: str) -> Subject:
    model = large.large_model(Cifar10(str(pretrained_folder())), kind)
    latent, text = torch.zeros(12, 3, large.SIDE, large.SIDE), torch.zeros(12, 1, 1)
    return Subject(model, latent, text, 1, large.LargeAutoencoder().decode, text)


def _large_mixture(name: str, kind: str, cfg: float) -> Subject:
    mixture = Mixture(PHOTOGRAPHS[name], MIXTURE_SIDE)
    text = torch.eye(len(PHOTOGRAPHS[name]))[:, None]
    if kind == "video":
        model, latent = large.video_model(mixture), torch.zeros(len(text), 3, 3, 64, 64)
    else:
        model, text = large.large_model(mixture, kind), text.repeat(2, 1, 1)
        latent = torch.zeros(len(text), 3, large.SIDE, large.SIDE)
    return Subject(model, latent, text, cfg, large.LargeAutoencoder().decode, text)


BUILDERS: dict[str, Callable[[], Subject]] = {
    "cifar10-flow": partial(_pretrained, "flow"),
    "cifar10-eps": partial(_pretrained, "eps"),
    "demo-flux": partial(_demo, "flux"),
    DISTILLED: partial(_demo, "flux", distilled=True),
    "demo-wan": partial(_demo, "wan"),
    "mixture-a-flow": partial(_mixture, "a", "flow", 1),
    "mixture-a-eps": partial(_mixture, "a", "eps", 1),
    "mixture-b-flow": partial(_mixture, "b", "flow", 3),
    "mixture-b-eps": partial(_mixture, "b", "eps", 3),
    "large-flow": partial(_large_pretrained, "flow"),
    "large-eps": partial(_large_pretrained, "eps"),
    "large-a-flow": partial(_large_mixture, "a", "flow", 1),
    "large-a-eps": partial(_large_mixture, "a", "eps", 4),
    "large-a-video": partial(_large_mixture, "a", "video", 4),
    "large-b-flow": partial(_large_mixture, "b", "flow", 3),
    "large-b-eps": partial(_large_mixture, "b", "eps", 3),
    "large-b-video": partial(_large_mixture, "b", "video", 3),
}
# No constant was chosen on these.
HELD_OUT = tuple(name for name in BUILDERS if "-b-" in name)


@cache
def subject(name: str, roughness: str | None = None) -> Subject:
    if roughness is None:
        return BUILDERS[name]()
    return replace(subject(name), model=roughened(subject(name).model, roughness))
