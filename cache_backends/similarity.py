"""PSNR and SSIM of two videos of bytes, (frames, height, width, 3). A picture has one frame.

They equal scikit-image's, which `slipstream compare` uses and which ComfyUI does not bring.
"""

import math

import numpy as np

WINDOW, C1, C2 = 7, (0.01 * 255) ** 2, (0.03 * 255) ** 2  # Wang et al., 2004


def psnr(plain: np.ndarray, fast: np.ndarray) -> float:
    errors = [np.square(a - b.astype(float)).mean() for a, b in zip(plain, fast, strict=True)]
    return 10 * math.log10(255**2 / np.mean(errors)) if any(errors) else math.inf


def ssim(plain: np.ndarray, fast: np.ndarray) -> float | None:
    """None for pictures that are smaller than its window."""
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
