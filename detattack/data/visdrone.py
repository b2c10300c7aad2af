"""VisDrone2019-DET as downloaded: `images/` beside `annotations/`."""

import re
from collections.abc import Mapping
from pathlib import Path

from detattack.data.annotations import REGION, DetectionSet, Row, Truth, check_count
from detattack.data.files import Finder
from detattack.data.images import find_images
from detattack.data.label_files import required
from detattack.data.selection import Selection
from detattack.data.text import lines, number
from detattack.errors import InputError

CLASSES = ["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"]
_OTHERS = 11


def read_annotation(path: Path) -> Truth:
    """Reads one image's rows of x, y, width, height, score, category, truncation and occlusion.

    Args:
        path: the annotation file.
    """
    rows: list[Row] = []
    for where, line in lines(path):
        cells = re.split(r"\s*[,;]\s*|\s+", line.replace('"', "").rstrip(",; \t"))
        if cells == [""]:
            continue
        if len(cells) != 8:
            raise InputError(
                f"{where}: expected 8 values (x,y,w,h,score,category,truncation,occlusion), found {len(cells)}"
            )
        x, y, width, height, score, category, _, _ = (number(cell, where) for cell in cells)
        pointed = [cell for cell in cells if "." in cell]
        if 0 < len(pointed) < 3 and all(re.fullmatch(r"[1-9]\.\d{3}", cell) for cell in pointed):
            raise InputError(f"{where}: {pointed[0]} may hold a thousands separator; write whole pixels without one")
        if category not in range(_OTHERS + 1):
            raise InputError(f"{where}: category {cells[5]} is not one of 0 to {_OTHERS}")
        if width < 0 or height < 0:
            raise InputError(f"{where}: the width or height is negative")
        if category != _OTHERS:
            rows.append(Row(x, y, width, height, int(category) - 1 if category else REGION, crowd=score == 0))
        check_count(len(rows), where)
    return Truth.of(rows, path)


def load(root: Path, selection: Selection | None) -> DetectionSet:
    """Reads a folder as it is downloaded.

    Args:
        root: holds `images/` and `annotations/`.
        selection: which images to take; None takes all.
    """
    images, finder = root / "images", Finder()
    files = {
        image: finder.find(root / "annotations" / image.relative_to(images).with_suffix(".txt"))
        for image in find_images(images)
    }
    return read(files, selection or Selection(), root / "annotations", images)


def read(
    files: Mapping[Path, Path | None], selection: Selection, source: Path, root: Path | None = None
) -> DetectionSet:
    """Reads images whose annotation files have been found.

    Args:
        files: each image's annotation file, if it has one.
        selection: which images to take.
        source: where the annotations lie, for an error.
        root: the folder that the images' names start from; by default their common one.
    """
    taken = selection.take(list(files), root, {image for image, file in files.items() if file})
    truths = [read_annotation(file) for file in required(files, taken.items, source)]
    return DetectionSet.labelled(taken, truths, CLASSES, range(1, _OTHERS), source)
