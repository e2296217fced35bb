"""Runs every variant on every seed. A trial's folder is named by its prompt, so a sweep resumes."""

import hashlib
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...runtime.options import CARRIED, PINNED
from ...runtime.reporting.formats import lossy_reports
from ...runtime.reporting.ratios import sampling_ms
from ..api.client import Prompt
from ..batch.servers import Servers, Task
from ..batch.settling import settled
from ..compare.comparison import Comparison, Pair
from ..compare.results import Result, read_result
from ..console import say
from ..errors import HarnessError, ServerGone, WorkflowFailed
from ..graphs.edits import feeding
from ..graphs.values import reseeded
from ..media.fidelity import AUDIO_SUFFIXES
from ..runner import PROFILES, work
from .learning import learning_prompts, profile_name
from .variants import PROFILE, SPEED_UP, Variant, applied, timed, uncached

IDENTICAL_DB = 100.0  # stands for infinity in tables and plots
LEAST_TIMING_NOISE = 0.1
# Pictures of other prompts and seeds scatter by about this many dB, which a few seeds of one prompt
# cannot show. It counts as so many pictures.
USUAL_SPREAD, USUAL_PICTURES = 4.0, 8


@dataclass(frozen=True)
class Score:
    """One variant's speed and fidelity, over all seeds."""

    variant: Variant
    speedup: float  # of the samplers' wall clock
    work_ratio: float
    psnr: float  # It is the mean, and like the next two it is of the worst output.
    tenth_percentile: float
    ssim: float
    picture: Path | None
    messages: tuple[str, ...] = ()  # what its caches said


class Sweep:
    def __init__(
        self, servers: Servers, prompt: Prompt, folder: Path, seeds: int, timeout: float
    ) -> None:
        self.plain = uncached(prompt, servers.object_info)
        self.profile = profile_name(self.plain)
        self.left_out: dict[str, str] = {}  # a method that cannot run here, and why
        self._servers, self._folder, self._seeds, self._timeout = servers, folder, seeds, timeout
        self._by_outcome: dict[Hashable, Score] = {}
        reseeded(prompt, seeds - 1)  # fails now, rather than after a run
        say(f"Uncached, {seeds} seeds")
        self.baselines = self._trials(self.plain, range(seeds))
        if not self.baselines[0].media:
            raise HarnessError(
                "The workflow saves no picture, video or sound, so fidelity cannot be measured."
            )
        if not self.baselines[0].runs:
            raise HarnessError("No sampler of the workflow ran on a MODEL, so none can be tuned.")

    @property
    def timing_noise(self) -> float:
        """The share by which equal runs' times differ."""
        times = [_total([result], sampling_ms) for result in self.baselines]
        return max(LEAST_TIMING_NOISE, 1 - min(times) / max(times))

    def learn_profile(self) -> Path | None:
        """Learns a profile and returns a copy of its file, or notes why not and gives None."""
        say("Learning a profile, on other seeds")
        try:
            for prompt in learning_prompts(self.plain, self.profile, self._servers.object_info):
                # Timed, so that a server that has seen the prompt samples it again.
                result = self._trial(timed(prompt, self._servers.object_info), warms_up=False)
        except ServerGone:
            raise
        except HarnessError as error:
            self.left_out[PROFILE] = str(error)
            return None
        path = result.folder / PROFILES / f"{self.profile}.json"
        if not path.is_file():
            messages = (run["learning"]["message"] for run in result.runs if run.get("learning"))
            self.left_out[PROFILE] = next(messages, "No sampler ran while it learned.")
            return None
        return path

    def learn_speed_up(self, fidelity: float) -> list[Variant]:
        """Speed Up aims just at its fidelity, which a few seeds cannot prove. So it tries two."""
        found, folder = [], self._folder / "trials"
        try:
            for asked in (fidelity, fidelity + USUAL_SPREAD):
                variant = Variant(SPEED_UP, {"fidelity": min(max(asked, 10), 100)})
                prompt = applied(self.plain, variant, self._servers.object_info)
                plan = settled(self._servers, [prompt], self._timeout, folder).plan
                found.append(replace(variant, plan=plan))
        except ServerGone:
            raise
        except HarnessError as error:
            self.left_out[SPEED_UP] = str(error)
        return found

    def scores(self, variants: list[Variant]) -> list[Score]:
        scores = []
        for index, score in enumerate(self._servers.map(self._tried, variants), 1):
            if score:
                scores.append(score)
                figures = f"{score.speedup:.2f}x, {score.psnr:.1f} dB"
                say(f"[{index}/{len(variants)}] {score.variant}: {figures}")
        return scores

    def _tried(self, variant: Variant) -> Score | None:
        if variant.method in self.left_out:
            return None
        try:
            pinned = replace(variant, plan=variant.plan.replace(CARRIED, PINNED))
            prompt = applied(self.plain, pinned, self._servers.object_info)
        except HarnessError as error:
            self.left_out[variant.method] = str(error)
            return None
        try:
            return self._score(variant, prompt)
        except WorkflowFailed as error:
            self.left_out[variant.method] = str(error)
            return None

    def _trials(self, prompt: Prompt, offsets: range) -> list[Result]:
        prompt = timed(prompt, self._servers.object_info)
        return list(self._servers.map(self._trial, [reseeded(prompt, each) for each in offsets]))

    def _trial(self, prompt: Prompt, warms_up: bool = True) -> Result:
        identity = json.dumps([prompt, self._servers.devices], sort_keys=True)
        folder = self._folder / "trials" / hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._servers.run(Task(prompt, self._timeout, warms_up=warms_up), folder)
        return read_result(folder)

    def _score(self, variant: Variant, prompt: Prompt) -> Score:
        """Scores a variant. If it matches an earlier one on the first seed, it gets that score."""
        (first,) = self._trials(prompt, range(1))
        pairs = _pairs(variant, self.baselines[0], first)
        messages = tuple(each["message"] for run in first.runs for each in lossy_reports(run))
        outcome = (tuple(map(_pattern, first.runs)), tuple(pair.psnr for pair in pairs))
        if outcome not in self._by_outcome:
            idle = outcome[0] == tuple(map(_pattern, self.baselines[0].runs))
            idle = idle and all(pair.psnr == math.inf for pair in pairs)
            results = (
                self.baselines if idle else [first, *self._trials(prompt, range(1, self._seeds))]
            )
            for both in () if idle else zip(self.baselines[1:], results[1:], strict=True):
                pairs += _pairs(variant, *both)
            self._by_outcome[outcome] = Score(
                variant,
                _total(self.baselines, sampling_ms) / _total(results, sampling_ms),
                _total(self.baselines, work) / _total(results, work),
                *_worst_output(pairs),
                first_picture(first),
            )
        return replace(self._by_outcome[outcome], variant=variant, messages=messages)


def _pairs(variant: Variant, base: Result, new: Result) -> list[Pair]:
    pairs = Comparison(base, new).pairs
    for pair in pairs:
        if pair.psnr is None:
            raise HarnessError(f"{variant}: {pair.label}: {pair.problem}.")
    return pairs


def _worst_output(pairs: list[Pair]) -> tuple[float, float, float]:
    """Returns the output nodes' lowest mean PSNR, tenth percentile and SSIM, of changed files."""
    outputs: dict[tuple[str, bool], list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair.psnr != math.inf:
            outputs[pair.node, pair.is_sound].append(pair)
    psnrs = (statistics.fmean(pair.psnr or 0 for pair in own) for own in outputs.values())
    pictures = (own for (_, is_sound), own in outputs.items() if not is_sound)
    ssims = (statistics.fmean(pair.ssim or 0 for pair in own) for own in pictures)
    tenths = (tenth_percentile([pair.psnr or 0 for pair in own]) for own in outputs.values())
    return min([IDENTICAL_DB, *psnrs]), min([IDENTICAL_DB, *tenths]), min(ssims, default=1.0)


def tenth_percentile(decibels: list[float]) -> float:
    """It is the lower end of a normal prediction interval, whose spread is pooled with a prior."""
    count, mean = len(decibels), statistics.fmean(decibels)
    squares = USUAL_PICTURES * USUAL_SPREAD**2 + sum((each - mean) ** 2 for each in decibels)
    return mean - 1.28 * math.sqrt(squares / (USUAL_PICTURES + count - 1) * (1 + 1 / count))


def _pattern(run: dict[str, Any]) -> tuple[tuple[bool, int | None], ...]:
    return tuple((c["reused"], c["blocks_run"]) for step in run["steps"] for c in step["calls"])


def _total(results: list[Result], measure: Callable[[dict[str, Any]], float]) -> float:
    return sum(measure(run) for result in results for run in result.runs)


def first_picture(result: Result) -> Path | None:
    """Returns a result's first picture or video, preferring a sampler's to an input's preview."""
    samplers = {run["sampler_node"] for run in result.runs}
    nodes = sorted(result.media, key=lambda node: not samplers & feeding(result.prompt, [node]))
    files = (path for node in nodes for path in result.media[node])
    return next((path for path in files if path.suffix.lower() not in AUDIO_SUFFIXES), None)
