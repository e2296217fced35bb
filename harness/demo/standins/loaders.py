"""Loaders whose results go where ComfyUI's CLIP, CLIP_VISION, VAE and input image go."""

import zlib
from types import SimpleNamespace
from typing import Any

import comfy.latent_formats
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import ComfyExtension, io

from . import codec, words
from .cifar10 import Cifar10
from .pixel_models import KINDS, pixel_model

LARGEST_SIDE = 512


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
    """For a model whose latent is the picture, from -1 to 1."""

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.movedim(-1, 1) * 2 - 1

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return ((latent.float().cpu() + 1) / 2).clamp(0, 1).movedim(1, -1)


class VisionEncoder:
    """The demo Wan was trained without reference images, and ignores what this gives."""

    def encode_image(self, image: torch.Tensor, crop: bool = True) -> SimpleNamespace:
        return SimpleNamespace(penultimate_hidden_states=image.mean((1, 2))[:, None])


class DemoCLIPVisionLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("DemoCLIPVisionLoader", category="demo", outputs=[io.ClipVision.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(VisionEncoder())


class DemoLoadImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Image.Output(), io.Mask.Output()]
        inputs = [io.String.Input("image", tooltip="Each name gives a picture of its own.")]
        return io.Schema("DemoLoadImage", category="demo", inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, image: str) -> io.NodeOutput:
        generator = torch.Generator().manual_seed(zlib.crc32(image.encode()))
        latent = torch.randn(1, 16, 12, 12, generator=generator)
        pixels = codec.decode(latent * 0.3)
        return io.NodeOutput(pixels, torch.zeros(pixels.shape[:3]))


class DemoCLIPLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("DemoCLIPLoader", category="demo", outputs=[io.Clip.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(TextEncoder())


class DemoVAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Combo.Input("family", options=["flux", "wan", "cifar10"])]
        return io.Schema("DemoVAELoader", category="demo", inputs=inputs, outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls, family: str) -> io.NodeOutput:
        return io.NodeOutput(PixelAutoencoder() if family == "cifar10" else Autoencoder(family))


class DemoPretrainedLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Combo.Input("kind", options=list(KINDS))]
        outputs = [io.Model.Output()]
        return io.Schema("DemoPretrainedLoader", category="demo", inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, kind: str) -> io.NodeOutput:
        if "demo_pretrained" not in folder_paths.folder_names_and_paths:
            raise ValueError("This ComfyUI was started without the real weights (--pretrained).")
        (folder,) = folder_paths.get_folder_paths("demo_pretrained")
        return io.NodeOutput(pixel_model(Cifar10(folder), kind))


class DemoRandomText(io.ComfyNode):
    """Conditioning of any size, for models with random weights."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Int.Input(name) for name in ("tokens", "width", "pooled_width", "seed")]
        outputs = [io.Conditioning.Output()]
        return io.Schema("DemoRandomText", category="demo", inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, tokens: int, width: int, pooled_width: int, seed: int) -> io.NodeOutput:
        text = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed))
        return io.NodeOutput([[text, {"pooled_output": text[:, 0, :pooled_width]}]])


class DemoEmptyAudioLatent(io.ComfyNode):
    """For an LTX-2 with random weights, since core's node reads the shape from an audio VAE."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("DemoEmptyAudioLatent", category="demo", outputs=[io.Latent.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput({"samples": torch.zeros(1, 8, 6, 16), "type": "audio"})


class DemoInputCopy(io.ComfyNode):
    """In fp32, as the demo runs, EasyCache overwrites its input. A fair sweep gives it a copy."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            "DemoInputCopy",
            category="demo",
            inputs=[io.Model.Input("model")],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        return io.NodeOutput(with_input_copy(model))


def with_input_copy(model: ModelPatcher) -> ModelPatcher:
    def on_a_copy(executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return executor(x.clone(), *args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("diffusion_model", "input_copy", on_a_copy)
    return model


class StandInExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            DemoCLIPLoader,
            DemoCLIPVisionLoader,
            DemoEmptyAudioLatent,
            DemoLoadImage,
            DemoInputCopy,
            DemoPretrainedLoader,
            DemoRandomText,
            DemoVAELoader,
        ]
