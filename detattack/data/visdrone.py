"""VisDrone2019-DET as downloaded: `images/` beside `annotations/`."""

import re
from pathlib import Path

from detattack.data.annotations import REGION, DetectionSet, Row, TextFiles, Truth, check_count
from detattack.data.images import check_images, find_images, name_files
from detattack.data.subsets import Subset
from detattack.data.text import lines, number
from detattack.errors import InputError, some

CLASSES = ["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"]
_OTHERS = 11


def read_annotation(path: Path) -> Truth:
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


def load(root: Path, subset: Subset | None) -> DetectionSet:
    images = root / "images"
    paths = find_images(images)
    files = {name: paths[position] for name, position in name_files(paths, images, subset).items()}
    finder = TextFiles()
    found = {file: finder.beside(root / "annotations" / file.relative_to(images)) for file in files.values()}
    if missing := [file.name for file, annotation in found.items() if annotation is None]:
        raise InputError(
            f"{root / 'annotations'}: no annotation file for {some(missing)}; an empty file marks an empty image"
        )
    truths = [read_annotation(annotation) for annotation in found.values() if annotation]
    return DetectionSet(check_images(files), list(files), CLASSES, list(range(1, _OTHERS)), truths)
