import logging

import folder_paths
from comfy_api.latest import io

from ...runtime.devices import has_nccl
from ...runtime.libraries import require_distributed
from ...runtime.models.vaes import COVERED, divides_by_rows
from ...runtime.parallel.device_lists import (
    AUTO_WITHOUT_NCCL,
    DEFAULT_TIMEOUT,
    choose_devices,
    gpu_count,
)
from ...runtime.parallel.weights.files import VaeFile
from ...runtime.reporting import journal
from ...runtime.reporting.events import show_activity
from ..inputs import CATEGORY, SPEED_WORDS, timeout_input


class ParallelVAELoader(io.ComfyNode):
    HAS_INTERMEDIATE_OUTPUT = True  # ComfyUI then sends its note also where it reuses the VAE.

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamParallelVAELoader",
            display_name="Parallel VAE Loader",
            category=CATEGORY,
            search_aliases=[*SPEED_WORDS, "gpu", "multi gpu", "decode"],
            description="Takes the place of Load VAE, and spreads decoding and encoding over "
            "several GPUs, with no seams. With one GPU it loads the VAE plainly.",
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=folder_paths.get_filename_list("vae"),
                    tooltip=f"The VAEs of {COVERED} are spread. Another loads plainly.",
                ),
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="As in the Sequence-Parallel Loader. With the same devices, the two "
                    "share their workers.",
                ),
                timeout_input("one decoding"),
            ],
            outputs=[io.Vae.Output(tooltip="A VAE for any decode or encode node.")],
        )

    @classmethod
    def execute(
        cls, vae_name: str, devices: str = "auto", timeout: int = DEFAULT_TIMEOUT
    ) -> io.NodeOutput:
        file = VaeFile(folder_paths.get_full_path_or_raise("vae", vae_name))
        chosen, why_not = choose_devices(devices, gpu_count(), has_nccl())
        if why_not == AUTO_WITHOUT_NCCL:
            why_not = (
                "this torch has no NCCL, as on Windows. List the GPUs to exchange through RAM."
            )
        vae = file.load()
        if chosen and not divides_by_rows(vae.first_stage_model):
            chosen, why_not = (), f"only the VAEs of {COVERED} can be spread."
        if chosen:
            show_activity(journal.executing_node(), "Starting the workers…")
            require_distributed("Parallel VAE Loader")
            from ...runtime.parallel.host.vae import in_workers  # it needs torch.distributed

            vae = in_workers(vae, file, chosen, timeout)
            names = [str(rank) for rank in vae.first_stage_model.workers().ranks]
            message = f"Ready. {len(names)} workers ({', '.join(names)}) share each picture's rows."
        else:
            message = f"Loaded plainly, with no workers: {why_not}"
        logging.getLogger("slipstream").info("Slipstream Parallel VAE Loader: %s", message)
        return io.NodeOutput(vae, ui={"slipstream_note": [message]})
