"""The fifteen common corruptions (Hendrycks and Dietterich 2019; Michaelis et al. 2019).

The `imagecorruptions` library defines them, and published mPC figures rest on its every constant and quirk. Most are
too slow there for a full frame, so they are computed here in another way to the same result. The tests hold each one
to the library.
"""

from collections.abc import Callable, Mapping

import numpy as np

from detattack.core.corruptions import blur, digital, noise, weather
from detattack.errors import InputError, unknown

type _Corruption = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""From a picture, a severity and a generator. As with OpenCV, a grey result may lack its channel axis."""

_TABLE: dict[str, tuple[_Corruption, str]] = {
    "gaussian-noise": (noise.gaussian, "normal noise on every value, as from a sensor in low light"),
    "shot-noise": (noise.shot, "Poisson noise, as from counting few photons"),
    "impulse-noise": (noise.impulse, "some values set to black or white, as from bit errors"),
    "defocus-blur": (blur.defocus, "a disc-shaped blur, as from a lens out of focus"),
    "glass-blur": (blur.glass, "pixels moved locally and blurred, as through frosted glass"),
    "motion-blur": (blur.motion, "a streak in one random direction, as from a moving camera"),
    "zoom-blur": (blur.zoom, "streaks from the centre, as from a camera moving forward"),
    "snow": (weather.snow, "falling flakes over a whitened scene"),
    "frost": (weather.frost, "a photograph of ice crystals laid over the picture"),
    "fog": (weather.fog, "a fractal haze that hides contrast"),
    "brightness": (weather.brightness, "every pixel made lighter, with hue and saturation kept"),
    "contrast": (digital.contrast, "every value drawn towards its channel's mean"),
    "elastic-transform": (digital.elastic, "small regions stretched and squeezed"),
    "pixelate": (digital.pixelate, "reduced, then enlarged in blocks"),
    "jpeg-compression": (digital.jpeg, "saved as a JPEG of low quality"),
}

CORRUPTIONS: Mapping[str, str] = {name: summary for name, (_, summary) in _TABLE.items()}
"""Each name with a one-line summary, in the paper's order."""

SEVERITIES = (1, 2, 3, 4, 5)

_MIN_SIDE = 32
"""The library defines the corruptions from this size up."""
_MAX_SIDE = 32766
"""OpenCV's warps hold coordinates in 16 bits."""


def corrupt(picture: np.ndarray, name: str, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A corrupted copy of a picture, of the same shape. It depends only on the arguments, so threads may share this.

    Args:
        picture: (height, width, 3 or 1) uint8, RGB or grey. A side under 32 pixels is mirrored outwards to 32 first.
        name: one of `CORRUPTIONS`.
        severity: from 1, the mildest, to 5.
        rng: the source of every random draw.
    """
    if name not in _TABLE:
        raise unknown("corruption", name, _TABLE)
    if severity not in SEVERITIES:
        raise InputError(f"a severity is a whole number from 1 to 5, not {severity!r}")
    if picture.dtype != np.uint8 or picture.shape[2:] not in ((1,), (3,)):
        raise InputError(f"{name} needs a (height, width, 3 or 1) uint8 picture, not {picture.shape} {picture.dtype}")
    height, width = picture.shape[:2]
    if min(height, width) < 1 or max(height, width) > _MAX_SIDE:
        raise InputError(f"{name} needs a picture with sides of 1 to {_MAX_SIDE} pixels, not {width}x{height}")

    rows, columns = max(0, _MIN_SIDE - height), max(0, _MIN_SIDE - width)
    top, left = rows // 2, columns // 2
    if rows or columns:
        picture = np.pad(picture, [(top, rows - top), (left, columns - left), (0, 0)], "symmetric")
    function, _ = _TABLE[name]
    result = function(np.ascontiguousarray(picture), int(severity), rng).reshape(picture.shape)
    return np.ascontiguousarray(result[top : top + height, left : left + width])
