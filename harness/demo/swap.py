"""Makes a FLUX, Qwen-Image or Wan workflow run on the demo models: swaps loaders and sizes."""

import copy
from pathlib import Path

from ..client import Prompt
from ..errors import HarnessError
from ..server import ServerOptions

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
}
STANDS_IN = {"flux": "flux", "qwen": "flux", "wan": "wan"}  # by a word in the file's name
SIZED_NODES = ("EmptySD3LatentImage", "EmptyHunyuanLatentVideo", "WanImageToVideo")


def on_demo_models(prompt: Prompt) -> Prompt:
    family = _family(prompt)
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        kind = node["class_type"]
        if "unet_name" in node["inputs"]:
            node["inputs"].update(unet_name=f"demo_{family}.safetensors", weight_dtype="default")
        elif kind in ("CLIPLoader", "DualCLIPLoader"):
            node.update(class_type="DemoCLIPLoader", inputs={})
        elif kind == "VAELoader":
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
            "'flux', 'qwen' or 'wan', and this workflow has none, or several kinds."
        )
    return families[0]
