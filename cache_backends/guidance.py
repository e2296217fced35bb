"""What a guider does with the model's answers, as far as its input and output show.

A guider asks the model about a few conditionings c, and makes one prediction g of the answers.
With u = x - scale * denoised for each of them, least squares finds the mix a in

    u[g] - u[0] = a[0] * u[0] + sum over c > 0 of a[c] * (u[c] - u[0]) + rest.

Plain CFG (Ho and Salimans, arXiv:2207.12598) has a = (0, 1 - cfg) and no rest. The mix shows a
change of cfg with no hook on the guider. It also lets an evaluation be computed again without
running the guider twice: new answers go through the same mix, and the rest stays as it was.
"""

from dataclasses import dataclass

import numpy as np
import torch

from .auto.debt import weighted_sum
from .jumps import LEAST_JUMP

NEGLIGIBLE = 1e-3  # Under this share of a velocity, a change or a rest is not worth an evaluation.
# A guider with a rest, such as one with momentum, has a mix that moves by itself. There a change
# must be this share of the velocity.
LEAST_UNEVEN_JUMP = 0.25


@dataclass(frozen=True)
class GuiderMix:
    weights: np.ndarray  # It holds a for each part of the prediction, as (parts, conditionings).
    products: np.ndarray  # It holds the inner products of the terms that a weighs.
    has_rest: bool
    is_unguided: bool  # The prediction is the one answer, as at cfg 1.
    is_still: bool  # The model has answered with no velocity at all.

    @classmethod
    def fitted(
        cls, x: torch.Tensor, scale: float, answers: list[torch.Tensor], prediction: torch.Tensor
    ) -> "GuiderMix":
        first, count = answers[0], len(answers)
        others = [scale * (first - other) for other in (*answers[1:], *prediction)]
        rows = torch.stack([x - scale * first, *others, x]).flatten(1)
        products = np.nan_to_num((rows @ rows.T).tolist(), posinf=0, neginf=0)  # It is one read.
        terms, cross = products[:count, :count], products[:count, count:-1]
        sizes = np.sqrt(terms.diagonal())[:, None] + 1e-30
        weights = np.linalg.lstsq(terms / sizes / sizes.T, cross / sizes, rcond=1e-5)[0] / sizes
        wanted, least = products.diagonal()[count:-1], NEGLIGIBLE**2 * terms[0, 0]
        rest = wanted - (weights * cross).sum(0)
        return cls(
            weights.T,
            terms,
            has_rest=bool((rest > least + 1e-4 * wanted).any()),
            is_unguided=count == 1 and bool((wanted <= 1e-6 * least).all()),
            is_still=bool(terms[0, 0] < 1e-12 * products[-1, -1]),
        )

    def applied(self, x: torch.Tensor, scale: float, answers: list[torch.Tensor]) -> torch.Tensor:
        """Returns the prediction for these answers, without the rest."""
        terms = [answers[0], answers[0] - x / scale, *(other - answers[0] for other in answers[1:])]
        return torch.stack([weighted_sum([1, *weights], terms) for weights in self.weights])

    def has_jumped(self, earlier: list["GuiderMix"]) -> bool:
        """Tells a switch from a ramp, which changes about as much as on the evaluation before."""
        mixes = np.array([mix.weights[0] for mix in (*earlier, self)])
        changes = [np.diff(mixes, order, axis=0)[-1] for order in range(1, len(mixes))]
        velocity = self._size(np.eye(len(self.products))[0])
        if self.has_rest or earlier[-1].has_rest:
            least = LEAST_UNEVEN_JUMP * velocity
        else:
            least = max(LEAST_JUMP * self._size(mixes[-1]), NEGLIGIBLE * velocity)
        return all(self._size(change) > least for change in changes)

    def equals(self, other: "GuiderMix") -> bool:
        velocity = self._size(np.eye(len(self.products))[0])
        return self._size(self.weights[0] - other.weights[0]) <= NEGLIGIBLE * velocity

    def _size(self, weights: np.ndarray) -> float:
        return float(abs(weights @ self.products @ weights) ** 0.5)
