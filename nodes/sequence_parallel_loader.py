import logging

import comfy.model_management
import comfy.sd
import folder_paths
import torch
from comfy_api.latest import io

from ..cache_backends.libraries import DIFFUSERS
from ..runtime.parallel.layout import LAYOUTS, Layout, choose_devices, has_nccl
from ..runtime.reporting import journal
from ..runtime.reporting.events import show_activity
from .inputs import CATEGORY, SPEED_WORDS

WEIGHT_DTYPES: dict[str, dict[str, object]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
DEFAULT_TIMEOUT = 900


class SequenceParallelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamSequenceParallelLoader",
            display_name="Sequence-Parallel Loader",
            category=CATEGORY,
            search_aliases=[*SPEED_WORDS, "gpu", "multi gpu", "raylight", "xdit"],
            description="Takes the place of Load Diffusion Model, and spreads each sample over "
            "several GPUs. Lossless. With one GPU it loads the model plainly.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folder_paths.get_filename_list("diffusion_models"),
                    tooltip="A FLUX.1 or Wan model. Every device holds all of its weights.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=list(WEIGHT_DTYPES),
                    tooltip="As in Load Diffusion Model.",
                ),
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="'auto' for every GPU, or a list such as 'cuda:0,cuda:1' or "
                    "'cpu,cpu'. Each entry gets a worker process.",
                ),
                io.Combo.Input(
                    "layout",
                    options=list(LAYOUTS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="How attention is divided. 'auto' takes Ulysses as far as the "
                    "heads divide evenly, and Ring for the rest.",
                ),
                io.Boolean.Input(
                    "cfg_parallel",
                    default=False,
                    optional=True,
                    tooltip="Above cfg 1, run cond and uncond at once, each on half of the "
                    "devices. It exchanges far less, so try it first on Wan.",
                ),
                io.Int.Input(
                    "timeout",
                    default=DEFAULT_TIMEOUT,
                    min=1,
                    max=86400,
                    optional=True,
                    advanced=True,
                    tooltip="Seconds that one model call may take before the workers "
                    "count as frozen.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="A model for any sampler, LoRA loader or cache.")],
        )

    @classmethod
    def execute(
        cls,
        unet_name: str,
        weight_dtype: str = "default",
        devices: str = "auto",
        layout: str = "auto",
        cfg_parallel: bool = False,
        timeout: int = DEFAULT_TIMEOUT,
    ) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        options = dict(WEIGHT_DTYPES[weight_dtype])
        on_cuda = comfy.model_management.get_torch_device().type == "cuda"
        chosen, why_not = choose_devices(devices, torch.cuda.device_count() * on_cuda, has_nccl())
        if chosen:
            starting = f"Starting {len(chosen)} workers, and loading the model in each…"
            show_activity(journal.executing_node(), starting)
            DIFFUSERS.load("Sequence-Parallel Loader")
            # Here, so that the other nodes load without diffusers and torch.distributed.
            from ..runtime.parallel.host.proxy import load_in_workers

            model = load_in_workers(path, options, chosen, layout, cfg_parallel, timeout)
            message = _description(model.model.remote.whole, cfg_parallel, chosen)
        else:
            model = comfy.sd.load_diffusion_model(path, model_options=options)
            message = f"Loaded plainly, with no workers: {why_not}"
        logging.getLogger("slipstream").info("Slipstream Sequence-Parallel Loader: %s", message)
        return io.NodeOutput(model, ui={"slipstream_note": [message]})


def _description(layout: Layout, cfg_parallel: bool, devices: tuple[str, ...]) -> str:
    text = f"Ready. {len(devices)} workers ({', '.join(devices)}) share each step."
    if cfg_parallel:
        text += " Above cfg 1, half of them take the prompt and half the negative prompt."
    return f"{text} Attention is divided as: {layout}."
