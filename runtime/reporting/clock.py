"""Time and peak memory, measured the way the device needs."""

import platform
import time
from typing import Any, Protocol, TypeVar

import psutil
import torch

Mark = TypeVar("Mark")


class DeviceClock(Protocol[Mark]):
    device: torch.device
    kind: str
    memory_kind: str

    def device_name(self) -> str: ...

    def mark(self) -> Mark:
        """The moment at which the device has done all that it has been given so far."""

    def reached(self, mark: Mark) -> bool: ...

    def wait(self) -> None:
        """Until the device has reached every mark."""

    def milliseconds(self, start: Mark, end: Mark) -> float: ...

    def note_memory(self) -> None: ...

    def peak_memory(self) -> int: ...


class HostClock:
    kind = "host"
    memory_kind = "process_rss"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._process = psutil.Process()
        self._peak = 0

    def device_name(self) -> str:
        return f"{platform.machine()} {self.device.type}, threads: {torch.get_num_threads()}"

    def mark(self) -> float:
        self.wait()  # else an accelerator's queue would smear one step into the next
        return time.perf_counter()

    def reached(self, mark: float) -> bool:
        return True

    def wait(self) -> None:
        synchronize = getattr(getattr(torch, self.device.type, None), "synchronize", None)
        if synchronize is not None:
            synchronize()

    def milliseconds(self, start: float, end: float) -> float:
        return (end - start) * 1000

    def note_memory(self) -> None:
        self._peak = max(self._peak, self._process.memory_info().rss)

    def peak_memory(self) -> int:
        return self._peak


class CudaClock:
    """Events on the device's own queue: nothing waits for the GPU until the run is over."""

    kind = "cuda_events"
    memory_kind = "cuda_allocated"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.reset_peak_memory_stats(device)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        return bool(mark.query())

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def milliseconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end))

    def note_memory(self) -> None:
        """The allocator keeps its own peak."""

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)


Clock = DeviceClock[Any]


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else HostClock(device)
