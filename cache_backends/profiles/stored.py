"""A profile's entry as its file holds it."""

import hashlib
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from .profile import Conditions, Count, Entry, Statistic
from .statistics import PathStatistics, square_root

LARGEST_ROOT = 1e6


class StoredEntry(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    conditions: Conditions
    pictures: Count
    changes: tuple[NonNegativeInt, ...]  # At these evaluations cfg, a prompt or a patch changed.
    runs: tuple[str, ...]  # Each hashes a start latent and its prompts, so none counts twice.
    values: list[Count]  # This and the fields below are those of `PathStatistics`.
    # Each band has a lower triangle L, row by row, and L times its transpose is its `products`.
    # Rounding a square root leaves a valid matrix of inner products. Rounding that would not.
    roots: list[list[Statistic]]
    deviations: list[Statistic]
    roughness: list[Annotated[Statistic, Field(ge=0)]] | None = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> "StoredEntry":
        bands, count = self.conditions.bands, self.conditions.parts * len(self.conditions.times)
        sizes = (len(self.values), len(self.roots), set(map(len, self.roots)), len(self.deviations))
        wanted = (bands, bands, {(count + 1) * (count + 2) // 2}, 3 * bands * count)
        if sizes != wanted or (self.roughness is not None and len(self.roughness) != bands):
            raise ValueError("its lists are not as long as its conditions say")
        if any(index >= len(self.conditions.times) for index in self.changes):
            raise ValueError("its changes lie beyond its evaluations")
        if max(abs(value) for root in self.roots for value in root) > LARGEST_ROOT * abs(
            self.roots[0][0]
        ):
            raise ValueError("its roots say that the start latent was next to nothing")
        if min(self.deviations[: bands * count]) < 0:
            raise ValueError("its deviations hold a negative square")
        if not any(any(root[1:]) for root in self.roots):
            raise ValueError("its roots say that every answer of the model was zero")
        return self

    @cached_property
    def name(self) -> str:
        """A recipe names the entry that it follows by this hash."""
        numbers = np.concatenate([*self.roots, self.deviations, self.roughness or []]).tobytes()
        return hashlib.sha256(numbers + repr((self.conditions, self.changes)).encode()).hexdigest()[
            :12
        ]

    @classmethod
    def of(cls, entry: Entry) -> "StoredEntry":
        found = entry.statistics
        return cls(
            **{name: value for name, value in vars(entry).items() if value is not found},
            pictures=found.pictures,
            values=found.values.tolist(),
            roots=[_rounded(L[np.tril_indices(len(L))]) for L in square_root(found.products)],
            deviations=_rounded(found.deviations.ravel()),
            roughness=None if found.roughness is None else _rounded(found.roughness),
        )

    def entry(self) -> Entry:
        shape = (self.conditions.bands, self.conditions.parts, len(self.conditions.times))
        roots = np.zeros((shape[0], *[1 + shape[1] * shape[2]] * 2))
        roots[(slice(None), *np.tril_indices(roots.shape[1]))] = self.roots
        products, deviations = (
            roots @ roots.swapaxes(1, 2),
            np.reshape(self.deviations, (3, *shape)),
        )
        values, roughness = np.array(self.values), np.array(self.roughness or [])
        statistics = PathStatistics(
            self.pictures, values, products, deviations, roughness if self.roughness else None
        )
        return Entry(self.conditions, statistics, self.changes, self.runs)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.8g}") for value in values]
