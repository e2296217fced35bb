"""Other nodes' ways of changing a model, each through ComfyUI's public patch API."""

import comfy.controlnet
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP


def seeded(*shape, seed=5):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def block_patch(model, index=1):
    def scaled(args, extra):
        results = extra["original_block"](args)
        return {**results, "img": results["img"] * 1.3 + 0.2}

    model = model.clone()
    model.set_model_patch_replace(scaled, "dit", "double_block", index)
    return model


def attention_override(model):
    model = model.clone()
    override = lambda attention, *args, **kwargs: attention(*args, **kwargs) * 3  # noqa: E731
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def unet_wrapper(model):
    model = model.clone()
    model.set_model_unet_function_wrapper(
        lambda apply, call: apply(call["input"], call["timestep"], **call["c"]) * 0.9
    )
    return model


def lora(model, strength=1.0):
    keys = model.model.state_dict()
    name = [k for k in keys if "blocks." in k and k.endswith(("ffn.2.weight", "mlp.2.weight"))][:2][
        -1
    ]
    prefix = name.removesuffix(".weight")
    layer = model.model.get_submodule(prefix)
    rows, columns = layer.out_features, layer.in_features
    weights = {
        f"{prefix}.lora_up.weight": seeded(rows, 4) * 0.3,
        f"{prefix}.lora_down.weight": seeded(4, columns) * 0.3,
    }
    return comfy.sd.load_lora_for_models(model, None, weights, strength, 0)[0]


def wrapped(model, wrapper, kind=WrappersMP.APPLY_MODEL):
    model = model.clone()
    model.add_wrapper_with_key(kind, wrapper.__name__, wrapper)
    return model


def offloaded(model):
    """As on a card with no room for any weight."""

    def offload(executor, patcher, *args, **kwargs):
        prepared = executor(patcher, *args, **kwargs)
        patcher.partially_unload(patcher.offload_device, patcher.model_size())
        assert patcher.model.model_lowvram
        return prepared

    return wrapped(model, offload, WrappersMP.PREPARE_SAMPLING)


def frozen_input(model, changes=1):
    """Gives the network the same input on every step, and lists what it answers."""
    first, answers = [], []

    def freeze(apply, call):
        first.append((call["input"].clone(), call["timestep"].clone()))
        x, sigma = first[0]
        if len(first) <= changes:  # so that a cache that calibrates itself has seen a change
            x, sigma = (value * (0.85 + 0.05 * len(first)) for value in (x, sigma))
        answers.append(apply(x.clone(), sigma, **call["c"]))
        return answers[-1]

    model = model.clone()
    model.set_model_unet_function_wrapper(freeze)
    return model, answers


class FixedControl(comfy.controlnet.ControlBase):
    """A ControlNet whose residuals are fixed, for the blocks of a tiny FLUX."""

    def __init__(self, width=128):
        super().__init__()
        self.width = width

    def get_control(self, x, *_):
        tokens = x.shape[-1] * x.shape[-2] // 4
        residuals = [seeded(1, tokens, self.width, seed=i).to(x.device) * 0.3 for i in range(4)]
        return {"input": residuals[:2], "output": residuals[2:]}
