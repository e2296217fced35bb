"""All that depends on the kind of a device: its clock, random state, memory and kernels.

torch has a module for each kind, such as `torch.cuda` or `torch.mps`, and they are much alike.
So this module asks what a kind can do, and names one only where asking does not tell.
"""

import ctypes
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import torch.distributed as dist

# Their events cannot be timed on every driver, so the host waits for them and reads its own clock.
TIMED_BY_THE_HOST = ("cpu", "mps", "xpu")

Mark = Any  # A moment on a clock: an event on the device's queue, or the host's seconds.
RandomState = dict[torch.device, torch.Tensor]


def _function(device: torch.device, name: str) -> Any:
    """Returns a function of the device's torch module, or None if this kind has no such one."""
    return getattr(getattr(torch, device.type, None), name, None)


def has_gpu() -> bool:
    kinds = (torch.cuda, torch.backends.mps, getattr(torch, "xpu", torch.cuda))
    return any(kind.is_available() for kind in kinds)


def name_of(device: torch.device) -> str:
    if name := _function(device, "get_device_name"):
        return str(name(device))
    return f"{platform.machine()} {device.type}, threads: {torch.get_num_threads()}"


def with_its_siblings(device: torch.device) -> list[torch.device]:
    """Returns every device of this one's kind."""
    count = _function(device, "device_count")
    if device.index is None or count is None:
        return [device]
    return [torch.device(device.type, index) for index in range(count())]


def select(device: torch.device) -> None:
    """Makes it the calling thread's current device."""
    if device.index is not None and (set_device := _function(device, "set_device")):
        set_device(device)


def wait_for(device: torch.device) -> None:
    """Returns when the device has done all that it has been given."""
    if synchronize := _function(device, "synchronize"):
        synchronize(*([] if device.index is None else [device]))


def return_freed_memory(like: torch.Tensor) -> None:
    """glibc keeps the pages of freed CPU tensors, which for a video latent add up to gigabytes."""
    if like.device.type == "cpu" and like.nbytes > 4e6 and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def has_nccl() -> bool:
    return bool(dist.is_available() and dist.is_nccl_available())


def random_state(*devices: torch.device) -> RandomState:
    """Returns the state of the CPU's default generator, and of each of these devices'."""
    readers = {device: _function(device, "get_rng_state") for device in devices}
    states = {device: read(device) for device, read in readers.items() if read}
    return states | {torch.device("cpu"): torch.get_rng_state()}


@contextmanager
def drawing_from(state: RandomState) -> Iterator[None]:
    """Inside, random numbers follow `state`. Afterwards they go on as if none had been drawn."""
    before = random_state(*state)
    _set_random_state(state)
    try:
        yield
    finally:
        _set_random_state(before)


def _set_random_state(state: RandomState) -> None:
    for device, values in state.items():
        if device.type == "cpu":
            torch.set_rng_state(values)
        else:
            _function(device, "set_rng_state")(values, device)


class Clock:
    """Times the work on a device, and follows its peak memory.

    Where it can, it puts events on the device's own queue, so that nothing waits until the end.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._event = None if device.type in TIMED_BY_THE_HOST else _function(device, "Event")
        self._allocators_peak = _function(device, "max_memory_allocated")
        self._allocated = _function(device, "current_allocated_memory")  # MPS keeps no peak.
        self._process, self._peak = psutil.Process(), 0
        self.kind = f"{device.type}_events" if self._event else "host"
        has_own_memory = self._allocators_peak or self._allocated
        self.memory_kind = f"{device.type}_allocated" if has_own_memory else "process_rss"
        if self._allocators_peak:
            _function(device, "reset_peak_memory_stats")(device)

    def mark(self) -> Mark:
        """Returns the moment at which the device has done all that it has been given so far."""
        if self._event is None:
            self.wait()  # Otherwise the device's queue would smear one step into the next.
            return time.perf_counter()
        event = self._event(enable_timing=True)
        event.record(_function(self.device, "current_stream")(self.device))
        return event

    def reached(self, mark: Mark) -> bool:
        return self._event is None or bool(mark.query())

    def wait(self) -> None:
        wait_for(self.device)

    def milliseconds(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end) if self._event else (end - start) * 1000)

    def note_memory(self) -> None:
        if self._allocators_peak is None:
            now = self._allocated() if self._allocated else self._process.memory_info().rss
            self._peak = max(self._peak, now)

    def peak_memory(self) -> int:
        return int(self._allocators_peak(self.device)) if self._allocators_peak else self._peak


def attention_and_log_sum_exp(*qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (batch, heads, tokens, channels), and uses whichever of torch's kernels exists."""
    q, aten = qkv[0], torch.ops.aten
    if q.device.type == "cpu":
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*qkv)
    elif has_flash_attention(q.device, q.dtype):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*qkv)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(*qkv, None, True)
    return out, lse[..., : q.shape[2]]  # CUDA pads its length.


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """torch's builds for Windows lack the kernel, however new the card is."""
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
