"""Loaders whose results go where ComfyUI's CLIP, CLIP_VISION, VAE and input image go."""

import zlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import comfy.latent_formats
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import ComfyExtension, io

from . import codec, words
from .cifar10 import Cifar10
from .large import LargeAutoencoder, large_model
from .pixel_models import pixel_model
from .sensitive import SensitiveAutoencoder

LARGEST_SIDE = 512
NODES: list[type[io.ComfyNode]] = []
Function = TypeVar("Function", bound=Callable[..., Any])


class TextEncoder:
    def tokenize(self, text: str, **_: Any) -> str:
        return text

    def encode_from_tokens_scheduled(self, text: str) -> list[Any]:
        tokens = words.embed(text)[None]
        return [[tokens, {"pooled_output": tokens.sum(1)}]]


class Autoencoder:
    """The sampler undoes a real VAE's scale and shift, so this one applies them."""

    def __init__(self, family: str) -> None:
        self._is_video = family == "wan"
        formats = comfy.latent_formats
        self._format = formats.Wan21() if self._is_video else formats.Flux()

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.shape[1] > LARGEST_SIDE:  # Qwen's nodes scale every reference to a megapixel
            pixels = torch.nn.functional.interpolate(pixels.movedim(-1, 1), 96, mode="area")
            pixels = pixels.movedim(1, -1)
        latent = codec.encode_video(pixels)[None] if self._is_video else codec.encode(pixels)
        return self._format.process_out(latent)

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        latent = self._format.process_in(latent.float().cpu())
        if self._is_video:
            return torch.stack([codec.decode_video(video) for video in latent])
        return codec.decode(latent)


class PixelAutoencoder:
    """The VAE of a model whose latent is the picture itself, scaled from -1 to 1."""

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.movedim(-1, 1) * 2 - 1

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return ((latent.float().cpu() + 1) / 2).clamp(0, 1).movedim(1, -1)


class VisionEncoder:
    """The demo Wan was trained without reference images, and ignores what this gives."""

    def encode_image(self, image: torch.Tensor, crop: bool = True) -> SimpleNamespace:
        return SimpleNamespace(penultimate_hidden_states=image.mean((1, 2))[:, None])


def _node(name: str, inputs: list[Any], *outputs: Any) -> Callable[[Function], Function]:
    """Registers a function as the node `name`. With several outputs, it returns a tuple."""

    def register(function: Function) -> Function:
        def define_schema(cls: type) -> io.Schema:
            sockets = [kind.Output() for kind in outputs]
            return io.Schema(name, category="demo", inputs=inputs, outputs=sockets)

        def execute(cls: type, **given: object) -> io.NodeOutput:
            result = function(**given)
            return io.NodeOutput(*result) if len(outputs) > 1 else io.NodeOutput(result)

        methods = {"define_schema": classmethod(define_schema), "execute": classmethod(execute)}
        NODES.append(type(name, (io.ComfyNode,), {"__module__": __name__, **methods}))
        return function

    return register


_node("DemoCLIPLoader", [], io.Clip)(TextEncoder)
_node("DemoCLIPVisionLoader", [], io.ClipVision)(VisionEncoder)


@_node(
    "DemoLoadImage",
    [io.String.Input("image", tooltip="Each name gives a picture of its own.")],
    io.Image,
    io.Mask,
)
def _load_image(image: str) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(zlib.crc32(image.encode()))
    pixels = codec.decode(torch.randn(1, 16, 12, 12, generator=generator) * 0.3)
    return pixels, torch.zeros(pixels.shape[:3])


@_node(
    "DemoVAELoader", [io.Combo.Input("family", options=["flux", "wan", "cifar10", "large"])], io.Vae
)
def _load_vae(family: str) -> object:
    if family == "large":
        return SensitiveAutoencoder(LargeAutoencoder())
    return PixelAutoencoder() if family == "cifar10" else Autoencoder(family)


@_node("DemoPretrainedLoader", [io.Combo.Input("kind", options=["flow", "eps", "large"])], io.Model)
def _load_pretrained(kind: str) -> ModelPatcher:
    if "demo_pretrained" not in folder_paths.folder_names_and_paths:
        raise ValueError("This ComfyUI was started without the real weights (--pretrained).")
    (folder,) = folder_paths.get_folder_paths("demo_pretrained")
    return large_model(Cifar10(folder)) if kind == "large" else pixel_model(Cifar10(folder), kind)


@_node(
    "DemoRandomText",
    [io.Int.Input(name) for name in ("tokens", "width", "pooled_width", "seed")],
    io.Conditioning,
)
def _random_text(tokens: int, width: int, pooled_width: int, seed: int) -> list[Any]:
    """Makes conditioning of any size, for models with random weights."""
    text = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed))
    return [[text, {"pooled_output": text[:, 0, :pooled_width]}]]


@_node("DemoEmptyAudioLatent", [], io.Latent)
def _empty_audio() -> dict[str, object]:
    """Serves an LTX-2 with random weights, since core's node reads the shape from an audio VAE."""
    return {"samples": torch.zeros(1, 8, 6, 16), "type": "audio"}


@_node("DemoInputCopy", [io.Model.Input("model")], io.Model)
def with_input_copy(model: ModelPatcher) -> ModelPatcher:
    """In fp32, as the demo runs, EasyCache overwrites its input. A fair sweep gives it a copy."""

    def on_a_copy(executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return executor(x.clone(), *args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("diffusion_model", "input_copy", on_a_copy)
    return model


class StandInExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES
