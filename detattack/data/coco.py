"""COCO JSON, read and written.

Two keys of our own carry what the format lacks: an image's `ignored_regions`, and an annotation's `oriented` box.
"""

import os
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detattack.data import splits
from detattack.data.annotations import REGION, DetectionSet, Id, Row, Truth, check_size
from detattack.data.files import name_files, real_paths
from detattack.data.relocation import locate
from detattack.data.selection import Selection
from detattack.data.text import number, read_json, word
from detattack.errors import InputError

_IMAGE_FOLDERS = ("images", "data", "JPEGImages", "img", "imgs")


def _field(record: Any, key: str, where: str) -> Any:
    if not isinstance(record, dict) or record.get(key) is None:
        raise InputError(f"{where}: has no `{key}`")
    return record[key]


def _records(content: Any, key: str, path: Path) -> list[tuple[str, Any]]:
    records = _field(content, key, f"{path}: not a COCO annotation file")
    if not isinstance(records, list):
        raise InputError(f"{path}: `{key}` must be a list")
    return [(f"{path}, {key}[{position}]", record) for position, record in enumerate(records)]


def _id(record: Any, key: str, where: str) -> str:
    """Exporters mix 7, 7.0 and "7"."""
    value = _field(record, key, where)
    if isinstance(value, float) and (value.is_integer() or number(value, where).is_integer()):
        value = int(value)
    return str(value) if isinstance(value, int) else word(value, f"{where}, {key}")


def _by_id(records: list[tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    found: dict[str, tuple[str, Any]] = {}
    for where, record in records:
        if found.setdefault(_id(record, "id", where), (where, record))[0] != where:
            raise InputError(f"{where}: id {record['id']!r:.60} is used twice")
    return found


def _numbers(values: Any, count: int, form: str, where: str) -> list[float]:
    if not isinstance(values, list) or len(values) != count:
        raise InputError(f"{where}: {form}")
    found = [number(value, where) for value in values]
    if min(found[2:4]) < 0:
        raise InputError(f"{where}: the width or height is negative")
    return found


def _box(values: Any, where: str) -> tuple[float, float, float, float]:
    x, y, width, height = _numbers(values, 4, "a box must be [x, y, width, height]", where)
    return x, y, width, height


def _flag(record: dict, key: str, where: str) -> bool:
    value = record.get(key) or False
    return value if isinstance(value, bool) else number(value, f"{where}, {key}") != 0


def _row(annotation: Any, label: int, where: str) -> Row:
    crowd = _flag(annotation, "iscrowd", where) or _flag(annotation, "ignore", where)
    area = number(annotation["area"], where) if annotation.get("area") else None
    oriented = None
    if annotation.get("oriented") is not None:
        form = "`oriented` must be [centre x, centre y, width, height, angle in radians]"
        oriented = tuple(_numbers(annotation["oriented"], 5, form, where))
    return Row(*_box(_field(annotation, "bbox", where), where), label, crowd, area, oriented)


def _regions(image: dict, where: str) -> list[Row]:
    boxes = image.get("ignored_regions") or []
    if not isinstance(boxes, list):
        raise InputError(f"{where}: `ignored_regions` must be a list of boxes")
    return [Row(*_box(box, where), REGION) for box in boxes]


def _refuse_corners(rows: Sequence[Row], path: Path) -> None:
    """Boxes that are given by their corners may all stay inside the image. Their stated areas give them away."""
    stated = [(row, row.area) for row in rows if row.area and (row.x or row.y)]
    as_corners = (
        row.width > row.x
        and abs((row.width - row.x) * (row.height - row.y) - area) < 1e-3 * area < abs(row.width * row.height - area)
        for row, area in stated
    )
    if stated and all(as_corners):
        raise InputError(f"{path}: by their areas the boxes are corners, where `bbox` must be [x, y, width, height]")


def _usual_places(path: Path) -> list[Path]:
    """Where exporters put a file's images. Folders that are named for its split go before general ones."""
    here, last_word = path.absolute().parent, path.stem.rpartition("_")[2]
    here = Path(os.path.realpath(here)) if here.name == ".." else here
    split = splits.mentioned(path.stem) or splits.named(here.name)

    def of_split(folder: Path) -> list[Path]:
        names = splits.subfolders(folder) if os.access(folder, os.R_OK) else []
        alike = [name for name in names if split and splits.mentioned(name) == split]
        # `val2014` is no place for the images of `instances_val2017`, so a guess must be the only one.
        guess = alike if len(alike) == 1 and not re.search(r"\d", last_word) else []
        return [folder / name for name in ([path.stem, last_word] if last_word else []) + guess if name in names]

    places = [here]
    for folder in (here, here.parent, *[here.parent.parent] * bool(splits.named(here.name))):
        general = [folder / name for name in _IMAGE_FOLDERS]
        places += [place / name for place in of_split(folder) for name in ("", *_IMAGE_FOLDERS)]
        places += [place for images in general for place in of_split(images)] + general
    return [place for place in dict.fromkeys([*places, here.parent]) if os.path.isdir(place)]


def is_coco(path: Path) -> bool:
    """Whether a file holds COCO annotations. One that cannot be parsed is an error, since it may be meant to.

    Args:
        path: a JSON file.
    """
    content = read_json(path)
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= set(content)


def load(path: Path, image_root: Path | None, selection: Selection, without: Container[str] = ()) -> DetectionSet:
    """Reads a COCO annotation file.

    Args:
        path: the JSON file.
        image_root: the images' folder; by default they are looked for in the usual places.
        selection: which images to take.
        without: the real paths of images to leave out, as belonging to another split.
    """
    content = read_json(path)
    images, categories = (_by_id(_records(content, key, path)) for key in ("images", "categories"))
    if not images:
        raise InputError(f"{path}: lists no images")
    classes: list[str] = []
    class_ids: list[Id] = []
    labels = dict.fromkeys(categories, REGION)
    for key, (where, category) in categories.items():
        name = word(_field(category, "name", where), where)
        if not re.fullmatch(r"ignored?[ _-]?regions?", name.lower()):
            labels[key] = len(classes)
            classes.append(name)
            class_ids.append(category["id"])
    rows = defaultdict(list)
    for where, annotation in _records(content, "annotations", path):
        image, category = (_id(annotation, key, where) for key in ("image_id", "category_id"))
        if image not in images or category not in labels:
            kind, value = ("image_id", image) if image not in images else ("category_id", category)
            raise InputError(f"{where}: {kind} {value:.60} is not listed")
        rows[image].append(_row(annotation, labels[category], where))
    _refuse_corners([row for own in rows.values() for row in own], path)

    # LVIS names its images by their address alone.
    listed = [(where, image.get("file_name") or image.get("coco_url")) for where, image in images.values()]
    if unnamed := [where for where, name in listed if name is None]:
        raise InputError(f"{unnamed[0]}: has no `file_name`")
    files, notes = locate(listed, [image_root] if image_root else _usual_places(path), forced=image_root is not None)
    real = real_paths(files)
    kept = [(key, file) for key, file in zip(images, files) if real[file] not in without]
    if not kept:
        raise InputError(f"{path}: lists no image of that split")
    files = [file for _, file in kept]
    names = name_files(files)
    chosen = {name: kept[names[name]] for name in selection.of(list(names))}
    taken = selection.check({name: file for name, (_, file) in chosen.items()}, files)
    truths = []
    for item, (key, _) in zip(taken.items, chosen.values()):
        where, image = images[key]
        check_size(item, number(image.get("height") or 0, where), number(image.get("width") or 0, where), where)
        truths.append(Truth.of(rows[key] + _regions(image, where), where))
    data = DetectionSet.labelled(taken, truths, classes, class_ids, path).noting(*notes)
    return replace(data, image_ids=[images[key][1]["id"] for key, _ in chosen.values()])


def xywh(corners: list[float]) -> list[float]:
    """A box as COCO's files give it.

    Args:
        corners: x1, y1, x2, y2.
    """
    x1, y1, x2, y2 = corners
    return [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]


def _turned(box: np.ndarray) -> dict[str, Any]:
    x, y, width, height, angle = box
    along, across = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * [[width], [height]]
    corners = [x, y] + np.array([-along - across, along - across, along + across, across - along]) / 2
    return {"oriented": box.tolist(), "segmentation": [corners.ravel().round(3).tolist()]}


def as_coco(data: DetectionSet, folder: Path) -> dict[str, Any]:
    """A labelled set as the content of a COCO file.

    Args:
        data: the set.
        folder: where the file will lie; its image paths start from there.
    """
    images, annotations = [], []
    for item, image_id, truth in zip(data.items, data.image_ids, data.truths or []):
        images.append(
            {
                "id": image_id,
                "file_name": Path(os.path.relpath(item.path, folder)).as_posix(),
                "height": item.size[0],
                "width": item.size[1],
                "ignored_regions": [xywh(region) for region in truth.regions.tolist()],
            }
        )
        annotations += [
            {
                "image_id": image_id,
                "category_id": data.class_ids[label],
                "bbox": xywh(box),
                "area": area,
                "iscrowd": int(crowd),
            }
            | ({} if truth.oriented is None else _turned(truth.oriented[i]))
            for i, (box, label, area, crowd) in enumerate(
                zip(truth.boxes.tolist(), truth.labels, truth.areas.tolist(), truth.crowd)
            )
        ]
    return {
        "info": {},
        "images": images,
        # pycocotools takes annotation id 0 for "unmatched".
        "annotations": [{"id": position, **annotation} for position, annotation in enumerate(annotations, 1)],
        "categories": [{"id": key, "name": name} for key, name in zip(data.class_ids, data.classes)],
    }
