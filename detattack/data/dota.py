"""DOTA's own labels: for each image a text file, with four corners, a class and a `difficult` flag in each row."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from detattack.data.annotations import DetectionSet, Row, Truth, check_count, oriented_box
from detattack.data.label_files import required
from detattack.data.selection import Selection
from detattack.data.text import lines, number, word
from detattack.errors import InputError

CLASSES = [
    *("plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court", "ground-track-field"),
    *("harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter", "roundabout", "soccer-ball-field"),
    "swimming-pool",
]
"""Version 1.0's, in ultralytics' order. Any other class of a set follows them."""
_HEADER = re.compile(r"['\"]?(imagesource|gsd|acquisition dates?)['\"]?\s*:", re.IGNORECASE)
_COORDINATES = 8


def _cells(line: str) -> list[str]:
    return re.findall(r'[^\s,;"]+', line)


def fits(line: str) -> bool:
    """Whether a label file is DOTA's.

    Args:
        line: its first line.
    """
    cells = _cells(line)
    return bool(_HEADER.match(line)) or (len(cells) > _COORDINATES and cells[_COORDINATES][0].isalpha())


def _objects(path: Path) -> Iterator[tuple[str, list[str], str, bool]]:
    """Where each object stands, its coordinates, its class, and whether it is difficult."""
    rows = ((where, _cells(line)) for where, line in lines(path) if not _HEADER.match(line))
    for count, (where, cells) in enumerate((row for row in rows if row[1]), 1):
        check_count(count, where)
        words = cells[_COORDINATES:]
        flag = words.pop() if len(words) > 1 and not words[-1][0].isalpha() else "0"
        if not words or re.fullmatch(r"[-+.\d]+", words[0]):
            raise InputError(f"{where}: expected 8 coordinates, a class name and a `difficult` flag")
        yield where, cells[:_COORDINATES], word(" ".join(words), where), number(flag, where) != 0


def _truth(path: Path, classes: list[str]) -> Truth:
    rows = []
    for where, cells, name, difficult in _objects(path):
        corners = np.array([number(cell, where) for cell in cells]).reshape(4, 2)
        (x, y), (width, height) = corners.min(0), np.ptp(corners, axis=0)
        rows.append(Row(x, y, width, height, classes.index(name), difficult, oriented=oriented_box(corners)))
    return Truth.of(rows, path)


def read(files: Mapping[Path, Path | None], selection: Selection, source: Path) -> DetectionSet:
    """Reads images with DOTA labels. A difficult object is marked as a crowd, so that it is neither hit nor miss.

    Args:
        files: each image's label file, if it has one.
        selection: which images to take.
        source: the set's folder, for an error.
    """
    taken = selection.take(list(files), labelled={image for image, file in files.items() if file})
    chosen = required(files, taken.items, source)
    names = {name for file in files.values() if file for _, _, name, _ in _objects(file)}
    classes = CLASSES + sorted(names - set(CLASSES))
    truths = [_truth(file, classes) for file in chosen]
    return DetectionSet.labelled(taken, truths, classes, range(len(classes)), source)
