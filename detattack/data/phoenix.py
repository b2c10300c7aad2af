"""MSTAR's raw Phoenix files: a text header, then big-endian float32 magnitudes and phases."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detattack.core.pixels import Picture, Size
from detattack.data.depth import eight_bit
from detattack.data.images import Item, check_pixels, file_digest, is_image
from detattack.data.text import file_size, opening, reading
from detattack.errors import InputError, first_line

MAX_HEADER_BYTES = 2**16
"""Real headers have about 2,000."""


@dataclass(frozen=True)
class Header:
    """What a file says about its chip."""

    target: str
    """The class, as MSTAR's folders name it."""
    depression: int | None
    """The radar's angle below the horizon, in degrees."""
    size: Size
    start: int
    """The offset of the first magnitude."""


@dataclass(frozen=True)
class Chip:
    """The magnitudes, scaled so that the chip's brightest is 255, and the phases in radians."""

    picture: Picture
    phase: np.ndarray


def is_phoenix(path: Path) -> bool:
    """Whether a file is a raw chip. A numeric suffix is enough, so that a damaged one is named and not passed over.

    Args:
        path: any file of a data set.
    """
    if is_image(path):
        return False
    return path.suffix[1:].isdigit() or (os.path.isfile(path) and b"[PhoenixHeaderVer" in opening(path, 32))


def header(path: Path) -> Header:
    """Reads and checks a file's header, and nothing after it.

    Args:
        path: a raw chip.
    """
    text, end, _ = opening(path, MAX_HEADER_BYTES).partition(b"[EndofPhoenixHeader]")
    if not end:
        raise InputError(f"{path}: truncated or not a Phoenix file: its header has no end")
    pairs = (line.partition("=") for line in text.decode("latin-1").splitlines())
    fields = {key: value.strip() for key, _, value in pairs if value.strip()}
    try:
        start, rows, columns = (int(fields[key]) for key in ("PhoenixHeaderLength", "NumberOfRows", "NumberOfColumns"))
        start += int(fields.get("native_header_length", 0))
        target = fields["TargetType"]
        angle = fields.get("DesiredDepression") or fields.get("MeasuredDepression")
        depression = round(float(angle)) if angle else None
    except (KeyError, ValueError, OverflowError) as error:
        cause = first_line(error).partition(";")[0]
        raise InputError(f"{path}: the Phoenix header lacks a field or has a bad one ({cause})") from error
    if min(start, rows, columns) < 1:
        raise InputError(f"{path}: the Phoenix header gives a length or size below 1")
    check_pixels(rows * columns, path)
    if (size := file_size(path)) < (needed := start + 8 * rows * columns):
        raise InputError(f"{path}: truncated: {size} bytes, where a {columns}x{rows} chip needs {needed}")
    # The header's type ends in the kind of vehicle (bmp2_tank, zsu23-4_gun); the class folders leave that out.
    name = re.sub(r"_(tank|transport|truck|gun|bulldozer)$", "", target).upper()
    return Header(name, depression, (rows, columns), start)


def read(path: Path) -> Chip:
    """Reads a chip's pixels.

    Args:
        path: a raw chip.
    """
    stated = header(path)
    rows, columns = stated.size
    with reading(path):
        magnitude, phase = np.fromfile(path, ">f4", 2 * rows * columns, offset=stated.start).reshape(2, rows, columns)
    return Chip(eight_bit(magnitude, path, magnitude.max() or 1), phase.astype(np.float32))


def item(name: str, path: Path) -> Item:
    """Checks a chip, as `check_images` does an image.

    Args:
        name: its name in the set.
        path: its file.
    """
    height, width = read(path).phase.shape
    return Item(name, path, (height, width), file_digest(path))
