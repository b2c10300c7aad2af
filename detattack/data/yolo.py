"""A YOLO data set: a data.yaml, and label files that mirror the image folders."""

from pathlib import Path
from typing import Any

from detattack.core.pixels import Size
from detattack.data.annotations import DetectionSet, Row, TextFiles, Truth, check_count
from detattack.data.images import check_images, find_images, name_files
from detattack.data.subsets import Subset
from detattack.data.text import lines, number, read_yaml
from detattack.errors import InputError, some


def read_labels(path: Path, size: Size, classes: int) -> Truth:
    """Rows of class, centre x, centre y, width and height, or of class and a polygon, as fractions of the image."""
    rows: list[Row] = []
    height, width = size
    for where, line in lines(path):
        label, *values = (number(cell, where) for cell in line.split())
        if len(values) < 4 or len(values) % 2:
            raise InputError(f"{where}: expected a class and 4 values, or a polygon; found {len(values)} values")
        if label not in range(classes):
            raise InputError(f"{where}: class {label:g} is not one of 0 to {classes - 1}")
        if min(values) < -0.01 or max(values) > 1.01:
            raise InputError(f"{where}: coordinates must be fractions of the image, from 0 to 1")
        if len(values) == 4:
            x, y, w, h = values[0] - values[2] / 2, values[1] - values[3] / 2, values[2], values[3]
        else:
            x, y = min(values[::2]), min(values[1::2])
            w, h = max(values[::2]) - x, max(values[1::2]) - y
        rows.append(Row(x * width, y * height, w * width, h * height, int(label)))
        check_count(len(rows), where)
    return Truth.of(rows, path)


def _class_names(names: Any, path: Path) -> list[str]:
    if isinstance(names, dict):
        names = {number(key, f"{path}, names"): name for key, name in names.items()}
        if set(names) != set(range(len(names))):
            raise InputError(f"{path}: the keys of `names` must run from 0 to {len(names) - 1}")
        names = [names[key] for key in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path}: `names` must list the classes")
    return names


def _images(entry: str, bases: list[Path], path: Path) -> list[Path]:
    entry = entry.replace("\\", "/")
    # Roboflow's exports start with a `../` that is not meant.
    places = [base / Path(spelling).expanduser() for spelling in (entry, entry.removeprefix("../")) for base in bases]
    place = next((place for place in places if place.exists()), None)
    if place is None:
        raise InputError(f"{path}: {places[0]} does not exist; correct `path`, or give --image-root")
    if place.is_dir():
        return find_images(place)
    return [place.parent / line.replace("\\", "/") for _, line in lines(place)]


def _label_path(image: Path) -> Path:
    parts = list(image.absolute().parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 1 - parts[::-1].index("images", 1)] = "labels"
    return Path(*parts)


def load(path: Path, split: str, image_root: Path | None, subset: Subset) -> DetectionSet:
    config = read_yaml(path)
    classes = _class_names(config.get("names"), path)
    if not config.get(split):
        raise InputError(f"{path}: has no `{split}` entry; --split chooses another")
    root = Path(str(config.get("path", ".")).replace("\\", "/")).expanduser()
    bases = [image_root] if image_root else [path.parent / root, root, path.parent]
    entries = config[split] if isinstance(config[split], list) else [config[split]]
    paths = list(dict.fromkeys(image for entry in entries for image in _images(str(entry), bases, path)))
    if not paths:
        raise InputError(f"{path}: `{split}` lists no images")
    files = {name: paths[position] for name, position in name_files(paths, subset=subset).items()}
    items, finder = check_images(files), TextFiles()
    labels = [finder.beside(_label_path(item.path)) for item in items]
    if not any(labels):
        raise InputError(f"{path}: no label files; expected {_label_path(items[0].path).with_suffix('.txt')}")
    truths = [
        read_labels(label, item.size, len(classes)) if label else Truth.of([], item.path)
        for item, label in zip(items, labels)
    ]
    missing = [item.path.name for item, label in zip(items, labels) if label is None]
    notes = [f"No label file, so scored as background, as YOLO does: {some(missing, 100)}."] if missing else []
    return DetectionSet(items, list(files), classes, list(range(len(classes))), truths, notes)
