"""Telling the label files of a detection folder from its other files, and pairing them with their images."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from detattack.data.files import folded
from detattack.data.images import Item, is_image
from detattack.data.text import opening
from detattack.errors import InputError, some

_LABEL_FOLDER = re.compile(r"annotations?|labels?|labeltxt.*|annfiles|anns?|xmls?|gt")
_IMAGE_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?")
_LABEL_NAME = re.compile(r"annot|label|bbox|instances|ground.?truth|(?<![a-z])gt(?![a-z])")
_BOX_WORD = re.compile(rb"box|[xy]_?(min|max)|\bx(1|tl)\b|polygon|shape_attributes|\"(shapes|categories)\"", re.I)
_TABLES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".odgt", ".xml", ".geojson", ".manifest"}
_RECORDS = {".tfrecord", ".tfrecords", ".record"}
_ARCHIVES = {".mat", ".parquet", ".pkl", ".xlsx"}
_GLANCE = 2**16
"""How many of a file's bytes are searched for the words that label formats use."""


def is_label_folder(name: str) -> bool:
    """Whether a folder's name is one that labels are kept under.

    Args:
        name: the folder's.
    """
    return bool(_LABEL_FOLDER.fullmatch(folded(name)))


def among(files: Sequence[Path], root: Path) -> list[Path]:
    """The files that seem to hold labels, in any format, by their folder, their name or their first bytes.

    Args:
        files: all of a set's files.
        root: the set's folder.
    """
    stems = {folded(name) for file in files if is_image(file) for name in (file.stem, file.name)}

    def holds_labels(file: Path) -> bool:
        suffix = folded(file.suffix)
        if suffix in _RECORDS or any(map(is_label_folder, file.parts[len(root.parts) : -1])):
            return True
        if suffix not in _TABLES | _ARCHIVES or folded(file.name).endswith(".aux.xml"):  # which is GDAL's
            return False
        if (suffix in (".txt", ".xml") and folded(file.stem) in stems) or _LABEL_NAME.search(folded(file.stem)):
            return True
        if suffix in _ARCHIVES or not os.path.isfile(file) or folded(file.stem).startswith(("readme", "licen")):
            return False
        start = opening(file, _GLANCE).replace(b"\0", b"")  # so that UTF-16 shows its words too
        return bool(_BOX_WORD.search(start)) or (suffix == ".json" and (not start or b'"images"' in start))

    return [file for file in files if holds_labels(file)]


def pair(images: Sequence[Path], labels: Sequence[Path], root: Path) -> dict[Path, Path | None]:
    """Each image's label file: the one of its stem, and where stems repeat, the one in the matching folder.

    Args:
        images: below `root`.
        labels: below `root`, all of one format.
        root: the set's folder.
    """

    @cache
    def place(folder: Path) -> tuple[str, ...]:
        parts = map(folded, folder.relative_to(root).parts)
        return tuple(part for part in parts if not is_label_folder(part) and not _IMAGE_FOLDER.fullmatch(part))

    by_stem, by_place, folders = defaultdict(list), defaultdict(list), defaultdict(set)
    for label in labels:
        by_stem[folded(label.stem)].append(label)
        by_place[folded(label.stem), place(label.parent)].append(label)
    for image in images:
        folders[folded(image.stem)].add(image.parent)
    pairs: dict[Path, Path | None] = {}
    for image in images:
        stem = folded(image.stem if by_stem[folded(image.stem)] else image.name)
        is_only_one = len(folders[folded(image.stem)]) == 1
        found = by_place[stem, place(image.parent)] or (by_stem[stem] if is_only_one else [])
        if len(found) > 1:  # DOTA comes with several versions of its labels
            found = [label for label in found if folded(label.parent.name) == "labeltxt"] or found
        if len(found) > 1:
            raise InputError(f"{image}: has several label files ({some(found)}); keep one set of them in {root}")
        pairs[image] = found[0] if found else None
    return pairs


def required(files: Mapping[Path, Path | None], items: Sequence[Item], source: Path) -> list[Path]:
    """The label file of each image, for a format in which every image has one.

    Args:
        files: each image's label file, if it has one.
        items: the images that the run takes.
        source: where the labels lie, for the error.
    """
    if missing := [item.path.name for item in items if files[item.path] is None]:
        raise InputError(f"{source}: no annotation file for {some(missing)}; an empty file marks an empty image")
    return [file for item in items if (file := files[item.path])]
