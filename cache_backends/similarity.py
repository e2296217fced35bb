"""PSNR and SSIM of two videos of bytes, (frames, height, width, 3). A picture has one frame.

    PSNR = 10 log10(255^2 / mean((a - b)^2))
    SSIM = (2 ma mb + C1) (2 cov + C2) / ((ma^2 + mb^2 + C1) (va + vb + C2))

ma, mb, va, vb and cov are the means, variances and covariance of a and b in a 7 x 7 window. SSIM
is averaged over all windows (Wang et al., "Image quality assessment", IEEE TIP, 2004).
Both equal scikit-image's, which `slipstream compare` uses and which ComfyUI does not bring.
"""

import math

import numpy as np

WINDOW, C1, C2 = 7, (0.01 * 255) ** 2, (0.03 * 255) ** 2


def psnr(plain: np.ndarray, fast: np.ndarray) -> float:
    errors = [np.square(a - b.astype(float)).mean() for a, b in zip(plain, fast, strict=True)]
    return 10 * math.log10(255**2 / np.mean(errors)) if any(errors) else math.inf


def ssim(plain: np.ndarray, fast: np.ndarray) -> float | None:
    """Returns the mean SSIM of the frames, or None if they are smaller than its window."""
    if min(plain.shape[1:3]) < WINDOW:
        return None
    pairs = zip(plain, fast, strict=True)
    return float(np.mean([_frame_ssim(a.astype(float), b.astype(float)) for a, b in pairs]))


def _frame_ssim(a: np.ndarray, b: np.ndarray) -> float:
    from scipy.ndimage import uniform_filter

    def local_mean(values: np.ndarray) -> np.ndarray:
        inner = slice(WINDOW // 2, -(WINDOW // 2))
        return uniform_filter(values, (WINDOW, WINDOW, 0))[inner, inner]

    mean_a, mean_b, unbiased = local_mean(a), local_mean(b), WINDOW**2 / (WINDOW**2 - 1)
    squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
    variances = unbiased * (local_mean(a * a + b * b) - squares)
    covariance = unbiased * (local_mean(a * b) - product)
    return float(
        np.mean((2 * product + C1) * (2 * covariance + C2) / (squares + C1) / (variances + C2))
    )
