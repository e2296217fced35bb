"""The fidelity benchmark's cells as tables: every one, then each model's mean and worst."""

from statistics import mean

from ...console import markdown_table
from .cells import HIGHEST_DB, Cell, Score
from .subjects import HELD_OUT

LARGEST_LOSS = 1.0  # dB under the rival, with a sampler that adds no noise


def report(cells: list[Cell]) -> str:
    parts = [_cells_table(cells)]
    for adds_noise, title in ((False, "Samplers that add no noise"), (True, "Samplers that do")):
        if group := [cell for cell in cells if cell.adds_noise == adds_noise]:
            parts += [f"{title}:", _summary_table(group)]
    parts.append(
        f"PSNR in dB against the plain run, a mean over pictures, each capped at {HIGHEST_DB:g}. "
        "In brackets, how much less work was done. Fewer steps do Auto Cache's work, and "
        "EasyCache has the threshold that comes nearest to it. cifar10 is real weights. No "
        "constant was chosen on a model that is held out."
    )
    return "\n\n".join(parts)


def profile_report(cells: list[Cell]) -> str:
    cells = [cell for cell in cells if cell.profile]
    names = ["Profile", "Fewer steps", "Default", "Profile at the default's work"]

    def figures(own: list[Cell]) -> list[str]:
        rows = [
            (c.profile, c.fewer_steps_as_profile, c.auto_cache, c.profile_at_same_work) for c in own
        ]
        return [_text(_mean(list(column))) for column in zip(*rows, strict=True)]

    each = [
        [str(cell.setting), f"{cell.speedup:g}", *figures([cell]), f"{cell.profile_margin:+.1f}"]
        for cell in cells
    ]
    summary = []
    for model in dict.fromkeys(cell.setting.model for cell in cells):
        own = [cell for cell in cells if cell.setting.model == model]
        worst = min(own, key=lambda cell: cell.profile_margin)
        losses = sum(cell.profile_margin < -LARGEST_LOSS for cell in own)
        where = f"{worst.profile_margin:+.1f}: {worst.setting.sampling}, {worst.speedup:g}x"
        name = f"{model}, held out" if model in HELD_OUT else model
        summary.append([name, str(len(own)), *figures(own), str(losses), where])
    return "\n\n".join(
        [
            markdown_table(["Setting", "speedup", *names, "Margin"], each),
            markdown_table(["Model", "Cells", *names, "Losses", "Worst margin"], summary),
            "PSNR in dB against the plain run, a mean over pictures, each capped at "
            f"{HIGHEST_DB:g}. In brackets, how much less work was done. Margins are the profile's "
            "over the default policy at the same work, and fewer steps do the profile's work. "
            "Samplers that add noise take no profile.",
        ]
    )


def _text(score: Score | None) -> str:
    return "" if score is None else str(score)


def _mean(scores: list[Score | None]) -> Score | None:
    found = [score for score in scores if score]
    if not found:
        return None
    return Score(mean(s.psnr for s in found), mean(s.work_ratio for s in found))


def _cells_table(cells: list[Cell]) -> str:
    header = ["Setting", "speedup", "Auto Cache", "Fewer steps", "EasyCache", "Margin"]
    rows = [
        [
            str(cell.setting),
            f"{cell.speedup:g}",
            *map(_text, (cell.auto_cache, cell.fewer_steps, cell.easycache)),
            f"{cell.margin:+.1f}",
        ]
        for cell in cells
    ]
    return markdown_table(header, rows)


def _summary_table(cells: list[Cell]) -> str:
    header = ["Model", "Cells", "Auto Cache", "Fewer steps", "EasyCache", "Losses", "Worst margin"]
    rows = []
    for model in dict.fromkeys(cell.setting.model for cell in cells):
        own = [cell for cell in cells if cell.setting.model == model]
        worst = min(own, key=lambda cell: cell.margin)
        rows.append(
            [
                f"{model}, held out" if model in HELD_OUT else model,
                str(len(own)),
                _text(_mean([cell.auto_cache for cell in own])),
                _text(_mean([cell.fewer_steps for cell in own])),
                _text(_mean([cell.easycache for cell in own])),
                str(sum(cell.margin < -LARGEST_LOSS for cell in own)),
                f"{worst.margin:+.1f} at {worst.auto_cache.psnr:.1f} dB: "
                f"{worst.setting.sampling}, {worst.speedup:g}x",
            ]
        )
    return markdown_table(header, rows)
