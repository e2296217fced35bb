from comfy.clip_vision import ClipVisionModel
from comfy.sd import CLIP, VAE
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..runtime.libraries import CACHETOOLS, XXHASH
from ..runtime.reporting import journal
from ..runtime.reporting.graph import NodeOrigin
from .inputs import CATEGORY, SPEED_WORDS

DEFAULT_SIZE_MB = 1024


class EncodeCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamEncodeCache",
            display_name="Per-Image Encode Cache",
            category=CATEGORY,
            search_aliases=[*SPEED_WORDS, "vae cache", "reference images"],
            description="Remembers each image that these encoders have encoded, so that changing "
            "one reference image, or the prompt, encodes only what is new. Lossless.",
            inputs=[
                io.Vae.Input("vae", optional=True, tooltip="A video counts as one item."),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="A text encoder that also reads images, such as Qwen-Image-Edit's.",
                ),
                io.ClipVision.Input("clip_vision", optional=True, tooltip="A vision encoder."),
                io.Int.Input(
                    "max_size_mb",
                    default=DEFAULT_SIZE_MB,
                    min=1,
                    max=1_000_000,
                    optional=True,
                    tooltip="The most RAM to use. The least recently used results go first.",
                ),
            ],
            outputs=[
                io.Vae.Output(tooltip="The VAE, with the cache on."),
                io.Clip.Output(tooltip="The text encoder, with the cache on."),
                io.ClipVision.Output(tooltip="The vision encoder, with the cache on."),
            ],
        )

    @classmethod
    def execute(
        cls,
        vae: VAE | None = None,
        clip: CLIP | None = None,
        clip_vision: ClipVisionModel | None = None,
        max_size_mb: int = DEFAULT_SIZE_MB,
    ) -> io.NodeOutput:
        # Here, so that the other nodes load without this one's libraries.
        for library in (CACHETOOLS, XXHASH):
            library.load("Per-Image Encode Cache")
        from ..runtime.methods.encode_cache.encoders import cached_encoder
        from ..runtime.methods.encode_cache.lookup import Lookup, store_for

        encoders = {"vae": vae, "clip": clip, "clip_vision": clip_vision}
        if all(encoder is None for encoder in encoders.values()):
            raise ValueError("Per-Image Encode Cache needs a vae, a clip or a clip_vision.")
        origin = NodeOrigin.of_executing_node()
        store = store_for(journal.executing_node(), max_size_mb * 1_000_000)
        outputs = [
            _missing(name)
            if encoder is None
            else cached_encoder(encoder, Lookup(store, origin, name))
            for name, encoder in encoders.items()
        ]
        return io.NodeOutput(*outputs)


def _missing(name: str) -> ExecutionBlocker | None:
    """In a graph, an output that is an error for any node that uses it."""
    message = f"Per-Image Encode Cache has no {name} to pass on. Connect its {name} input."
    return ExecutionBlocker(message) if journal.executing_node() else None
