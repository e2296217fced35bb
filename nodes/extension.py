from comfy_api.latest import ComfyExtension, io

from .cache_dit import ApplyCacheDiT
from .step_timing import StepTiming
from .teacache import ApplyTeaCache
from .timing_report import TimingReport


class SlipstreamExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ApplyTeaCache, ApplyCacheDiT, StepTiming, TimingReport]
