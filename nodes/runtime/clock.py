"""Time and peak memory, measured the way the device needs."""

import platform
import time
from typing import Any

import psutil
import torch


class HostClock:
    kind = "host"
    memory_kind = "process_rss"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._process = psutil.Process()
        self._peak = 0

    def device_name(self) -> str:
        return f"{platform.machine()} {self.device.type}, threads: {torch.get_num_threads()}"

    def note_memory(self) -> None:
        self._peak = max(self._peak, self._process.memory_info().rss)

    def mark(self) -> Any:
        self.wait()  # else an accelerator's queue would smear one step into the next
        return time.perf_counter()

    def wait(self) -> None:
        synchronize = getattr(getattr(torch, self.device.type, None), "synchronize", None)
        if synchronize is not None:
            synchronize()

    def reached(self, mark: Any) -> bool:
        return True

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(end - start) * 1000

    def peak_memory(self) -> int:
        return self._peak


class CudaClock(HostClock):
    """Events on the device's own queue: nothing waits for the GPU until the run is over."""

    kind = "cuda_events"
    memory_kind = "cuda_allocated"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.reset_peak_memory_stats(device)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def note_memory(self) -> None:
        """The allocator keeps its own peak."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end))

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)


def clock_for(device: torch.device) -> HostClock:
    return CudaClock(device) if device.type == "cuda" else HostClock(device)
