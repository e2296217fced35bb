"""What a sweep's scores say."""

import numpy as np

from ..console import markdown_table
from .sweep import Score
from .variants import AUTO, METHODS, MULTISTEP, PROFILE, SPEED_UP


def frontier(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the (speed, fidelity) points that no other beats at both, slowest first."""
    kept: list[tuple[float, float]] = []
    for point in sorted(points, reverse=True):
        if not kept or point[1] > kept[-1][1]:
            kept.append(point)
    return kept[::-1]


def psnr_at(scores: list[Score], method: str, work_ratio: float) -> float | None:
    """Interpolates a method's best PSNR at a saving of work, or gives None if it saves less."""
    points = frontier(
        [(s.work_ratio, s.psnr) for s in scores if s.variant.method == method and s.work_ratio > 1]
    )
    if not points or work_ratio > points[-1][0] + 1e-9:
        return None
    ratios, values = zip(*points, strict=True)
    return float(np.interp(np.log(work_ratio), np.log(ratios), values))


def margins_table(scores: list[Score]) -> str:
    """Tabulates Auto Cache against its best rival with the same sampler, at the same work.

    For a profile, the default policy is one of the rivals.
    """
    rows = []
    for auto in (score for score in scores if score.variant.method in (AUTO, PROFILE)):
        others = (
            method for method in METHODS if method not in (SPEED_UP, PROFILE, auto.variant.method)
        )
        at = {method: psnr_at(scores, method, auto.work_ratio) for method in others}
        multistep = at.pop(MULTISTEP)
        rivals = {method: value for method, value in at.items() if value is not None}
        rival = ["-", "-"]
        if rivals:
            best = max(rivals, key=rivals.__getitem__)
            rival = [f"{rivals[best]:.1f} ({best})", f"{auto.psnr - rivals[best]:+.1f}"]
        profile = ", with a profile" if auto.variant.method == PROFILE else ""
        ratios = [f"{auto.variant.settings['speedup']:g}{profile}", f"{auto.work_ratio:.2f}x"]
        rows.append(
            [*ratios, f"{auto.psnr:.1f}", *rival, "-" if multistep is None else f"{multistep:.1f}"]
        )
    return markdown_table(
        ["speedup", "Less work", "Auto Cache (dB)", "Best rival", "Margin", MULTISTEP], rows
    )


def scores_table(scores: list[Score]) -> str:
    rows = [
        [
            str(s.variant),
            f"{s.speedup:.2f}x",
            f"{s.work_ratio:.2f}x",
            f"{s.psnr:.1f}",
            f"{s.tenth_percentile:.1f}",
            f"{s.ssim:.4f}",
        ]
        for s in sorted(scores, key=lambda score: score.speedup)
    ]
    return markdown_table(
        ["Variant", "Speed-up", "Less work", "PSNR (dB)", "Nine in ten keep", "SSIM"], rows
    )


def fastest(scores: list[Score], min_psnr: float, min_ssim: float, noise: float) -> Score | None:
    """Picks a faithful setting: of those within `noise` of the fastest, the one with least work."""
    good = [s for s in _saving(scores) if s.tenth_percentile >= min_psnr and s.ssim >= min_ssim]
    good = [score for score in good if score.speedup > 1 - noise]
    least = max((score.speedup for score in good), default=0) * (1 - noise)
    tied = (score for score in good if score.speedup >= least)
    return max(tied, key=lambda score: (score.work_ratio, score.tenth_percentile), default=None)


def why_nothing_helps(scores: list[Score]) -> str:
    causes = []
    if closest := max(_saving(scores), key=lambda score: score.tenth_percentile, default=None):
        causes.append(
            f"the most faithful setting that saves work, {closest.variant}, gives "
            f"{closest.tenth_percentile:.1f} dB in nine pictures of ten, and SSIM "
            f"{closest.ssim:.4f}, at {closest.speedup:.2f}x."
        )
    saving = {score.variant.method for score in _saving(scores)}
    # A method's last variant is its fastest.
    idle = {s.variant.method: s.messages for s in scores if s.variant.method not in saving}
    causes = causes or ["no setting saved any work."]
    return "\n".join([*causes, *(messages[0] for messages in idle.values() if messages)])


def _saving(scores: list[Score]) -> list[Score]:
    return [score for score in scores if score.work_ratio > 1]
