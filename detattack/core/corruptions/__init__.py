"""The fifteen common corruptions (Hendrycks and Dietterich 2019; Michaelis et al. 2019)."""

import threading
from collections.abc import Mapping

import numpy as np
import torch

from detattack.core.randomness import global_seed
from detattack.errors import InputError, unknown

SEVERITIES = (1, 2, 3, 4, 5)
CORRUPTIONS: Mapping[str, str] = {
    "gaussian-noise": "normal noise on every value, as from a sensor in low light",
    "shot-noise": "Poisson noise, as from counting few photons",
    "impulse-noise": "some values set to black or white, as from bit errors",
    "defocus-blur": "a disc-shaped blur, as from a lens out of focus",
    "glass-blur": "pixels moved locally and blurred, as through frosted glass",
    "motion-blur": "a streak in one random direction, as from a moving camera",
    "zoom-blur": "streaks from the centre, as from a camera moving forward",
    "snow": "falling flakes over a whitened scene",
    "frost": "a photograph of ice crystals laid over the picture",
    "fog": "a fractal haze that hides contrast",
    "brightness": "every pixel made lighter, with hue and saturation kept",
    "contrast": "every value drawn towards its channel's mean",
    "elastic-transform": "small regions stretched and squeezed",
    "pixelate": "reduced, then enlarged in blocks",
    "jpeg-compression": "saved as a JPEG of low quality",
}
_LIBRARY_MIN_SIDE = 32
_GLOBAL_GENERATOR = threading.Lock()


def corrupt(picture: np.ndarray, name: str, severity: int, rng: np.random.Generator) -> np.ndarray:
    """A corrupted copy of a picture.

    Args:
        picture: (height, width, 3 or 1) uint8, RGB or grey.
        name: one of `CORRUPTIONS`.
        severity: from 1, the mildest, to 5.
        rng: the source of every random draw.
    """
    if name not in CORRUPTIONS:
        raise unknown("corruption", name, CORRUPTIONS)
    if severity not in SEVERITIES:
        raise InputError(f"a severity is a whole number from 1 to 5, not {severity!r}")
    import imagecorruptions

    height, width, channels = picture.shape
    margins = [(0, max(0, _LIBRARY_MIN_SIDE - side)) for side in (height, width)]
    padded = np.pad(picture, [*margins, (0, 0)], "symmetric")
    seed = int(rng.integers(2**31))
    own_seed = {"seed": seed} if name in ("impulse-noise", "glass-blur") else {}
    with _GLOBAL_GENERATOR, global_seed(seed, torch.device("cpu")):
        result = imagecorruptions.corrupt(padded, severity, name.replace("-", "_"), **own_seed)
    return result[:height, :width, :channels].copy()
