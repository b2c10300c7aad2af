"""Snow, frost, fog and brightness."""

from functools import cache, reduce
from importlib.resources import files

import cv2
import numpy as np

from detattack.core.corruptions.operations import (
    ROUND_DOWN,
    look_up,
    on_every_channel,
    resample,
    streaked,
    uniform,
    zoomed,
)

_FLAKES = ((0.1, 3, 0.5), (0.2, 2, 0.5), (0.55, 4, 0.9), (0.55, 4.5, 0.85), (0.55, 2.5, 0.85))
"""Flakes are normal noise with this mean, enlarged by this factor, where it passes this threshold."""
_FLAKE_SIGMA = 0.3
_SNOW_STREAKS = ((21, 4), (25, 4), (25, 8), (25, 8), (25, 12))
"""The length and sigma of a flake's streak."""
_SNOW_WHITENING = (0.2, 0.3, 0.3, 0.35, 0.45)

_FROST = ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))
"""The weights of the picture and of the frost."""
_FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")
_FROST_MARGIN = 1.1
"""A photograph is enlarged by this much more than it needs to cover the picture, to leave room for a random crop."""

_FOG = ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))
"""The fog's weight, and its decay: each finer scale of the fractal is weaker by the square of this."""
_FOG_SCALES = 10
"""Finer scales than these add less than half a grey level, so on a larger picture they are interpolated."""

_BRIGHTENING = (0.1, 0.2, 0.3, 0.4, 0.5)


def snow(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A layer of flakes, once as it is and once upside down, over the whitened picture."""
    flakes = _flakes(picture.shape[:2], severity, rng)
    flakes = cv2.add(flakes, cv2.flip(flakes, -1))
    # The picture is blended with 1.5 times its grey plus half of full scale, wherever that is lighter.
    share = _SNOW_WHITENING[severity - 1]
    grey = on_every_channel(_grey(picture), picture)
    whitened = cv2.addWeighted(picture, 1 - share, grey, 1.5 * share, 127.5 * share + ROUND_DOWN)
    return cv2.add(cv2.max(picture, whitened), on_every_channel(flakes, picture))


def _flakes(size: tuple[int, ...], severity: int, rng: np.random.Generator) -> np.ndarray:
    """A uint8 plane of flakes, streaked within 45 degrees of the vertical."""
    mean, factor, threshold = _FLAKES[severity - 1]
    layer = zoomed(rng.standard_normal(size, np.float32) * _FLAKE_SIGMA + mean, factor)
    layer = np.minimum(layer, 1) * (layer >= threshold)
    layer = streaked(layer, *_SNOW_STREAKS[severity - 1], rng.uniform(-135, -45))
    return cv2.convertScaleAbs(layer[: size[0], : size[1]], alpha=255)


def _grey(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) if picture.shape[2] == 3 else picture


def frost(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A blend with a random crop of one of the library's photographs."""
    photograph = _frost_photograph(_FROST_FILES[rng.integers(len(_FROST_FILES))])
    size, own_size = picture.shape[:2], np.array(photograph.shape[:2])
    enlarged = np.ceil(own_size * (max(1, *(size / own_size)) * _FROST_MARGIN)).astype(int)
    corner = np.array([rng.integers(room) for room in enlarged - size])
    steps = own_size / enlarged
    crop = resample(photograph, size, steps, (corner + 0.5) * steps - 0.5, cv2.INTER_CUBIC)
    picture_weight, frost_weight = _FROST[severity - 1]
    ice = crop if picture.shape[2] == 3 else _grey(crop)
    return cv2.addWeighted(picture, picture_weight, ice, frost_weight, ROUND_DOWN)


@cache
def _frost_photograph(name: str) -> np.ndarray:
    encoded = (files("imagecorruptions") / "frost" / name).read_bytes()
    return cv2.cvtColor(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def fog(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A blend with the corner of a square fractal, never lighter than the picture's lightest value."""
    weight, decay = _FOG[severity - 1]
    size = picture.shape[:2]
    scales = (max(size) - 1).bit_length()
    fractal = _diamond_square(min(scales, _FOG_SCALES), decay**2, rng)
    steps = np.full(2, len(fractal) / 2**scales)
    haze = cv2.convertScaleAbs(resample(fractal, size, steps, np.zeros(2), border=cv2.BORDER_WRAP), alpha=255)
    lightest = int(picture.max()) / 255
    gain = lightest / (lightest + weight)
    return cv2.addWeighted(picture, gain, on_every_channel(haze, picture), gain * weight, ROUND_DOWN)


def _diamond_square(scales: int, decay: float, rng: np.random.Generator) -> np.ndarray:
    """A fractal in [0, 1] with a side of 2 ** `scales`, which wraps round at its edges (Fournier et al. 1982)."""
    corners = np.zeros((1, 1), np.float32)
    for scale in range(scales):
        side = len(corners)
        across, down = corners + np.roll(corners, -1, 1), corners + np.roll(corners, -1, 0)
        jitter = uniform(decay**-scale, (3, side, side), rng)
        centres = (across + np.roll(across, -1, 0)) / 4 + jitter[0]
        finer = np.empty((2 * side, 2 * side), np.float32)
        finer[::2, ::2] = corners
        finer[1::2, 1::2] = centres
        finer[::2, 1::2] = (across + centres + np.roll(centres, 1, 0)) / 4 + jitter[1]
        finer[1::2, ::2] = (down + centres + np.roll(centres, 1, 1)) / 4 + jitter[2]
        corners = finer
    return (corners - corners.min()) / np.ptp(corners)


def brightness(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A rise in HSV's value, which is a pixel's largest channel. The other channels keep their ratio to it."""
    level, value = np.ogrid[:256, :256]
    ratio = np.divide(level, value, out=np.ones((256, 256)), where=level < value)
    table = (ratio * np.minimum(value + 255 * _BRIGHTENING[severity - 1], 255)).astype(np.uint8)

    def values(strip: np.ndarray) -> np.ndarray:
        return on_every_channel(reduce(np.maximum, cv2.split(strip)), strip).reshape(strip.shape)

    return look_up(table, picture, values)
