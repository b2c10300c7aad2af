"""How pixels of more than 8 bits become 8-bit: by one scale for a whole set."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detattack.core.pixels import Picture
from detattack.errors import InputError, some

WHITE_16 = 65535
WHITE_14 = 16383
"""Sensors of up to 14 bits are stored in 16-bit files. Only values above this show that all 16 are used."""
HOT_PIXELS = 0.001
"""The share of an image that may be stuck or saturated without saying anything about its scale."""
NEARLY_BLACK = 1 / 32
"""An image that stays below this share of white keeps fewer than eight grey levels."""


class Levels(NamedTuple):
    """How bright a deep image is."""

    floating: bool
    peak: float
    bright: float
    """The highest value but for hot pixels."""


def levels(values: np.ndarray, path: Path) -> Levels:
    """Measures an image, and refuses values that no scale can show.

    Args:
        values: its pixels.
        path: its file, for the error.
    """
    _check(values, path)
    bright = np.quantile(values, 1 - HOT_PIXELS, method="higher")
    return Levels(values.dtype.kind == "f", float(values.max()), float(bright))


def _check(values: np.ndarray, path: Path) -> None:
    if not (values.min() >= 0 and np.isfinite(values.max())):
        raise InputError(f"{path}: holds negative or non-finite values, where magnitudes are expected")


def eight_bit(values: np.ndarray, path: Path, full_scale: float | None) -> Picture:
    """Scales deep pixels. Whole numbers fall into 256 equal bins, so that 16-bit data keeps its high byte.

    Args:
        values: whole numbers or floats.
        path: their file, for an error.
        full_scale: the value that means white; higher ones are clipped. None takes it from this image alone.
    """
    _check(values, path)
    white = full_scale or _evident_scale({path: levels(values, path)})
    scaled = np.rint(values / white * 255) if values.dtype.kind == "f" else values * 256.0 // (white + 1)
    return np.atleast_3d(scaled.clip(0, 255).astype(np.uint8))


def set_scale(
    scored: Mapping[Path, Levels], others: Mapping[Path, Levels], given: float | None
) -> tuple[float | None, list[str]]:
    """The value that means white in a set (None if it has no deep image), and notes for the report.

    Args:
        scored: the deep images that the run takes.
        others: further deep images of the set, which help to show its scale.
        given: the user's `--full-scale`.
    """
    if not scored:
        return None, ["--full-scale was not used: the images are 8-bit or raw MSTAR files."] if given else []
    found = {**scored, **others}
    if len(kinds := {level.floating: path for path, level in found.items()}) > 1:
        raise InputError(
            f"{kinds[True]} holds floats and {kinds[False]} whole numbers, so no one scale fits the set; "
            "store all its images alike"
        )
    white = given or _evident_scale(found)
    notes = [f"Images of more than 8 bits were read with {white:g} as white (--full-scale)."]
    if clipped := [path.name for path, level in scored.items() if level.bright > white]:
        notes.append(f"Values above {white:g} were clipped to white in {some(clipped)}.")
    if dark := [path.name for path, level in scored.items() if level.bright < NEARLY_BLACK * white]:
        notes.append(f"Nearly black at that scale: {some(dark)}.")
    return white, notes


def _evident_scale(found: Mapping[Path, Levels]) -> float:
    """1 for floats in [0, 1] and 65535 for true 16-bit data. For all else the user has to say."""
    path = max(found, key=lambda path: found[path].peak)
    floating, peak = found[path][:2]
    bright = max(level.bright for level in found.values())
    if floating and NEARLY_BLACK <= peak <= 1:
        return 1.0
    if not floating and bright > WHITE_14 and peak <= WHITE_16:
        return WHITE_16
    if floating:
        kind, top = "floats", peak
        suggestion = next((white for white in (255, 4095, WHITE_16) if white / 4 < peak <= white), peak or 1)
    else:
        kind, top = "whole numbers", peak if peak > WHITE_16 else bright
        suggestion = 2 ** max(8, 2 * math.ceil(int(top).bit_length() / 2)) - 1
    raise InputError(
        f"{path}: the set's pixels are {kind} up to about {top:g}, which leaves open what value means white; "
        f"give it, for example --full-scale {suggestion:.{6 if floating else 12}g}"
    )
