"""Per-Step Timing. Every run with a method is timed, so this one only has to be there."""

from ..blocks.memory import MemoryPlan
from ..sampling.job import SamplingJob
from ..sampling.method import Method, MethodRun, Role


class Timing(Method):
    slot, role = "timing", Role.WATCHES

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        return MethodRun()
