from comfy_api.latest import ComfyExtension, io

from .auto_cache import ApplyAutoCache
from .cache_dit import ApplyCacheDiT
from .encode_cache import EncodeCache
from .learn_profile import LearnProfile
from .other_packs.replacements import register_replacements
from .routes import register_routes
from .sequence_parallel_loader import SequenceParallelLoader
from .step_timing import StepTiming
from .teacache import ApplyTeaCache
from .timing_report import TimingReport


class SlipstreamExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_routes()
        await register_replacements()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ApplyTeaCache,
            ApplyCacheDiT,
            StepTiming,
            TimingReport,
            SequenceParallelLoader,
            ApplyAutoCache,
            EncodeCache,
            LearnProfile,
        ]
