"""The four blurs."""

import cv2
import numpy as np

from detattack.core.corruptions.operations import ROUND_DOWN, gaussian_kernel, streaked, strips, zoomed

_DEFOCUS = ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
"""The disc's radius, and the sigma that softens its edge."""
_GLASS = ((0.7, 1, 2), (0.9, 2, 1), (1.0, 2, 3), (1.1, 3, 2), (1.5, 4, 2))
"""The blur's sigma, how far a pixel moves at once, and how many times."""
_MOTION = ((21, 3), (31, 5), (31, 8), (31, 12), (41, 15))
"""The streak's length and sigma."""
_ZOOM = ((12, 0.01), (16, 0.01), (11, 0.02), (13, 0.02), (11, 0.03))
"""How many zooms are averaged with the picture, and the step between their factors, which start at 1."""


def defocus(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """The mean over a disc."""
    from imagecorruptions.corruptions import disk

    return cv2.filter2D(picture, -1, disk(*_DEFOCUS[severity - 1]), delta=ROUND_DOWN)


def glass(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Blurred, scattered and blurred again."""
    sigma, reach, passes = _GLASS[severity - 1]
    kernel = gaussian_kernel(sigma, reach=4)

    def blurred(image: np.ndarray) -> np.ndarray:
        return cv2.sepFilter2D(image, -1, kernel, kernel, delta=ROUND_DOWN, borderType=cv2.BORDER_REPLICATE)

    result = blurred(picture)
    for _ in range(passes):
        _scatter(result, reach, rng)
    return blurred(result)


def _scatter(picture: np.ndarray, reach: int, rng: np.random.Generator) -> None:
    """Overwrite each pixel, from the last to the first, with a random neighbour. A margin stays as it is.

    The library means to swap the two, but its swap of array views copies one to the other. A neighbour later in the
    picture has been overwritten already, so a pixel's colour comes from the end of a chain of such moves.
    """
    height, width = picture.shape[:2]
    shifts = np.arange(-reach, reach)
    offsets = (shifts[:, None] * width + shifts).ravel()
    moves = np.full((height, width), np.flatnonzero(offsets == 0)[0], np.uint8)
    inner = moves[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1]
    inner[:] = rng.integers(0, len(offsets), inner.shape, np.uint16)

    pixels = picture.reshape(height * width, -1)
    for rows in reversed(strips(moves)):
        start, stop = rows.start * width, rows.stop * width
        steps = offsets.take(moves[rows].ravel())
        neighbours = np.arange(start, stop) + steps
        # Later strips are finished, so a chain is followed only as far as this strip's end.
        leads_on = (steps > 0) & (neighbours < stop)
        sources, pending = neighbours.copy(), np.flatnonzero(leads_on)
        while pending.size:
            via = sources[pending] - start
            sources[pending] = neighbours[via]
            pending = pending.compress(leads_on[via])
        pixels[start:stop] = pixels.take(sources, axis=0)


def motion(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A streak within 45 degrees of the horizontal."""
    return streaked(picture, *_MOTION[severity - 1], rng.uniform(-45, 45), ROUND_DOWN)


def zoom(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """The mean of the picture and of ever closer zooms on its middle."""
    count, step = _ZOOM[severity - 1]
    height, width = picture.shape[:2]
    total = picture.astype(np.uint16)
    # The factors carry the rounding errors of the library's `np.arange`, which decide some of the sizes.
    for factor in np.arange(1, 1 + (count - 0.5) * step, step):
        total += zoomed(picture, factor)[:height, :width].reshape(picture.shape)
    total //= count + 1
    return total.astype(np.uint8)
