"""MSTAR's raw Phoenix files: a text header, then big-endian float32 magnitudes and phases."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detattack.core.pixels import Picture
from detattack.data.images import SUFFIXES, Item, eight_bit
from detattack.data.text import reading
from detattack.errors import InputError


@dataclass(frozen=True)
class Chip:
    picture: Picture
    phase: np.ndarray
    target: str


def is_phoenix(path: Path) -> bool:
    """A numeric suffix is enough, so that a file with a damaged header is named and not passed over."""
    if path.suffix.lower() in SUFFIXES:
        return False
    with reading(path), path.open("rb") as file:
        return path.suffix[1:].isdigit() or b"[PhoenixHeaderVer" in file.read(32)


def read(path: Path) -> Chip:
    with reading(path):
        content = path.read_bytes()
    header, end, _ = content.partition(b"[EndofPhoenixHeader]")
    if not end:
        raise InputError(f"{path}: truncated or not a Phoenix file: its header has no end")
    fields = dict(re.findall(r"^(\w+)= *(.*?)\s*$", header.decode("latin-1"), re.MULTILINE))
    try:
        start, rows, columns = (int(fields[key]) for key in ("PhoenixHeaderLength", "NumberOfRows", "NumberOfColumns"))
        start += int(fields.get("native_header_length") or 0)
        target = fields["TargetType"]
    except (KeyError, ValueError) as error:
        raise InputError(f"{path}: the Phoenix header lacks a field or has a bad one ({error})") from error
    if min(start, rows, columns) < 1:
        raise InputError(f"{path}: the Phoenix header gives a length or size below 1")
    if len(content) < (needed := start + 8 * rows * columns):
        raise InputError(f"{path}: truncated: {len(content)} bytes, where a {columns}x{rows} chip needs {needed}")
    magnitude, phase = np.frombuffer(content, ">f4", 2 * rows * columns, start).reshape(2, rows, columns)
    # The header's type ends in the kind of vehicle (bmp2_tank, zsu23-4_gun); the class folders leave that out.
    name = re.sub(r"_(tank|transport|truck|gun|bulldozer)$", "", target).upper()
    return Chip(eight_bit(magnitude, path), phase.astype(np.float32), name)


def item(name: str, path: Path) -> Item:
    height, width = read(path).phase.shape
    return Item(name, path, (height, width), hashlib.sha256(path.read_bytes()).hexdigest())
