"""Compare two runs' times and outputs, and fail if the new one misses a gate."""

import argparse
import json
import math
from pathlib import Path

from ..compare.comparison import Comparison, Gates
from ..compare.html import render
from ..compare.results import read_result
from ..console import escaped, markdown_table, say


def number(text: str) -> float:
    if math.isnan(float(text)):  # no comparison with it could fail
        raise ValueError(text)
    return float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", type=Path, help="a folder of `slipstream run`, its run.json, or a timing report")
    add("new", type=Path, help="the same, to be judged against the base")
    add("--html", type=Path, metavar="FILE", help="default: comparison.html beside the new result")
    add_gate_flags(parser)


def add_gate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--min-speedup", type=number, metavar="X", help="fail unless denoising is X times as fast")
    add("--min-less-work", type=number, metavar="X", help="fail unless it computes X times less")
    add("--min-psnr", type=number, metavar="DB", help="fail if any output is under this")
    add("--require-skips", action="store_true", help="fail unless every cache skipped, and one ran")
    add_warning_flag(parser)


def add_warning_flag(parser: argparse.ArgumentParser) -> None:
    about = "fail if a Slipstream node warns, as of a missing profile"
    parser.add_argument("--fail-on-warning", action="store_true", help=about)


def gates_of(flags: argparse.Namespace) -> Gates:
    return Gates(
        flags.min_speedup,
        flags.min_psnr,
        flags.require_skips,
        flags.fail_on_warning,
        flags.min_less_work,
    )


def execute(flags: argparse.Namespace) -> int:
    page = flags.html or (flags.new if flags.new.is_dir() else flags.new.parent) / "comparison.html"
    return judge(Comparison(read_result(flags.base), read_result(flags.new)), gates_of(flags), page)


def judge(comparison: Comparison, gates: Gates, page: Path, as_json: bool = False) -> int:
    """Prints the tables and the verdict, writes the page, and returns the exit code."""
    failures = list(comparison.failures(gates))
    tables = [
        markdown_table(*table) for table in (comparison.times(), comparison.fidelity()) if table[1]
    ]
    verdict = comparison.verdict(gates)
    verdicts = [*map(escaped, verdict), *(f"**FAILED:** {escaped(each)}" for each in failures)]
    if as_json:
        promise = {"misses": comparison.misses(gates), "too_few": comparison.has_too_few(gates)}
        print(json.dumps(_fields(comparison, failures) | promise | {"page": str(page.resolve())}))
    else:
        print("\n\n".join([*tables, *map(escaped, comparison.notes()), *verdicts]))
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(render(comparison, verdict, failures, page), encoding="utf-8")
    say(f"The page is {page}")
    return int(bool(failures))


def _fields(comparison: Comparison, failures: list[str]) -> dict[str, object]:
    outputs = [
        {"node": pair.node, "label": pair.label, "problem": pair.problem or None, "ssim": pair.ssim}
        | {"psnr": None if pair.psnr == math.inf else pair.psnr}  # JSON has no infinity.
        for pair in comparison.pairs
    ]
    return {
        "ok": not failures,
        "failures": failures,
        "warnings": comparison.new.warnings,
        "speedup": comparison.speedup("denoising") or comparison.speedup("steps"),
        "less_work": comparison.less_work(),
        "outputs": outputs,
    }
