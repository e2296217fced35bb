"""Measure Fidelity: samples once more with no lossy speed-up, and compares the two results."""

import logging
import math
from dataclasses import dataclass
from statistics import fmean
from typing import TypedDict

import numpy as np
import torch
from comfy.model_management import (
    InterruptProcessingException,
    throw_exception_if_processing_interrupted,
)
from comfy.sd import VAE
from comfy.utils import ProgressBar

from ....cache_backends import similarity
from ....cache_backends.profiles.bands import Bands
from ...blocks.memory import MemoryPlan, free_sampling_memory
from ...reporting.events import show_activity
from ...reporting.ratios import doubt_about
from ...reporting.records import MethodReport, Note, method_report
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Method, MethodRun, Role, SampleAgain, Sampled
from ...sampling.timeline import Timeline
from . import baselines, pictures

LATENTS_HELD = 5  # They are the fast result, and two copies of each of the two inputs.
MOST_SSIM_PIXELS = 20e6  # Beyond this, SSIM takes every so many frames of a video.
TITLE = "Measure Fidelity:"
NO_SPEED_UP = Note(
    "there is nothing to compare, because no cache of Slipstream's or ComfyUI's is at work on this "
    "model. Add Speed Up.",
    is_warning=True,
)
LEARNING = Note(
    "there is nothing to compare, because Learn Auto Cache Profile turns the cache off. Bypass it.",
    is_warning=True,
)
NO_VAE = Note("That is on ComfyUI's rough latent preview. Connect a vae for the real picture.")


class PictureFidelity(TypedDict):
    psnr: float | None  # None where the two are equal
    ssim: float | None


class Figures(TypedDict, total=False):
    measured_on: str  # "vae", "preview" or "latent"
    psnr: float | None
    ssim: float | None
    pictures: list[PictureFidelity]
    file: pictures.PairFile


class FidelityReport(MethodReport, Figures):
    speedup: float
    plain_ms: float
    fast_ms: float
    baseline_reused: bool


@dataclass(frozen=True)
class FidelityMethod(Method):
    slot, role = "fidelity", Role.REPEATS

    vae: VAE | None

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        return job.holding(LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "FidelityRun":
        return FidelityRun(job, self.vae)


class FidelityRun(MethodRun):
    def __init__(self, job: SamplingJob, vae: VAE | None) -> None:
        self._job, self._vae = job, vae
        self.samples_again = bool(job.lossy or job.core_cache)
        self._failure = LEARNING if job.turned_off else NO_SPEED_UP
        if self.samples_again and (cause := job.why_it_cannot_repeat):
            self.samples_again = False
            self._failure = Note(f"nothing was measured, because {cause}.", is_warning=True)
        self._key = baselines.key_of(job) if self.samples_again else None
        self._baseline = baselines.recall(self._key)
        self._is_reused, self._is_plain = self._baseline is not None, False
        is_due = self.samples_again and self._baseline is None
        self.evaluations_ahead = job.schedule.steps if is_due else 0

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        # A cache changes nothing unless it skips. Of another lossy method, that is not known.
        if self._job.lossy == ["cache"] and first.timeline.is_plain():
            self._baseline = baselines.Baseline(first.latent.cpu(), first.timeline.sampling_ms())
            self._is_reused, self._is_plain = False, True
        if self._baseline is None:
            self._sample_plainly(sample_again)
        self._job.shared.plain_latent = self._baseline.latent if self._baseline else None

    def _sample_plainly(self, sample_again: SampleAgain) -> None:
        show_activity(self._job.nodes.get("fidelity"), "Sampling once more, with no speed-up…")
        try:
            plain = sample_again([])
        except Exception as error:  # the user's own picture is finished, and must not be lost
            self._failure = _failure("the plain run", error)
            return
        self._baseline = baselines.Baseline(plain.latent.cpu(), plain.timeline.sampling_ms())
        baselines.remember(self._key, self._baseline)

    def report(self, timeline: Timeline, latent: torch.Tensor) -> MethodReport:
        if self._baseline is None:
            return method_report(TITLE, self._failure)
        plain = self._baseline.latent.to(latent.device)
        if not (plain.isfinite().all() and latent.isfinite().all()):
            side = "fast" if plain.isfinite().all() else "plain"
            return method_report(TITLE, Note(f"the {side} run holds NaN or infinity.", True))
        try:
            figures, notes = self._compared(plain, latent)
        except Exception as error:  # as with a full disk
            return method_report(TITLE, _failure("the comparison", error))
        plain_ms, fast_ms = self._baseline.milliseconds, timeline.sampling_ms()
        speed = "{:.2f}x the speed ({:.2f} s against {:.2f} s)"
        if self._is_reused:  # Its time is from another moment, when the machine may have been busy.
            estimate = timeline.estimated_speedup() or timeline.work_ratio()
            plain_ms, speed = fast_ms * estimate, f"an estimated {speed}"
            notes.append(Note("The plain picture is the one from an earlier queue."))
        elif self._is_plain:
            notes.append(Note("Nothing was skipped, so no second run was needed."))
        elif doubt := doubt_about(plain_ms / fast_ms, timeline.work_ratio()):
            notes.insert(0, Note(doubt))
        speed = speed.format(plain_ms / fast_ms, fast_ms / 1000, plain_ms / 1000)
        headline = Note(f"{_in_words(figures)}, at {speed}.")
        asked, found = self._job.shared.asked_db or 0, figures.get("pictures", [figures])
        if any((each["psnr"] or math.inf) < asked for each in found):
            text = f"That is under the {asked:g} dB that Speed Up keeps for nine pictures in ten."
            notes.insert(0, Note(text, is_warning=True))
        if len(self._job.packed_shapes) > 1 and figures["measured_on"] != "latent":
            notes.append(Note("The sound is not measured."))
        report: FidelityReport = {
            **figures,
            "speedup": round(plain_ms / fast_ms, 3),
            "plain_ms": round(plain_ms, 3),
            "fast_ms": round(fast_ms, 3),
            "baseline_reused": self._is_reused,
            **method_report(TITLE, headline, *notes),
        }
        return report

    def _pictures(self, *latents: torch.Tensor) -> tuple[str, list[np.ndarray], list[Note]]:
        """Decodes both latents with the best decoder that works, and names that one."""
        notes = [] if self._vae else [NO_VAE]
        free_sampling_memory()
        for name, vae in (
            {"vae": self._vae, "preview": None} if self._vae else {"preview": None}
        ).items():
            try:
                found = pictures.pictures_of(self._job, list(latents), vae)
                return name, found, notes
            except pictures.NoPicture as why:
                cause = notes[0] if self._vae and notes else Note(f"{why}.", why.is_fault)
                notes = [cause, Note("So this is on the latent preview.")]
        return "latent", [], [cause, Note("So this is on the latent.")]

    def _compared(self, plain: torch.Tensor, fast: torch.Tensor) -> tuple[Figures, list[Note]]:
        measured_on, found, notes = self._pictures(plain, fast)
        if not found:
            psnr = Bands(self._job.packed_shapes, None).psnrs(plain, fast).mean(1).min()
            return {"measured_on": "latent", "psnr": round(float(psnr), 2), "ssim": None}, notes
        before, after = found
        pairs = list(zip(before, after, strict=True))
        psnrs = [similarity.psnr(*pair) for pair in pairs]
        show_activity(self._job.nodes.get("fidelity"), "Comparing the pictures…")
        frames = slice(None, None, math.ceil(before[0, ..., 0].size / MOST_SSIM_PIXELS))
        bar = ProgressBar(before[:, frames, 0, 0, 0].size)
        if (count := len(before[0, frames])) < before.shape[1]:
            notes.append(Note(f"SSIM is of {count} of the {before.shape[1]} frames."))

        def after_frame() -> None:
            throw_exception_if_processing_interrupted()
            bar.update(1)

        ssims = [similarity.ssim(a[frames], b[frames], after_frame) for a, b in pairs]
        changed = [psnr for psnr in psnrs if psnr < math.inf]
        mean_ssim = None if None in ssims else fmean(ssim or 0 for ssim in ssims)
        mean = _rounded(fmean(changed or [math.inf]), mean_ssim)
        if len(pairs) > 1 and changed:
            text = f"That is the mean of {len(pairs)}. The worst is shown, at {min(psnrs):.1f} dB."
            notes.insert(0, Note(text))
        figures: Figures = {
            "measured_on": measured_on,
            "psnr": mean["psnr"],
            "ssim": mean["ssim"],
            "pictures": list(map(_rounded, psnrs, ssims)),
            "file": pictures.save_pair(*pairs[psnrs.index(min(psnrs))]),
        }
        return figures, notes


def _rounded(psnr: float, ssim: float | None) -> PictureFidelity:
    return {
        "psnr": None if psnr == math.inf else round(psnr, 3),
        "ssim": None if ssim is None else round(ssim, 5),
    }


def _in_words(figures: Figures) -> str:
    if figures["psnr"] is None:
        return "the pictures are equal"
    ssim = "" if figures["ssim"] is None else f" and SSIM {figures['ssim']:.4f}"
    return f"PSNR {figures['psnr']:.1f} dB{ssim}"


def _failure(what: str, error: Exception) -> Note:
    if isinstance(error, InterruptProcessingException):  # an Exception in older ComfyUI
        raise error
    logging.getLogger("slipstream").debug("Measure Fidelity failed", exc_info=True)
    return Note(f"{what} failed ({type(error).__name__}: {error}).", is_warning=True)
