"""COCO JSON, read and written. An image's `ignored_regions` key carries VisDrone's regions through the format."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from detattack.data.annotations import REGION, DetectionSet, Id, Row, Truth
from detattack.data.images import check_images, name_files
from detattack.data.subsets import Subset
from detattack.data.text import number, read_json
from detattack.errors import InputError


def _field(record: Any, key: str, where: str) -> Any:
    if not isinstance(record, dict) or record.get(key) is None:
        raise InputError(f"{where}: has no `{key}`")
    return record[key]


def _records(content: Any, key: str, path: Path) -> list[tuple[str, Any]]:
    records = _field(content, key, f"{path}: not a COCO annotation file")
    if not isinstance(records, list):
        raise InputError(f"{path}: `{key}` must be a list")
    return [(f"{path}, {key}[{position}]", record) for position, record in enumerate(records)]


def _key(value: Any) -> str:
    """Exporters mix 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(records: list[tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    found: dict[str, tuple[str, Any]] = {}
    for where, record in records:
        if found.setdefault(_key(_field(record, "id", where)), (where, record))[0] != where:
            raise InputError(f"{where}: id {record['id']!r} is used twice")
    return found


def _box(values: Any, where: str) -> tuple[float, float, float, float]:
    if not isinstance(values, list) or len(values) != 4:
        raise InputError(f"{where}: a box must be [x, y, width, height]")
    x, y, width, height = (number(value, where) for value in values)
    if width < 0 or height < 0:
        raise InputError(f"{where}: the width or height is negative")
    return x, y, width, height


def _oriented(values: Any, where: str) -> tuple[float, ...] | None:
    if values is None:
        return None
    if not isinstance(values, list) or len(values) != 5:
        raise InputError(f"{where}: `oriented` must be [centre x, centre y, width, height, angle in radians]")
    return tuple(number(value, where) for value in values)


def _turned(box: np.ndarray) -> dict[str, Any]:
    x, y, width, height, angle = box
    along, across = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * [[width], [height]]
    corners = [x, y] + np.array([-along - across, along - across, along + across, across - along]) / 2
    return {"oriented": box.tolist(), "segmentation": [corners.ravel().round(3).tolist()]}


def _flag(record: dict, key: str, where: str) -> bool:
    value = record.get(key) or False
    return value if isinstance(value, bool) else number(value, f"{where}, {key}") != 0


def _image_root(path: Path, sample: str) -> Path:
    split, here = path.stem.rpartition("_")[2], path.absolute().parent
    places = [here, here / "images", here / split, here / split / "images", here / "images" / split]
    places += [here.parent / split, here.parent / "images", here.parent / "images" / split, here.parent]
    root = next((place for place in places if (place / sample).is_file()), None)
    if root is None:
        raise InputError(f"{path}: cannot find its image {sample!r}; give the images' folder as --image-root")
    return root


def load(path: Path, image_root: Path | None, subset: Subset) -> DetectionSet:
    content = read_json(path)
    images, categories = (_by_id(_records(content, key, path)) for key in ("images", "categories"))
    if not images:
        raise InputError(f"{path}: lists no images")
    classes: list[str] = []
    class_ids: list[Id] = []
    labels = dict.fromkeys(categories, REGION)
    for key, (where, category) in categories.items():
        name = str(_field(category, "name", where))
        if not re.fullmatch(r"ignored?[ _-]?regions?", name.lower()):
            labels[key] = len(classes)
            classes.append(name)
            class_ids.append(category["id"])
    rows = defaultdict(list)
    for where, annotation in _records(content, "annotations", path):
        image, category = (_key(_field(annotation, key, where)) for key in ("image_id", "category_id"))
        if image not in images or category not in labels:
            kind, value = ("image_id", image) if image not in images else ("category_id", category)
            raise InputError(f"{where}: {kind} {value} is not listed")
        crowd = _flag(annotation, "iscrowd", where) or _flag(annotation, "ignore", where)
        area = number(annotation["area"], where) if annotation.get("area") else None
        box = _box(_field(annotation, "bbox", where), where)
        rows[image].append(Row(*box, labels[category], crowd, area, _oriented(annotation.get("oriented"), where)))

    listed = list(images.values())
    spellings = [str(_field(image, "file_name", where)).replace("\\", "/") for where, image in listed]
    root = image_root or _image_root(path, spellings[0])
    names = name_files([root / spelling for spelling in spellings], subset=subset)
    items = check_images({name: root / spellings[position] for name, position in names.items()})
    truths = []
    for item, (where, image) in zip(items, (listed[position] for position in names.values())):
        stated = tuple(number(image.get(key) or real, where) for key, real in zip(("height", "width"), item.size))
        if stated != item.size:
            raise InputError(
                f"{where}: says {stated[1]:g}x{stated[0]:g} px, but {item.path} is {item.size[1]}x{item.size[0]} "
                "when upright, so its boxes would not fit"
            )
        regions = [Row(*_box(box, where), REGION) for box in image.get("ignored_regions") or []]
        truths.append(Truth.of(rows[_key(image["id"])] + regions, where))
    return DetectionSet(items, [listed[position][1]["id"] for position in names.values()], classes, class_ids, truths)


def xywh(corners: list[float]) -> list[float]:
    x1, y1, x2, y2 = corners
    return [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]


def as_coco(data: DetectionSet, folder: Path) -> dict[str, Any]:
    """`data` as the content of a COCO file whose image paths start from `folder`."""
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
