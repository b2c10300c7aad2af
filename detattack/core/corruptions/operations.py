"""The image operations that several corruptions share."""

import math
from collections.abc import Callable

import cv2
import numpy as np

ROUND_DOWN = -0.499
"""Added to a result before OpenCV rounds it to the nearest grey level, since the library rounds down."""

_STRIP_VALUES = 2**16
"""Temporary arrays of about this many values stay in the processor's cache."""


def strips(picture: np.ndarray) -> list[slice]:
    """The picture's rows, a few at a time."""
    rows = max(1, _STRIP_VALUES // picture[0].size)
    return [slice(top, min(top + rows, len(picture))) for top in range(0, len(picture), rows)]


def look_up(table: np.ndarray, picture: np.ndarray, columns: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Replace each value by an entry in its grey level's row of `table`. `columns` says which, for a strip."""
    result = np.empty_like(picture)
    for rows in strips(picture):
        result[rows] = table.take(picture[rows].astype(np.int32) * table.shape[1] + columns(picture[rows]))
    return result


def on_every_channel(plane: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """`plane`, repeated for each channel of `picture`."""
    return cv2.merge([plane] * picture.shape[2])


def resample(
    source: np.ndarray,
    size: tuple[int, ...],
    steps: np.ndarray,
    origin: np.ndarray,
    interpolation: int = cv2.INTER_LINEAR,
    border: int = cv2.BORDER_REPLICATE,
) -> np.ndarray:
    """An image of `size` whose pixel (y, x) is `source` at origin + steps * (y, x)."""
    matrix = np.array([[steps[1], 0, origin[1]], [0, steps[0], origin[0]]], np.float64)
    return cv2.warpAffine(source, matrix, size[::-1], flags=interpolation | cv2.WARP_INVERSE_MAP, borderMode=border)


def zoomed(image: np.ndarray, factor: float) -> np.ndarray:
    """The middle of `image`, enlarged by `factor` to the image's size or a little more, as SciPy's `zoom` does it."""
    size = np.array(image.shape[:2])
    middle = np.ceil(size / factor)
    last = np.round(middle * factor) - 1
    steps = (middle - 1) / last
    result = resample(image, (int(last[0]) + 1, int(last[1]) + 1), steps, (size - middle) // 2)
    # SciPy leaves the last row or column black where a rounding error puts it outside the source.
    outside = last * steps > middle - 1
    result[-1] *= not outside[0]
    result[:, -1] *= not outside[1]
    return result


def streaked(image: np.ndarray, length: int, sigma: float, degrees: float, offset: float = 0) -> np.ndarray:
    """`image` blurred along a line of `length` pixels with the weights of half a Gaussian, plus `offset`."""
    along = np.arange(length)
    weights = np.exp(-(along**2) / (2 * sigma**2))
    direction = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    taps = np.ceil(np.outer(along, direction) - 0.5).astype(int)
    # The library drops the weight of the part that is longer than the image, which darkens a small one.
    fits = (np.abs(taps) < image.shape[:2]).all(axis=1)
    anchor = -taps.min(axis=0)
    kernel = np.zeros(np.ptp(taps, axis=0) + 1, np.float32)
    np.add.at(kernel, tuple((taps + anchor).T), fits * weights / weights.sum())
    return cv2.filter2D(image, -1, kernel, anchor=anchor[::-1].tolist(), delta=offset, borderType=cv2.BORDER_REPLICATE)


def gaussian_kernel(sigma: float, reach: float) -> np.ndarray:
    """The weights of a Gaussian, cut off at `reach` standard deviations as SciPy cuts them."""
    return cv2.getGaussianKernel(2 * int(reach * sigma + 0.5) + 1, sigma, cv2.CV_32F)


def uniform(limit: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """float32 noise between -`limit` and `limit`."""
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= 2 * limit
    return values
