"""Runs every variant on every seed. A trial's folder is named by its prompt, so a sweep resumes."""

import hashlib
import json
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from ..client import Client, Prompt
from ..compare.comparison import Comparison
from ..compare.results import Result, read_result
from ..errors import HarnessError, WorkflowFailed
from ..progress import say
from ..runner import RESULT_FILE, run_prompt, work
from .variants import Variant, applied, reseeded, timed, uncached

IDENTICAL_DB = 100.0  # stands for infinity in means and plots


@dataclass(frozen=True)
class Score:
    """Means over the seeds."""

    variant: Variant
    speedup: float  # of the samplers' wall clock
    work_ratio: float
    psnr: float
    ssim: float
    picture: Path


class Sweep:
    def __init__(
        self, client: Client, prompt: Prompt, folder: Path, seeds: int, timeout: float
    ) -> None:
        self.plain = uncached(prompt)
        self.left_out: dict[str, str] = {}  # a method that cannot run here, and why
        self._client, self._folder, self._seeds, self._timeout = client, folder, seeds, timeout
        self._warm = False
        say(f"Uncached, {seeds} seeds")
        self.baselines = self._trials(self.plain)
        if not self.baselines[0].pictures:
            raise HarnessError(
                "The workflow saves no picture or video, so fidelity cannot be measured."
            )

    def scores(self, variants: list[Variant]) -> list[Score]:
        scores = []
        for index, variant in enumerate(variants, 1):
            if variant.method in self.left_out:
                continue
            try:
                prompt = applied(self.plain, variant, self._client.object_info)
            except HarnessError as error:
                self.left_out[variant.method] = str(error)
                continue
            try:
                scores.append(self._score(variant, self._trials(prompt)))
            except WorkflowFailed as error:
                self.left_out[variant.method] = str(error)
                continue
            last = scores[-1]
            say(f"[{index}/{len(variants)}] {variant}: {last.speedup:.2f}x, {last.psnr:.1f} dB")
        return scores

    def _trials(self, prompt: Prompt) -> list[Result]:
        prompt = timed(prompt, self._client.object_info)
        return [self._trial(reseeded(prompt, offset)) for offset in range(self._seeds)]

    def _trial(self, prompt: Prompt) -> Result:
        devices = [device["name"] for device in self._client.system["devices"]]
        key = hashlib.sha256(json.dumps([prompt, devices], sort_keys=True).encode()).hexdigest()
        folder = self._folder / "trials" / key[:16]
        if not (folder / RESULT_FILE).is_file():
            shutil.rmtree(folder, ignore_errors=True)  # one that was cut short
            if not self._warm:
                self._client.execute(prompt, self._timeout)
                self._warm = True
            run_prompt(self._client, prompt, folder, self._timeout, every_node=False)
        return read_result(folder)

    def _score(self, variant: Variant, results: list[Result]) -> Score:
        pairs = [
            pair
            for both in zip(self.baselines, results, strict=True)
            for pair in Comparison(*both).pairs
        ]
        for pair in pairs:
            if pair.psnr is None:
                raise HarnessError(f"{variant}: {pair.label}: {pair.problem}.")
        before, after = (
            [run for result in side for run in result.runs] for side in (self.baselines, results)
        )
        return Score(
            variant,
            sum(run["total_ms"] for run in before) / sum(run["total_ms"] for run in after),
            sum(map(work, before)) / sum(map(work, after)),
            statistics.mean(min(pair.psnr or 0, IDENTICAL_DB) for pair in pairs),
            statistics.mean(pair.ssim or 0 for pair in pairs),
            first_picture(results[0]),
        )


def first_picture(result: Result) -> Path:
    return next(iter(result.pictures.values()))[0]
