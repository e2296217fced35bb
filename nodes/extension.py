from comfy_api.latest import ComfyExtension, io

from .auto_cache import ApplyAutoCache
from .cache_dit import ApplyCacheDiT
from .encode_cache import EncodeCache
from .learn_profile import LearnProfile
from .measure_fidelity import MeasureFidelity
from .other_packs.replacements import register_replacements
from .parallel.parallel_vae_loader import ParallelVAELoader
from .parallel.sequence_parallel_loader import SequenceParallelLoader
from .server.graphs import register_graph_routes
from .server.profiles import register_routes
from .server.speed_up import register_speed_up
from .server.templates import register_titles
from .speed_up import SpeedUp
from .step_timing import StepTiming
from .teacache import ApplyTeaCache
from .timing_report import TimingReport


class SlipstreamExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_routes()
        register_graph_routes()
        register_speed_up()
        register_titles()
        await register_replacements()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            SpeedUp,
            ApplyTeaCache,
            ApplyCacheDiT,
            StepTiming,
            TimingReport,
            SequenceParallelLoader,
            ApplyAutoCache,
            EncodeCache,
            LearnProfile,
            MeasureFidelity,
            ParallelVAELoader,
        ]
