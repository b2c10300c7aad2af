"""Contrast, the elastic transform, pixelation and JPEG. The last two are the library's own code."""

from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from detattack.core.corruptions.operations import gaussian_kernel, uniform

_CONTRAST_KEPT = (0.4, 0.3, 0.2, 0.1, 0.05)

_ELASTIC_GAINS = (12.5, 16.25, 21.25, 25, 30)
"""What the smoothed noise is multiplied by, to give each pixel's displacement."""
_ELASTIC_NOISE = 0.005
"""The noise's limit as a share of the height, which the library uses for both directions."""
_ELASTIC_SIGMA = 0.01
"""The smoothing along each side, as a share of that side."""


def contrast(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Each value's distance from its channel's mean, reduced."""
    means = np.array(cv2.mean(picture)[: picture.shape[2]])
    table = (np.arange(256).reshape(256, 1, 1) - means) * _CONTRAST_KEPT[severity - 1] + means
    return cv2.LUT(picture, table.astype(np.uint8))


def elastic(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Each pixel read from a little way off, by a smooth random field."""
    height, width = picture.shape[:2]
    limit = height * _ELASTIC_NOISE * _ELASTIC_GAINS[severity - 1]
    across, down = (gaussian_kernel(side * _ELASTIC_SIGMA, reach=3) for side in (width, height))
    x, y = (
        cv2.sepFilter2D(uniform(limit, (height, width), rng), -1, across, down, borderType=cv2.BORDER_REFLECT)
        for _ in range(2)
    )
    x += np.arange(width, dtype=np.float32)
    y += np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(picture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def pixelate(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Reduced by a box filter, and enlarged by nearest neighbour."""
    from imagecorruptions import corruptions

    return _through_pillow(corruptions.pixelate, picture, severity)


def jpeg(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Compressed at a quality of 25 down to 7."""
    from imagecorruptions import corruptions

    return _through_pillow(corruptions.jpeg_compression, picture, severity)


def _through_pillow(
    function: Callable[[Image.Image, int], Image.Image], picture: np.ndarray, severity: int
) -> np.ndarray:
    return np.array(function(Image.fromarray(picture.squeeze()), severity))
