"""Copies of a VAE, a CLIP_VISION and a CLIP that look in the cache before they encode."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import Module

from ...models.twins import twin
from ...options import Options
from .lookup import Lookup, tidy_after

NO_TOWER = "it has no vision tower, so there is nothing to cache. Leave clip unconnected"
HOOKED = "hook LoRAs change its weights as it runs, so it was left uncached"
REPLACED = "another pack has replaced its {}, so it was left uncached"
TILED = "it ran out of memory and encoded in tiles, so that result was not kept"
TILED_FALLBACKS = ("encode_tiled_", "encode_tiled_1d", "encode_tiled_3d", "_encode_tiled_owned")
NOT_OPTIONS = ("patcher", "size", "slipstream_lookup")  # ComfyUI fills in `size` when asked


def _patches(patcher: ModelPatcher | None) -> list[object]:
    names = ("patches_uuid", "model", "object_patches", "injections", "load_device")
    values = [getattr(patcher, name, None) for name in names]
    return [str(values[0]), *values[1:]]  # a UUID counts by its value


def _identity(encoder: object) -> list[object]:
    """Returns all that decides an encoder's results: its class, network, options and patches."""
    options = {name: value for name, value in vars(encoder).items() if name not in NOT_OPTIONS}
    return [type(encoder), options, _patches(getattr(encoder, "patcher", None))]


def _picked(batch: torch.Tensor, positions: list[int]) -> torch.Tensor:
    return batch if len(positions) == len(batch) else batch[positions]


class Caching:
    slipstream_lookup: Lookup
    methods: tuple[str, ...]


class CachingVAE(Caching):
    methods = ("encode", "encode_tiled")

    def encode(self, pixel_samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._looked_up("encode", pixel_samples, args, kwargs)

    def encode_tiled(
        self, pixel_samples: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        return self._looked_up("encode_tiled", pixel_samples, args, kwargs)

    def _looked_up(
        self, method: str, pixels: torch.Tensor, args: tuple[object, ...], kwargs: Options
    ) -> torch.Tensor:
        identity, objections = [_identity(self), method, args, kwargs], list[str]()
        results = partial(self.slipstream_lookup.results, identity, objections=objections)

        def in_tiles(name: str, *args: object, **kwargs: object) -> object:
            objections.append(TILED)
            return getattr(self, name)(*args, **kwargs)

        view = copy.copy(self)
        if method == "encode":
            vars(view).update({name: partial(in_tiles, name) for name in TILED_FALLBACKS})

        def encode(batch: torch.Tensor) -> torch.Tensor:
            return getattr(super(CachingVAE, view), method)(batch, *args, **kwargs)

        # A video VAE mixes its frames, and so may one that we know nothing about.
        is_still = getattr(self, "latent_dim", None) == 2 or getattr(self, "not_video", False)
        if not is_still or len(pixels) <= 1:
            return results([pixels], lambda _: [encode(pixels)])[0]
        return torch.cat(results(pixels.split(1), lambda at: encode(_picked(pixels, at)).split(1)))


class CachingVision(Caching):
    methods = ("encode_image",)

    def encode_image(self, image: torch.Tensor, crop: bool = True, **kwargs: object) -> object:
        def encode(positions: list[int]) -> list[tuple[type, Options]]:
            output = inner(_picked(image, positions), crop=crop, **kwargs)
            fields = [_row(vars(output), i, len(positions)) for i in range(len(positions))]
            return [(type(output), row) for row in fields]

        inner = super().encode_image  # type: ignore[misc]
        identity = [_identity(self), crop, kwargs]
        results = self.slipstream_lookup.results(identity, image.split(1), encode)
        output, rows = results[0][0](), [row for _, row in results]
        vars(output).update({name: _joined([row[name] for row in rows]) for name in rows[0]})
        return output


def _row(fields: Options, index: int, count: int) -> Options:
    for name, value in fields.items():
        if isinstance(value, torch.Tensor | list) and len(value) != count:
            raise ValueError(
                f"Per-Image Encode Cache cannot divide this vision encoder's {name} among its "
                "images. Connect the encoder directly."
            )
    return {
        name: value[index : index + 1] if isinstance(value, torch.Tensor | list) else value
        for name, value in fields.items()
    }


def _joined(parts: list[Any]) -> object:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return torch.cat(parts) if torch.is_tensor(parts[0]) else parts[0]


class CachingCLIP(Caching):
    methods = ("encode_from_tokens", "generate")
    cond_stage_model: Module
    patcher: ModelPatcher

    def clone(self, *args: object, **kwargs: object) -> object:
        """Returns a clone that caches too, so that a LoRA loader after the node keeps the cache."""
        plain = super().clone(*args, **kwargs)  # type: ignore[misc]
        return _as(CachingCLIP, plain, self.slipstream_lookup)

    def encode_from_tokens_scheduled(self, *args: object, **kwargs: object) -> object:
        if self.patcher.forced_hooks is not None:
            self.slipstream_lookup.report(0, 0, 0.0, HOOKED)
        return super().encode_from_tokens_scheduled(*args, **kwargs)  # type: ignore[misc]

    def encode_from_tokens(self, *args: object, **kwargs: object) -> object:
        return self._with_cached_towers("encode_from_tokens", args, kwargs)

    def generate(self, *args: object, **kwargs: object) -> object:
        return self._with_cached_towers("generate", args, kwargs)

    def _with_cached_towers(self, method: str, args: tuple[object, ...], kwargs: Options) -> object:
        view: Any = copy.copy(self)

        def load_model(*args: object, **kwargs: object) -> object:
            # Only now does the shared model have this call's options and object patches.
            patcher = type(self).load_model(self, *args, **kwargs)  # type: ignore[attr-defined]
            view.cond_stage_model = _with_towers(self.cond_stage_model, self._preprocess_embed)
            return patcher

        if self.patcher.forced_hooks is None:
            view.load_model = load_model
        try:
            return getattr(super(CachingCLIP, view), method)(*args, **kwargs)
        finally:
            vars(view).clear()  # it refers to itself, and would keep the model alive

    def _preprocess_embed(
        self, tower: Any, embed: object, *args: object, **kwargs: object
    ) -> object:
        identity = [tower, _patches(self.patcher), args, kwargs]
        return self.slipstream_lookup.results(
            identity, [embed], lambda _: [tower.preprocess_embed(embed, *args, **kwargs)]
        )[0]


def _with_towers(module: Module, preprocess_embed: Callable[..., object]) -> Module:
    """Returns a twin whose vision towers call `preprocess_embed`, or `module` if it has none."""
    if hasattr(module, "preprocess_embed"):
        return twin(module, preprocess_embed=partial(preprocess_embed, module))
    children = {
        name: changed
        for name, child in module.named_children()
        if (changed := _with_towers(child, preprocess_embed)) is not child
    }
    return twin(module, children) if children else module


def cached_encoder(encoder: object, lookup: Lookup) -> object:
    kind = {"vae": CachingVAE, "clip": CachingCLIP, "clip_vision": CachingVision}[lookup.encoder]
    warning = next((REPLACED.format(name) for name in kind.methods if name in vars(encoder)), None)
    if kind is CachingCLIP:
        modules = getattr(encoder, "cond_stage_model", torch.nn.Module()).modules()
        warning = warning if any(hasattr(m, "preprocess_embed") for m in modules) else NO_TOWER
    if warning:
        lookup.report(0, 0, 0.0, warning)
        return encoder
    if hasattr(encoder, "patcher"):
        tidy_after(encoder.patcher.model)
    return _as(kind, copy.copy(encoder), lookup)


def _as(kind: type, encoder: object, lookup: Lookup) -> object:
    if not isinstance(encoder, kind):  # of two such nodes in a row, the later wins
        original: type = encoder.__class__
        encoder.__class__ = _subclass(kind, original)
    vars(encoder)["slipstream_lookup"] = lookup
    return encoder


@cache
def _subclass(kind: type, original: type) -> type:
    return type(original.__name__, (kind, original), {})
