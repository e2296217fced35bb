"""Two results side by side: their times, their pictures' fidelity, and the gates."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import av

from ...runtime.reporting.formats import lossy_reports
from ...runtime.reporting.ratios import (
    doubt_about,
    sampling_ms,
    with_sampling_alone,
    work_of,
    work_ratio,
)
from ...runtime.reporting.records import counted
from ..api.stages import STAGES
from ..media.fidelity import (
    AUDIO_SUFFIXES,
    SizesDiffer,
    has_sound,
    picture_fidelity,
    size_of,
    sound_fidelity,
)
from .results import Result

ROWS = {"total": "End to end", **STAGES, "steps": "Timed samplers' steps"}
LEAST_MS = 100  # The ratio of two shorter times is noise.
ENOUGH_PICTURES = 10
Table = tuple[list[str], list[list[str]]]


@dataclass(frozen=True)
class Pair:
    node: str
    label: str
    base: Path | None
    new: Path | None
    psnr: float | None = None
    ssim: float | None = None
    problem: str = ""  # why there are no figures
    is_sound: bool = False

    def figures(self) -> list[str]:
        if self.psnr is None:
            return [self.problem, "-"]
        return [
            "identical" if self.psnr == float("inf") else f"{self.psnr:.1f} dB",
            "-" if self.ssim is None else f"{self.ssim:.4f}",
        ]


@dataclass(frozen=True)
class Gates:
    min_speedup: float | None = None
    min_psnr: float | None = None
    require_skips: bool = False
    fail_on_warning: bool = False
    min_less_work: float | None = None
    # With this, nine in ten of each output must reach `min_psnr` or, without that, this fidelity.
    promised: float | None = None
    fidelity: float | None = field(default=None, compare=False)  # Pictures under it are listed.

    def in_words(self) -> list[str]:
        least = self.promised if self.min_psnr is None else self.min_psnr
        share = "every output" if self.promised is None else "nine pictures in ten"
        gates = (
            (self.min_speedup, "denoising is {:g}x as fast"),
            (self.min_less_work, "it does {:g}x less work"),
            (least, f"{{:g}} dB for {share}"),
            (self.require_skips or None, "every cache skips"),
            (self.fail_on_warning or None, "no node warns"),
        )
        return [words.format(value) for value, words in gates if value is not None]


class Comparison:
    def __init__(self, base: Result, new: Result, left_out: Sequence[str] = ()) -> None:
        """No node of ours counts the work of the samplers that are `left_out`."""
        self._left_out = left_out
        self.base, self.new = _without_warm_up(base, new), _without_warm_up(new, base)
        self.pairs = [
            pair
            for node in {**base.media, **new.media}
            for index, files in enumerate(
                zip_longest(*(r.media.get(node, []) for r in (base, new))), 1
            )
            for pair in _pairs(node, f"{new.label(node)} #{index}{new.seed_of(files[1])}", *files)
        ]

    def speedup(self, row: str) -> float | None:
        base, new = self.base.times_ms.get(row), self.new.times_ms.get(row)
        return base / new if base and new else None

    def less_work(self) -> float | None:
        """A base with no timed sampler is taken to be plain."""
        base, new = work_of(self.base.runs), work_of(self.new.runs)
        is_even = len(self.base.runs) == len(self.new.runs)
        return (base["done"] if is_even else new["plain"]) / new["done"] if new["done"] else None

    def times(self) -> Table:
        rows = []
        for row, label in ROWS.items():
            base, new = self.base.times_ms.get(row), self.new.times_ms.get(row)
            if base is not None and new is not None:
                speedup = self.speedup(row)
                is_noise = row not in ("total", "denoising", "steps") and min(base, new) < LEAST_MS
                ratio = f"{speedup:.2f}x" if speedup and not is_noise else "-"
                rows.append([label, f"{base:,.0f}", f"{new:,.0f}", f"{new - base:+,.0f}", ratio])
        return ["Stage", "Base (ms)", "New (ms)", "Difference", "Speed-up"], rows

    def fidelity(self) -> Table:
        return ["Output", "PSNR", "SSIM"], [[pair.label, *pair.figures()] for pair in self.pairs]

    def notes(self) -> Iterator[str]:
        """Yields the caches' messages, and any settings in which the two results differ."""
        for result in (self.base, self.new):
            if result.note:
                yield f"{result.name} holds no times. {result.note}"
        reports = (each for run in self.new.runs for each in lossy_reports(run))
        yield from dict.fromkeys(each["message"] for each in reports)
        if ratio := self.less_work():
            names = ", ".join(map(self.new.label, self._left_out))
            apart = f", leaving out {names}, which Slipstream does not see" if names else ""
            yield f"The new side did {ratio:.2f}x less work{apart}."
        speedup = self.speedup("denoising") or self.speedup("steps")
        if speedup and self.new.runs and self._differ_only_in_skipping():
            yield from filter(None, [doubt_about(speedup, work_ratio(self.new.runs))])
        for base, new in zip(self.base.runs, self.new.runs, strict=False):
            before, after = (
                {**run["settings"], "device": run["device"]["name"]} for run in (base, new)
            )
            for key in sorted(before.keys() & after.keys()):
                if before[key] != after[key]:
                    yield f"The runs differ in {key}: {before[key]} and {after[key]}."

    def _differ_only_in_skipping(self) -> bool:
        base, new = (
            [(run["settings"], run["device"], bool(run.get("parallel"))) for run in result.runs]
            for result in (self.base, self.new)
        )
        return base == new and any(map(lossy_reports, self.new.runs))

    def verdict(self, gates: Gates) -> list[str]:
        """Says whether it passed, which gates were set, and how close the pictures are."""
        words, pictures = "; ".join(gates.in_words()), self._decibels()
        lines = [f"Every gate passed: {words}." if words else "No gate was set."]
        if any(self.failures(gates)):
            lines = [f"It failed. The gates were: {words}."]
        if changed := [each for each in pictures if each < math.inf]:
            lines.append(
                f"The worst has {min(changed):.1f} dB, and the mean is {fmean(changed):.1f}."
            )
        if misses := self.misses(gates):
            count = f"{len(misses)} of {len(pictures)}"
            lines += [f"Under the fidelity of {gates.fidelity:g}: {count}.", *misses]
        if self.has_too_few(gates):
            lines.append(
                f"{counted(len(pictures), 'picture')} cannot show that nine in ten keep the "
                f"fidelity. Give --seeds or --cases for {ENOUGH_PICTURES} or more."
            )
        return lines

    def misses(self, gates: Gates) -> list[str]:
        scored = [(p, p.psnr) for p in self.pairs if p.psnr is not None and not p.is_sound]
        return [f"{p.label} has {db:.1f} dB." for p, db in scored if db < (gates.fidelity or 0)]

    def has_too_few(self, gates: Gates) -> bool:
        pictures = Counter(each.node for each in self.pairs if not each.is_sound)
        return (
            gates.fidelity is not None and 0 < max(pictures.values(), default=0) < ENOUGH_PICTURES
        )

    def _decibels(self) -> list[float]:
        return [each.psnr for each in self.pairs if each.psnr is not None and not each.is_sound]

    def failures(self, gates: Gates) -> Iterator[str]:
        """Yields a message for each gate that fails. A gate with nothing to measure fails too."""
        if gates.min_speedup is not None:
            speedup = self.speedup("denoising") or self.speedup("steps")
            if speedup is None:
                yield "--min-speedup: the two results have no denoising time to compare."
            elif speedup < gates.min_speedup:
                yield f"Denoising is {speedup:.3f}x as fast, not {gates.min_speedup:g}x or more."
        if gates.min_less_work is not None:
            if (ratio := self.less_work()) is None:
                yield "--min-less-work: the two results have no model calls to compare."
            elif ratio < gates.min_less_work:
                yield f"It did {ratio:.3f}x less work, not {gates.min_less_work:g}x or more."
        if (least := gates.promised if gates.min_psnr is None else gates.min_psnr) is not None:
            # Speed Up judges sound by its latent, so it promises nothing of a waveform.
            pairs = [p for p in self.pairs if gates.min_psnr is not None or not p.is_sound]
            yield from _under(pairs, least, gates.promised is not None)
        if gates.fail_on_warning:
            yield from (f"--fail-on-warning: {warning}" for warning in self.new.warnings)
        if gates.require_skips:
            cached = [run for run in self.new.runs if lossy_reports(run)]
            if not cached:
                yield "--require-skips: no Slipstream cache ran in the new result."
            for run in cached:
                if not run["calls_reused"]:
                    message = lossy_reports(run)[0]["message"]
                    yield f"At {self.new.label(run['sampler_node'])}, {message}"


def _under(pairs: list[Pair], least: float, spares_a_tenth: bool) -> Iterator[str]:
    if not pairs:
        yield "--min-psnr: the results hold no picture, video or sound."
    yield from (f"--min-psnr: {pair.label}: {pair.problem}." for pair in pairs if pair.psnr is None)
    for output in dict.fromkeys((pair.node, pair.is_sound) for pair in pairs):
        own = [pair for pair in pairs if (pair.node, pair.is_sound) == output]
        under = [pair for pair in own if pair.psnr is not None and not pair.psnr >= least]
        if len(under) > (math.ceil(len(own) / 10) if spares_a_tenth else 0):
            yield from (f"{p.label} has {p.psnr:.2f} dB, not {least:g} or more." for p in under)


def _without_warm_up(result: Result, other: Result) -> Result:
    """A wait leaves denoising only if both sides recorded it, or the ratio would favour one."""
    runs, is_even = [*result.runs, *other.runs], len(result.runs) == len(other.runs)
    waits = [name for name in ("loading_ms", "warmup_ms") if all(name in run for run in runs)]
    times = with_sampling_alone(
        result.times_ms, result.runs, [*waits, "extra_ms"] if is_even else ["extra_ms"]
    )
    steps = {"steps": sum(map(sampling_ms, result.runs))} if result.runs else {}
    return replace(result, times_ms=times | steps)


def _pairs(node: str, label: str, base: Path | None, new: Path | None) -> Iterator[Pair]:
    """Compares two files, and yields one pair for their pictures and one for any sound."""
    pair = Pair(node, label, base, new)
    if base is None or new is None:
        yield replace(pair, problem=f"only in {'base' if base else 'new'}")
        return
    try:
        if base.suffix.lower() not in AUDIO_SUFFIXES:
            try:
                psnr, ssim = picture_fidelity(base, new)
                yield replace(pair, psnr=psnr, ssim=ssim)
            except SizesDiffer:
                yield replace(pair, problem=f"sizes differ ({size_of(base)} and {size_of(new)})")
        pair = replace(pair, label=f"{label}, sound", is_sound=True)
        in_base, in_new = has_sound(base), has_sound(new)
        if in_base != in_new:
            yield replace(pair, problem=f"only in {'base' if in_base else 'new'}")
        elif in_base:
            yield replace(pair, psnr=sound_fidelity(base, new))
    except SizesDiffer:
        yield replace(pair, problem="lengths or channels differ")
    except (OSError, ValueError, IndexError, TypeError, av.FFmpegError) as error:
        yield replace(pair, problem=f"unreadable ({error})")
