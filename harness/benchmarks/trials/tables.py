"""The recorded trial tables, on which Speed Up's priors are fitted and its rules are replayed."""

import csv
import gzip
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np

from ....cache_backends.deciding.records import FastKind, Score, Settings

FILE = Path(__file__).with_name("trials.csv.gz")
# Each is a model and the noise in its answers. Nothing is fitted or chosen on the second group.
FITTED = (
    *("large-flow 0.01", "large-a-flow 0.01", "large-a-eps 0.01", "large-a-video 0.01"),
    *("demo-flux 0.01", "demo-wan 0.01"),
)
HELD_OUT = (
    *("large-b-flow 0.01", "large-b-eps 0.03", "large-b-video 0.01"),
    *("cifar10-flow 0.01", "demo-flux-distilled 0.01", "mixture-b-flow 0.01"),
)
DECODERS = ("own", "sensitive")
FALL_TO_ONE = 10  # Under the least recorded budget, dB fall by this much down to one evaluation.


@dataclass(frozen=True)
class Recorded:
    """One picture, sampled at several budgets of each kind, and scored through one decoder."""

    rows: list[dict[str, str]]
    decoder: str

    @cached_property
    def settings(self) -> Settings:
        return Settings.model_validate({"model": "", **self.rows[0]}, strict=False)

    def budgets(self) -> list[tuple[FastKind, int]]:
        return [(cast(FastKind, row["kind"]), int(row["budget"])) for row in self.rows]

    def value(self, column: str, kind: FastKind, budget: int) -> float | None:
        """Interpolates between the recorded budgets. `spent` gives what it took beyond one."""
        budgets, values = self._curves[column, kind]
        return float(np.interp(np.log(budget), budgets, values)) if len(values) else None

    def score(self, kind: FastKind, budget: int, name: str, against_half: bool = False) -> Score:
        decibels = self.value(self.decoder, kind, budget) or 0.0
        if against_half:
            decibels += self.value(f"{self.decoder}_half", kind, budget) or 0.0
        spent = round(budget + (self.value("spent", kind, budget) or 0))
        return Score(
            settings=self.settings,
            picture=name,
            kind=kind,
            evaluations=min(spent, self.settings.evaluations - 1),
            forecast_db=self.value("forecast_db", kind, budget),
            decibels=(decibels,),
            against_half=against_half,
            detail=self.value(f"{self.decoder}_detail", kind, budget),
        )

    @cached_property
    def _curves(self) -> dict[tuple[str, str], np.ndarray]:
        own, curves = self.decoder, {}
        columns = {own: "", f"{own}_detail": "", "forecast_db": ""}
        columns |= {f"{own}_half": own, "spent": "budget"}  # These count from another column.
        for kind, (column, base) in product(("profile", "default"), columns.items()):
            rows = [row for row in self.rows if row["kind"] == kind and row[column]]
            points = [
                (np.log(int(row["budget"])), float(row[column]) - float(row.get(base, 0)))
                for row in rows
            ]
            if points and column in (own, "forecast_db"):
                points.insert(0, (0, points[0][1] - FALL_TO_ONE))
            curves[column, kind] = np.reshape(points, (-1, 2)).T
        return curves


Table = dict[str, list[Recorded]]  # It lists each kind of work's pictures.


def write(rows: Iterable[Mapping[str, object]]) -> None:
    rows = list(rows)
    writer = csv.DictWriter(text := io.StringIO(), list({name: 0 for r in rows for name in r}))
    writer.writeheader()
    writer.writerows(rows)
    FILE.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


@cache
def read(name: str, decoder: str) -> Table:
    pictures, table = defaultdict(list), defaultdict(list)
    with gzip.open(FILE, "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["table"] == name and row[decoder]:
                pictures[row["work"], row["picture"]].append(row)
    for (work, _), rows in pictures.items():
        table[work].append(Recorded(rows, decoder))
    return dict(table)
