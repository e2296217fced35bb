"""A cluster beside local workers, the bytes between its hosts, and what follows for Wan 14B."""

import psutil

from ....runtime.parallel.device_lists import RAY_CPU, is_on_ray
from ....runtime.parallel.host.arrangement import Settings
from ....runtime.parallel.host.proxy import load_in_workers
from ...console import markdown_table, say
from ...demo.sampling import sample
from ...errors import HarnessError
from ..stopwatch import sampling_of, speedups
from .subjects import devices_of, latent_of, saved

STEPS, DEPTH, TOKENS = 6, 8, 3072
# Wan 14B at 832 x 480 and 81 frames, in bf16.
WAN_WIDTH, WAN_FFN, WAN_DEPTH = 5120, 13824, 40
WAN_TOKENS, WAN_TEXT, WAN_VALUE_BYTES = 32760, 512, 2
WAN_LATENT_BYTES = 16 * 21 * 60 * 104 * 4
TERAFLOPS, GIGABITS = (120, 450), (10, 100)


def _bytes_sent() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return sum(each.bytes_sent for name, each in counters.items() if name != "lo")


def _bytes_a_step(model: object, tokens: int, cfg: float) -> float:
    """Measures the bytes that this host sends in a step, leaving out what is sent once a run."""
    totals = []
    for steps in (1, 1, 3):
        before = _bytes_sent()
        sample(model, latent_of("Wan", tokens), steps, cfg=cfg)
        totals.append(_bytes_sent() - before)
    return (totals[2] - totals[1]) / 2


def wan_gain(sent: float, calls: int, teraflops: float, gigabits: float) -> float:
    """Estimates Wan 14B's speed-up on two hosts of one GPU, if sending never overlaps computing."""
    linear = 2 * WAN_TOKENS * WAN_WIDTH * (6 * WAN_WIDTH + 2 * WAN_FFN)
    attention = 4 * WAN_TOKENS * (WAN_TOKENS + WAN_TEXT) * WAN_WIDTH
    alone = calls * WAN_DEPTH * (linear + attention) / (teraflops * 1e12)
    return alone / (alone / 2 + sent * 8 / (gigabits * 1e9))


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    devices, tokens, width = devices_of(device_list), (lengths or [TOKENS])[0], width or 256
    if not is_on_ray(devices) or len(devices) != 2:
        raise HarnessError("--part traffic needs two hosts' devices: ray:2 or ray:cpu,cpu.")
    local = ("cpu", "cpu") if devices[0] == RAY_CPU else ("cuda:0", "cuda:1")
    with saved("Wan", width, DEPTH) as file:
        models = {"one process": file.load()} | {
            f"{layout}, {place}": load_in_workers(file, where, Settings(layout))
            for layout in ("ring", "ulysses")
            for place, where in (("local", local), ("on Ray", devices))
        }
        say("Measuring the speed")
        for model in models.values():
            sample(model, latent_of("Wan", 64), 1)
        variants = {
            name: sampling_of(model, latent_of("Wan", tokens), STEPS)
            for name, model in models.items()
        }
        measured = speedups(variants, rounds, lambda: None)  # a step ends on the CPU
        speeds = [[name, f"{speedup:.2f}x"] for name, speedup in measured.items()]
        print(markdown_table(["Workers", "Speed-up"], speeds))
        say("Measuring the bytes")
        value_bytes = models["one process"].model.get_dtype().itemsize
        tokens_grow = (WAN_TOKENS * WAN_WIDTH * WAN_DEPTH * WAN_VALUE_BYTES) / (
            tokens * width * DEPTH * value_bytes
        )
        cases = {  # the model, its calls in a step, and by how much Wan 14B's bytes are more
            "Ring 2": (models["ring, on Ray"], 1, tokens_grow),
            "Ulysses 2": (models["ulysses, on Ray"], 1, tokens_grow),
            "CFG 2": (
                load_in_workers(file, devices, Settings(cfg_parallel=True)),
                2,
                WAN_LATENT_BYTES / latent_of("Wan", tokens).nbytes,
            ),
        }
        rows = []
        for name, (model, calls, growth) in cases.items():
            sent = _bytes_a_step(model, tokens, cfg=float(calls))
            gains = (wan_gain(sent * growth, calls, t, g) for t in TERAFLOPS for g in GIGABITS)
            sizes = f"{sent / 1e6:.1f} MB", f"{sent * growth / 1e9:.2f} GB"
            rows.append([name, *sizes, *(f"{gain:.2f}x" for gain in gains)])
    links = [f"{t} TFLOP/s, {g} Gbit/s" for t in TERAFLOPS for g in GIGABITS]
    header = ["Layout", "Measured, a step", "Wan 14B, calculated", *links]
    print(f"\n{markdown_table(header, rows)}")
    print(f"\nRandom weights of width {width}, {DEPTH} blocks, {tokens} tokens, {rounds} rounds.")
    return True
