"""Measure speed-ups and overheads, or fidelity, or run a soak test."""

import argparse
from importlib import import_module
from pathlib import Path

from ..errors import HarnessError
from ..host import PACK_ROOT, find_host
from .connection import count


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--devices", help="measure sequence parallelism on these instead, such as cpu,cpu")
    instead("--encode", action="store_true", help="measure Per-Image Encode Cache instead")
    instead("--fidelity", action="store_true", help="measure Auto Cache's fidelity instead")
    instead(
        "--full-size",
        choices=("flux", "wan-1.3b", "wan-14b"),
        help="measure the caches on a model of this size instead, through a server on a GPU",
    )
    instead("--rivals", action="store_true", help="measure the work for each rival's dB instead")
    instead("--speed-up", action="store_true", help="measure Speed Up's promise instead")
    instead("--day", action="store_true", help="measure it over a day of mixed work instead")
    instead("--replay", action="store_true", help="replay its rules on the trial tables instead")
    instead("--plot", type=Path, metavar="FILE", help="draw Speed Up against its rivals instead")
    instead("--transfer", action="store_true", help="measure a profile on other jobs instead")
    instead(
        "--usage",
        nargs="?",
        const="",
        metavar="DIR",
        help="count instead how much of the official templates' use the workers serve",
    )
    instead("--soak", action="store_true", help="queue 200 mixed prompts on one server instead")
    add(
        "--part",
        choices=("sequence", "sharded", "memory", "vae", "traffic"),
        default="sequence",
        help="with --devices: what to measure (default: %(default)s)",
    )
    add("--tokens", type=count, action="append", help="with --devices: only this length")
    add(
        "--comfy-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="with --full-size: pass to ComfyUI, as in --comfy-arg=--lowvram",
    )
    add("--comfyui", type=Path, metavar="DIR", help="your ComfyUI; run this with its Python")
    add("--cpu", action="store_true", help="sample on the CPU even where there is a GPU")
    add("--rounds", type=count, default=9, help="runs of each variant (default: %(default)s)")
    add("--width", type=int, help="a multiple of 128 (default: 512, or 1536 on a GPU)")
    add(
        "--pixels",
        type=int,
        help="the picture's side (default: 192; 1024 on a GPU, --encode or a large model)",
    )
    add = parser.add_argument_group(
        "with --fidelity, --rivals, or --speed-up and --model",
        "The first six may be repeated. Without them, all are drawn from.",
    ).add_argument
    add("--model", action="append", help="such as large-flow, demo-wan or large-b-eps")
    add("--scheduler", action="append")
    add("--sampler", action="append")
    add("--steps", type=count, action="append")
    add(
        "--roughness", action="append", help="bf16, or 0, 0.01, 0.03 or 0.1 of noise in its answers"
    )
    add("--speedup", type=float, action="append")
    add("--learn", action="store_true", help="learn a profile for each, and compare the policies")
    add("--settings", type=count, default=18, help="to draw for a model (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the draw and of the noise (default: %(default)s)")


def execute(flags: argparse.Namespace) -> int:
    if not (PACK_ROOT / "harness" / "benchmarks").is_dir():
        raise HarnessError("This copy of Slipstream has no benchmarks. A git clone has them.")
    if flags.soak:
        from ..benchmarks import soak

        return int(not soak.run_benchmark(find_host(flags.comfyui), flags.cpu))
    if flags.replay:
        from ..benchmarks.trials import replay

        return int(not replay.run_benchmark(flags.rounds, flags.seed))
    from ..library import import_comfyui

    import_comfyui(find_host(flags.comfyui).root, flags.cpu or "cpu" in (flags.devices or ""))
    if flags.full_size:
        from ..benchmarks import full_size

        host = find_host(flags.comfyui)
        full_size.run_benchmark(host, flags.full_size, flags.rounds, flags.comfy_arg)
        return 0
    if flags.usage is not None:
        from ..benchmarks import usage

        return int(not usage.run_benchmark(Path(flags.usage) if flags.usage else None))
    if flags.transfer:
        from ..benchmarks.fidelity import transfer

        transfer.run_benchmark(flags.seed)
        return 0
    if flags.day:
        from ..benchmarks.speed_up import day

        day.run_benchmark(flags.seed)
        return 0
    if flags.plot:
        from ..benchmarks.speed_up import rivals

        rivals.run_benchmark(flags.plot, flags.seed)
        return 0
    side = flags.pixels and flags.pixels // 8
    if flags.rivals:
        from ..benchmarks.fidelity import grid, same_fidelity

        axes = grid.Axes.chosen(
            *(flags.model or ["large-flow"], flags.scheduler or ["simple"]),
            *(flags.sampler or ["euler"], flags.steps or [same_fidelity.PUBLISHED_OF]),
            *(flags.roughness or ["0.01"], side),
        )
        same_fidelity.run_benchmark(axes.draw(flags.settings, flags.seed))
        return 0
    given = (flags.model, flags.scheduler, flags.sampler, flags.steps, flags.roughness, side)
    if flags.speed_up:
        from ..benchmarks.fidelity import grid
        from ..benchmarks.speed_up import steady

        jobs = steady.standard_cases(flags.seed)
        if flags.model:
            settings = grid.Axes.chosen(*given).draw(flags.settings, flags.seed)
            jobs = steady.drawn_cases(settings)
        return int(not steady.run_benchmark(jobs))
    if flags.fidelity:
        from ..benchmarks.fidelity import grid

        axes = grid.Axes.chosen(*given)
        return int(
            not grid.run_benchmark(axes, flags.speedup, flags.settings, flags.seed, flags.learn)
        )
    from ..benchmarks import caches, encode

    if flags.encode:
        return int(not encode.run_benchmark(flags.rounds, flags.pixels))
    if flags.devices:
        part = import_module(f"..benchmarks.parallel.{flags.part}", __package__)
        return int(not part.run_benchmark(flags.rounds, flags.width, flags.devices, flags.tokens))
    return int(not caches.run_benchmark(flags.rounds, flags.width, flags.pixels))
