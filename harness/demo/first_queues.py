"""Speed Up's first queues on an empty store, each beside the plain run of its seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runtime.reporting.ratios import sampling_ms
from ..api.client import Client, Prompt
from ..console import markdown_table, say
from ..graphs.edits import bypassed
from ..graphs.values import reseeded
from ..media.fidelity import psnr, result_frames
from ..runner import run_prompt

QUEUES = 6


@dataclass(frozen=True)
class FirstQueue:
    report: dict[str, Any]
    milliseconds: float  # They include checks and their decoding.
    plain_milliseconds: float
    psnr: float


def first_queues(client: Client, prompt: Prompt, folder: Path, count: int) -> list[FirstQueue]:
    queues, sides = [], {"plain": bypassed(prompt, ["SlipstreamSpeedUp"]), "fast": prompt}
    for number in range(1, count + 1):
        say(f"  queue {number} of {count}")
        folders = [folder / f"queue-{number}-{side}" for side in sides]
        results = [
            run_prompt(client, reseeded(each, number), own, every_node=False)
            for each, own in zip(sides.values(), folders, strict=True)
        ]
        plain, fast = (result["runs"][0] for result in results)
        times = sampling_ms(fast) + fast["extra_ms"], sampling_ms(plain)
        queues.append(
            FirstQueue(fast["cache"], *times, psnr(*map(result_frames, results, folders)))
        )
    return queues


def first_queues_table(queues: list[FirstQueue]) -> str:
    rows, fast, plain = [], 0.0, 0.0
    for number, each in enumerate(queues, 1):
        fast, plain, report = fast + each.milliseconds, plain + each.plain_milliseconds, each.report
        work = f"{report['evaluations']} + {report['extra_evaluations']}".removesuffix(" + 0")
        rows.append(
            [
                str(number),
                f"{work} of {report['plain_evaluations']}",
                f"{each.plain_milliseconds / each.milliseconds:.2f}x",
                f"{plain / fast:.2f}x",
                "identical" if each.psnr == float("inf") else f"{each.psnr:.1f} dB",
            ]
        )
    header = ["Speed Up's queue", "Evaluations + check", "Speed-up", "So far", "PSNR"]
    return markdown_table(header, rows)
