"""The three noises. Each value's fate depends on its grey level alone, so one draw and one table decide it."""

import math
from statistics import NormalDist

import numpy as np

from detattack.core.corruptions.operations import look_up

_GAUSSIAN_SIGMAS = (0.08, 0.12, 0.18, 0.26, 0.38)
"""As fractions of full scale. Here and in the other modules, such a tuple has the library's value for each severity."""
_PHOTONS_AT_WHITE = (60, 25, 12, 5, 3)
_IMPULSE_SHARES = (0.03, 0.06, 0.09, 0.17, 0.27)

_LEVELS = np.arange(256)
_QUANTILES = 2**13
"""Chances are rounded to one part in this many. The table then takes 2 MB, and a larger one is slower to read."""


def gaussian(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Normal noise, clipped to the range of a file."""
    change = NormalDist(0, 255 * _GAUSSIAN_SIGMAS[severity - 1])
    chance_below = np.array([change.cdf(levels) for levels in range(-255, 256)])
    # A result is rounded down, so it is at most k where the change is below k + 1 - level.
    return _drawn(picture, _LEVELS, chance_below[255 + _LEVELS[1:] - _LEVELS[:, None]], rng)


def shot(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Each value as a Poisson count of photons."""
    photons = _PHOTONS_AT_WHITE[severity - 1]
    expected = _LEVELS / 255 * photons
    chances = [expected**count * np.exp(-expected) / float(math.factorial(count)) for count in range(photons)]
    return _drawn(picture, np.arange(photons + 1) / photons * 255, np.cumsum(chances, axis=0).T, rng)


def impulse(picture: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Salt and pepper in equal parts, on each channel by itself."""
    half = _IMPULSE_SHARES[severity - 1] / 2
    return _drawn(picture, _LEVELS, np.where(_LEVELS[:-1] < _LEVELS[:, None], half, 1 - half), rng)


def _drawn(picture: np.ndarray, results: np.ndarray, cumulative: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One of `results` for each value, by inverse transform sampling.

    `cumulative[level, i]` is the chance that a value of that level becomes `results[i]` or an earlier one. It leaves
    out the last result, for which the chance is 1.
    """
    counts = np.diff(np.round(cumulative * _QUANTILES).astype(int), prepend=0, append=_QUANTILES)
    table = np.tile(results.astype(np.uint8), len(_LEVELS)).repeat(counts.ravel()).reshape(len(_LEVELS), _QUANTILES)
    # NumPy draws whole 16-bit words several times faster than numbers of a smaller range.
    return look_up(table, picture, lambda strip: rng.integers(0, 2**16, strip.shape, np.uint16) & (_QUANTILES - 1))
