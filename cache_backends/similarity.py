"""PSNR and SSIM of two videos of bytes, (frames, height, width, 3). A picture has one frame.

    PSNR = 10 log10(255^2 / mean((a - b)^2))
    SSIM = (2 ma mb + C1) (2 cov + C2) / ((ma^2 + mb^2 + C1) (va + vb + C2))

ma, mb, va, vb and cov are the means, variances and covariance of a and b in a 7 x 7 window. SSIM
is averaged over all windows (Wang et al., "Image quality assessment", IEEE TIP, 2004).
Both equal scikit-image's, which `slipstream compare` uses and which ComfyUI does not bring.
"""

import math
from collections.abc import Callable

import numpy as np

WINDOW, C1, C2 = 7, (0.01 * 255) ** 2, (0.03 * 255) ** 2
VALUES_AT_A_TIME = 100_000  # A strip of this size stays in the processor's cache.


def psnr(plain: np.ndarray, fast: np.ndarray) -> float:
    pairs = zip(plain, fast, strict=True)
    squares = sum(int(np.square(a - b.astype(np.int32)).sum(dtype=np.int64)) for a, b in pairs)
    return 10 * math.log10(255**2 * plain.size / squares) if squares else math.inf


def detail(videos: np.ndarray) -> float:
    """Returns the spread of the Laplacian, which falls as pictures blur. It takes a batch."""
    frames = (frame.astype(np.int16) for video in videos for frame in video)
    bends = (np.diff(f, 2, 0)[:, 1:-1] + np.diff(f, 2, 1)[1:-1] for f in frames)
    return math.sqrt(np.mean([each.var(dtype=np.float32) if each.size else 0 for each in bends]))


def ssim(
    plain: np.ndarray, fast: np.ndarray, after_frame: Callable[[], None] = lambda: None
) -> float | None:
    """Returns the mean SSIM of the frames, or None if they are smaller than its window."""
    frames, height, width, channels = plain.shape
    if min(height, width) < WINDOW:
        return None
    rows, edge, total = max(4 * WINDOW, VALUES_AT_A_TIME // (width * channels)), WINDOW - 1, 0.0
    for a, b in zip(plain, fast, strict=True):
        for top in range(0, height - edge, rows):
            total += _ssim_sum(a[top : top + rows + edge], b[top : top + rows + edge])
        after_frame()
    return total / (frames * (height - edge) * (width - edge) * channels)


def _ssim_sum(a: np.ndarray, b: np.ndarray) -> float:
    """Works on sums over the n values of a window, which are whole numbers and so exact."""
    n, wide_a, wide_b = WINDOW**2, a.astype(np.int32), b.astype(np.int32)
    sum_a, sum_b = (_window_sums(each.astype(np.int16)).astype(np.int32) for each in (a, b))
    product, squares = sum_a * sum_b, sum_a * sum_a + sum_b * sum_b
    covariance = n * _window_sums(wide_a * wide_b) - product
    variances = n * _window_sums(wide_a * wide_a + wide_b * wide_b) - squares
    c1, c2 = C1 * n * n, C2 * n * (n - 1)
    return float(
        (((2 * product + c1) * (2 * covariance + c2)) / ((squares + c1) * (variances + c2))).sum()
    )


def _window_sums(values: np.ndarray) -> np.ndarray:
    """Sums 7 rows as 2 + 2 + 2 + 1, and then 7 columns."""
    for _ in range(2):
        two = values[:-1] + values[1:]
        values = (two[:-5] + two[2:-3] + two[4:-1] + values[6:]).swapaxes(0, 1)
    return values
