"""The fidelity benchmark's cells as tables: every one, then each model's mean and worst."""

from collections.abc import Callable
from statistics import mean

from ...console import markdown_table
from .cells import HIGHEST_DB, Cell, Score
from .subjects import HELD_OUT

LARGEST_LOSS = 1.0  # It is in dB under the rival, with a sampler that adds no noise.
LEGEND = (
    f"PSNR in dB against the plain run, each picture capped at {HIGHEST_DB:g}: the mean, and then "
    "the tenth percentile. In brackets, how much less work was done, and how much of the plain "
    "pictures' fine detail is kept. No constant was chosen on a model that is held out."
)

Columns = dict[str, Callable[[Cell], Score | None]]
RIVALS: Columns = {
    "Auto Cache": lambda cell: cell.auto_cache,
    "Fewer steps": lambda cell: cell.fewer_steps,
    "EasyCache": lambda cell: cell.easycache,
}
POLICIES: Columns = {
    "Profile": lambda cell: cell.profile,
    "Fewer steps": lambda cell: cell.fewer_steps_as_profile,
    "Default": lambda cell: cell.auto_cache,
    "Profile at the default's work": lambda cell: cell.profile_at_same_work,
}


def report(cells: list[Cell]) -> str:
    parts = [_cells_table(cells, RIVALS, _over_fewer_steps)]
    # Plain pictures would flatter the means.
    skipping = [cell for cell in cells if cell.auto_cache.work_ratio > 1]
    for adds_noise, title in ((False, "Samplers that add no noise"), (True, "Samplers that do")):
        if group := [cell for cell in skipping if cell.adds_noise == adds_noise]:
            parts += [f"{title}:", _summary_table(group, RIVALS, _over_fewer_steps)]
    rivals = "Fewer steps do Auto Cache's work, and EasyCache has the threshold nearest to it."
    plain = f"The summaries leave out {len(cells) - len(skipping)} cells that it sampled plainly."
    return "\n\n".join([*parts, f"{LEGEND} {rivals} {plain}"])


def profile_report(cells: list[Cell]) -> str:
    cells = [cell for cell in cells if cell.profile]
    tables = (table(cells, POLICIES, _over_default) for table in (_cells_table, _summary_table))
    rivals = "Margins are over the default policy at its work, and fewer steps do the profile's."
    return "\n\n".join([*tables, f"{LEGEND} {rivals} Samplers that add noise take no profile."])


def _over_fewer_steps(cell: Cell) -> float:
    return cell.margin


def _over_default(cell: Cell) -> float:
    return cell.profile_margin


def _figures(cells: list[Cell], columns: Columns) -> list[str]:
    """Returns each column's mean over these cells."""
    found = ([score for cell in cells if (score := read(cell))] for read in columns.values())
    means = (zip(*(vars(score).values() for score in each), strict=True) for each in found)
    return [str(Score(*values)) if (values := list(map(mean, each))) else "" for each in means]


def _cells_table(cells: list[Cell], columns: Columns, margin: Callable[[Cell], float]) -> str:
    rows = [
        [str(cell.setting), f"{cell.speedup:g}", *_figures([cell], columns), f"{margin(cell):+.1f}"]
        for cell in cells
    ]
    return markdown_table(["Setting", "speedup", *columns, "Margin"], rows)


def _summary_table(cells: list[Cell], columns: Columns, margin: Callable[[Cell], float]) -> str:
    rows = []
    for model in dict.fromkeys(cell.setting.model for cell in cells):
        own = [cell for cell in cells if cell.setting.model == model]
        worst, losses = min(own, key=margin), sum(margin(cell) < -LARGEST_LOSS for cell in own)
        where = f"at {worst.auto_cache.psnr:.1f} dB: {worst.setting.sampling}, {worst.speedup:g}x"
        name = f"{model}, held out" if model in HELD_OUT else model
        figures = _figures(own, columns)
        rows.append([name, str(len(own)), *figures, str(losses), f"{margin(worst):+.1f} {where}"])
    return markdown_table(["Model", "Cells", *columns, "Losses", "Worst margin"], rows)
