"""The exact denoiser of a Gaussian mixture fitted to photographs: cheap, and unlike any network.

The photographs are those that scikit-image ships; its `data` module credits each.
"""

from collections.abc import Sequence

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F

CROPS, CLUSTERS, ROUNDS = 3000, 6, 8  # for each photograph
LEAST_VARIANCE = 1e-4


def _crops(photograph: np.ndarray, side: int, generator: torch.Generator) -> torch.Tensor:
    """Flat, from -1 to 1, and at several scales."""
    pixels = torch.from_numpy(photograph).movedim(-1, 0)[None] / 127.5 - 1
    scaled = (F.avg_pool2d(pixels, scale) for scale in (3, 6, 10))
    groups = [F.unfold(picture, side)[0].T for picture in scaled]
    return torch.cat([g[torch.randint(len(g), (CROPS // 3,), generator=generator)] for g in groups])


def _clusters(crops: torch.Tensor) -> list[torch.Tensor]:
    """By k-means."""
    groups = list(crops[:: CROPS // CLUSTERS, None])
    for _ in range(ROUNDS):
        nearest = torch.cdist(crops, torch.stack([group.mean(0) for group in groups])).argmin(1)
        groups = [crops[nearest == label] for label in nearest.unique()]
    return groups


class Mixture(torch.nn.Module):
    """A prompt's first token marks the photographs to draw from; an empty one marks all."""

    means: torch.Tensor
    variances: torch.Tensor
    axes: torch.Tensor
    log_shares: torch.Tensor
    sources: torch.Tensor

    def __init__(self, photographs: Sequence[str], side: int) -> None:
        super().__init__()
        self._side, generator = side, torch.Generator().manual_seed(0)
        sources, groups = zip(
            *(
                (source, group)
                for source, name in enumerate(photographs)
                for group in _clusters(_crops(getattr(skimage.data, name)(), side, generator))
            ),
            strict=True,
        )
        variances, axes = torch.linalg.eigh(torch.stack([g.T.cov(correction=0) for g in groups]))
        self.register_buffer("means", torch.stack([group.mean(0) for group in groups])[:, None])
        self.register_buffer("variances", variances.clamp(min=LEAST_VARIANCE)[:, None])
        self.register_buffer("axes", axes)
        self.register_buffer("log_shares", torch.tensor([[len(g)] for g in groups]).log())
        self.register_buffer("sources", torch.tensor(sources))

    def forward(self, x: torch.Tensor, sigma: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        """A larger picture is a grid of crops that have nothing to do with each other."""
        crops = F.unfold(x, self._side, stride=self._side).mT
        each = (values.repeat_interleave(crops.shape[1], 0) for values in (sigma, prompt))
        noise = self._noise(crops.flatten(0, 1), *each).view(crops.shape)
        return F.fold(noise.mT, x.shape[-2:], self._side, stride=self._side)

    def _noise(self, x: torch.Tensor, sigma: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        offsets = (x - self.means) @ self.axes  # (components, pictures, values)
        spread = self.variances + sigma[:, None] ** 2
        scores = self.log_shares - (offsets**2 / spread + spread.log()).sum(-1) / 2
        marked = prompt[:, 0, self.sources].T > 0
        shares = scores.masked_fill(~marked & marked.any(0), -torch.inf).softmax(0)
        noise = (shares[..., None] * offsets / spread) @ self.axes.mT
        return noise.sum(0) * sigma[:, None]
