"""Makes a FLUX, Qwen-Image, Z-Image or Wan workflow run on the demo models."""

import copy
from dataclasses import replace
from pathlib import Path

from ..api.client import Prompt
from ..errors import HarnessError
from ..graphs.edits import bypassed
from ..server import ServerOptions
from .pretrained import pretrained_folder

MODELS = Path(__file__).with_name("models")
DEMO_SERVER = ServerOptions(
    isolated=True,
    model_folders=(("diffusion_models", MODELS),),
    packs=(Path(__file__).with_name("standins"),),
)
# The sizes that the models were trained at.
SIZES = {
    "flux": {"width": 96, "height": 96, "batch_size": 16},
    "wan": {"width": 80, "height": 80, "length": 9, "batch_size": 2},
    "cifar10": {"width": 32, "height": 32, "batch_size": 6},
    "large": {"width": 128, "height": 128, "batch_size": 6},
}
# The demo model that stands in for a file, by a word in the file's name.
STANDS_IN = {"flux": "flux", "qwen": "flux", "z_image": "flux", "wan": "wan"}
# They would replace the real weights' noise schedule with one that it was not trained on.
SHIFT_NODES = ("ModelSamplingFlux", "ModelSamplingSD3", "ModelSamplingAuraFlow")
LORA_NODES = ("LoraLoader", "LoraLoaderModelOnly")  # Their files fit only the real models.
SIZED_NODES = ("EmptySD3LatentImage", "EmptyHunyuanLatentVideo", "WanImageToVideo")


def with_pretrained_weights(options: ServerOptions) -> ServerOptions:
    """Adds the real weights' folder to a server's options, and downloads them the first time."""
    folders = (*options.model_folders, ("demo_pretrained", pretrained_folder()))
    return replace(options, model_folders=folders)


def on_demo_models(prompt: Prompt, pretrained: str | None = None) -> Prompt:
    """Swaps in the demo models or, with a `pretrained` kind, the real weights."""
    family = _family(prompt)
    if pretrained:
        if family != "flux":
            raise HarnessError("The real weights make pictures, so they cannot stand in for Wan.")
        family = "large" if pretrained == "large" else "cifar10"
        prompt = bypassed(prompt, SHIFT_NODES)
    prompt = copy.deepcopy(bypassed(prompt, LORA_NODES))
    for node in prompt.values():
        kind = node["class_type"]
        if "unet_name" in node["inputs"] and pretrained:
            if kind != "UNETLoader":
                raise HarnessError(f"The real weights are a UNet, which {kind} cannot load.")
            node.update(class_type="DemoPretrainedLoader", inputs={"kind": pretrained})
        elif "unet_name" in node["inputs"]:
            node["inputs"].update(unet_name=f"demo_{family}.safetensors", weight_dtype="default")
        elif kind in ("CLIPLoader", "DualCLIPLoader"):
            node.update(class_type="DemoCLIPLoader", inputs={})
        elif kind in ("VAELoader", "SlipstreamParallelVAELoader"):
            node.update(class_type="DemoVAELoader", inputs={"family": family})
        elif kind == "CLIPVisionLoader":
            node.update(class_type="DemoCLIPVisionLoader", inputs={})
        elif kind == "LoadImage":
            node.update(class_type="DemoLoadImage", inputs={"image": node["inputs"]["image"]})
        elif kind == "FluxKontextImageScale":  # would make it a megapixel
            size = {side: SIZES[family][side] for side in ("width", "height")}
            node["inputs"].update(size, upscale_method="area", crop="center")
            node["class_type"] = "ImageScale"
        elif kind in SIZED_NODES:
            node["inputs"].update(SIZES[family])
    return prompt


def require_demo_models() -> None:
    if not any(MODELS.glob("*.safetensors")):
        raise HarnessError("This copy of Slipstream has no demo models. A git clone has them.")


def _family(prompt: Prompt) -> str:
    files = " ".join(str(node["inputs"].get("unet_name", "")) for node in prompt.values()).lower()
    families = list({family for word, family in STANDS_IN.items() if word in files})
    if len(families) != 1:
        raise HarnessError(
            "The demo models stand in for a Load Diffusion Model node whose file is named "
            "'flux', 'qwen', 'z_image' or 'wan', and this workflow has none, or several kinds."
        )
    return families[0]
