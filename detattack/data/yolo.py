"""A YOLO data set: a YAML file that names the classes and the images, and label files that mirror the image folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detattack.data import splits, yolo_labels
from detattack.data.annotations import DetectionSet
from detattack.data.class_names import unnamed
from detattack.data.files import Finder, entries, folded
from detattack.data.images import find_images, is_image
from detattack.data.relocation import locate, spelled, stand_ins
from detattack.data.selection import Selection
from detattack.data.text import MAX_YAML_BYTES, file_size, lines, number, opening, read_json, read_yaml, word
from detattack.data.yolo_labels import BOX, Form
from detattack.errors import InputError, some

SUFFIXES = (".yaml", ".yml")
MAX_CLASSES = 100_000
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
"""Where labelImg, Label Studio, CVAT and Roboflow list the classes, one a line, when they write no YAML file."""
_USUAL_KEYS = [re.compile(rb"\b(%s)\W?\s*:" % keys) for keys in (b"names|nc", b"train|val|valid|validation|test")]
"""They tell a data set's YAML file from others, which need not even be valid."""
_SETTINGS_FOLDERS = ("~/.config", "~/Library/Application Support", "~/AppData/Roaming")


def config_in(folder: Path) -> Path | None:
    """The YAML file that describes a folder: the only one that names classes, or the one named as the folder is.

    Args:
        folder: a data set's.
    """
    listed = entries(folder) if os.access(folder, os.R_OK) else []
    files = [file for file in listed if folded(file.suffix) in SUFFIXES and os.path.isfile(file)]
    configs = [file for file in files if all(key.search(opening(file, MAX_YAML_BYTES)) for key in _USUAL_KEYS)]
    if len(configs) > 1:
        own = [file for file in configs if file.stem == Path(os.path.abspath(folder)).name]
        if len(own) != 1:
            raise InputError(f"{folder}: holds several YAML files ({some(configs)}); give one of them as --data")
        return own[0]
    return configs[0] if configs else None


def listed_classes(files: Sequence[Path], folder: Path) -> list[str]:
    """The class names of a set that has no YAML file.

    Args:
        files: all of the set's files.
        folder: its folder, for an error.
    """
    found = {
        tuple(word(line, where) for where, line in lines(file)) for file in files if folded(file.name) in _NAME_LISTS
    }
    if len(found) != 1 or () in found:
        raise InputError(
            f"{folder}: holds labels in YOLO's format, but no one list of their classes; give a data.yaml with `val` "
            "and `names` as --data, and this folder as --image-root if that file lies elsewhere"
        )
    return list(found.pop())


def _count(value: Any, where: str, most: int) -> int:
    if not ((count := number(value, where)).is_integer() and 0 < count <= most):
        raise InputError(f"{where}: must be a whole number from 1 to {most}")
    return int(count)


def _class_names(config: dict[str, Any], path: Path) -> list[str]:
    names = config.get("names")
    if not names and "nc" in config:
        return unnamed(_count(config["nc"], f"{path}, nc", MAX_CLASSES))
    if isinstance(names, dict):
        names = {number(key, f"{path}, names"): name for key, name in names.items()}
        if set(names) != set(range(len(names))):
            raise InputError(f"{path}: the keys of `names` must run from 0 to {len(names) - 1}")
        names = [names[key] for key in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path}: `names` must list the classes")
    return [word(name, f"{path}, names") for name in names]


def _stated_form(config: dict[str, Any], path: Path) -> Form | None:
    if shape := config.get("kpt_shape"):
        where = f"{path}, kpt_shape"
        if not isinstance(shape, list) or len(shape) != 2:
            raise InputError(f"{where}: must be [keypoints, values for each]")
        return Form(pose=BOX + _count(shape[0], where, MAX_CLASSES) * _count(shape[1], where, 3))
    return Form(oriented=config["task"] == "obb") if config.get("task") in ("segment", "obb") else None


def _datasets_folders(config_folder: Path) -> Iterator[Path]:
    """Where ultralytics keeps data sets: as its settings say, or else where it puts them by default."""
    homes = [os.environ.get("YOLO_CONFIG_DIR"), os.environ.get("XDG_CONFIG_HOME"), *_SETTINGS_FOLDERS]
    for home in (Path(os.path.expanduser(home)) for home in homes if home):
        with suppress(InputError, KeyError, TypeError):
            yield spelled(read_json(home / "Ultralytics" / "settings.json")["datasets_dir"], "datasets_dir")
    for start in (config_folder, Path()):
        yield from (start / "datasets", start / ".." / "datasets")


def _roots(config: dict[str, Any], path: Path) -> list[Path]:
    """The folders that the YAML file's `path` may mean, the likeliest first."""
    here, root = path.parent, spelled(config.get("path") or ".", f"{path}, path")
    roots = [here / root, root]
    if root.name == Path(os.path.abspath(here)).name:  # the file lies in the set that it describes
        roots.append(here)
    if root.name:
        roots += [folder / root for folder in _datasets_folders(here)]
        roots += [here / ".." / root, *(place for place in stand_ins(root, [here], Finder()) if place != here)]
    return [place for place in dict.fromkeys([*roots, here]) if os.path.isdir(place)]


def _place_of(entry: Path, roots: list[Path], forced: bool) -> Path | None:
    """What an entry that is another machine's path stands for here."""
    wanted = splits.nearest(entry.parts)
    for place in stand_ins(entry, roots, Finder(), forced=forced):
        if place in roots and place != entry:  # nothing of the entry is left
            if forced and any(map(is_image, entries(place))):
                return place
        elif wanted in (None, splits.nearest(place.absolute().parts)) or not splits.among(splits.subfolders(place)):
            return place  # but never a folder of all the splits for one of them
    return None


def _images(entry: Path, roots: list[Path], path: Path, forced: bool) -> tuple[list[Path], list[str]]:
    """The images of one entry of a split, and a note if they lie elsewhere than it says."""
    # A path is shortened only within the set's own folders, never within the working folder.
    own_roots = [root for root in roots if root != Path() or root == path.parent]
    exact = [] if entry.is_absolute() and forced else [root / entry for root in roots]
    place, notes = next((place for place in exact if os.path.lexists(place)), None), []
    if place is None:
        if (place := _place_of(entry, own_roots, forced)) is None:
            advice = "" if forced else "; correct `path`, or give the set's folder as --image-root"
            raise InputError(f"{path}: cannot find {entry} from {roots[0].absolute()}{advice}")
        if place != entry and entry.parts[0] != "..":  # Roboflow's exports start with a `../` that is not meant
            notes.append(f"The YAML file's {entry.name} was found as {'/'.join(place.parts[-2:])}.")
    if os.path.isdir(place):
        return find_images(place), notes
    if is_image(place):
        return [place], notes
    listed = list(lines(place))
    beside = all(line.startswith(("./", ".\\")) for _, line in listed)
    places = [*own_roots, place.parent] if forced and not beside else [place.parent, *own_roots]
    images, found = locate(listed, places, forced=forced)
    return images, notes + found


def _mirrored(image: Path) -> Path:
    """Where YOLO looks for an image's labels: in `labels` for the last `images` of its path, or else beside it."""
    parts = list(image.absolute().with_suffix(".txt").parts)
    for names in (("images",), ("Images", "IMAGES", "JPEGImages")):
        if found := [i for i, part in enumerate(parts[:-1]) if part in names]:
            parts[found[-1]] = "labels"
            break
    return Path(*parts)


def _label_files(images: Sequence[Path]) -> dict[Path, Path | None]:
    """For the images of one folder, the first convention that finds any labels holds for all."""
    conventions = (
        _mirrored,
        lambda image: _mirrored(
            Path(os.path.realpath(image.parent), image.name)
        ),  # ultralytics follows a folder's link
        lambda image: image.with_suffix(".txt"),
        lambda image: _mirrored(Path(os.path.realpath(image))),
    )
    by_folder, finder = defaultdict(list), Finder()
    for image in images:
        by_folder[image.parent].append(image)
    files: dict[Path, Path | None] = dict.fromkeys(images)
    for members in by_folder.values():
        for convention in conventions:
            files |= {image: finder.find(convention(image)) for image in members}
            if any(files[image] for image in members):
                break
        else:
            for folder in _mirrored(members[0]).parents:
                if not os.path.exists(folder) and os.path.islink(folder):
                    file_size(folder)  # which names the broken link
    return files


def load(path: Path, split: str | None, image_root: Path | None, selection: Selection) -> DetectionSet:
    """Reads one split of the set that a YAML file describes.

    Args:
        path: the YAML file.
        split: one of its keys; by default `val`.
        image_root: stands for its `path`.
        selection: which images to take.
    """
    file_size(path)
    config = read_yaml(path)
    classes = _class_names(config, path)
    keys = [key for key, value in config.items() if value and (key == split or splits.named(key))]
    if (key := splits.choose(split or "val", keys, path)) is None:
        raise InputError(f"{path}: has no `{split or 'val'}` entry" + f"; --split chooses {some(keys)}" * bool(keys))
    roots = [image_root] if image_root else _roots(config, path)
    images, notes = [], []
    for entry in config[key] if isinstance(config[key], list) else [config[key]]:
        found, remarks = _images(spelled(entry, f"{path}, {key}"), roots, path, image_root is not None)
        images += found
        notes += remarks
    if not images:
        raise InputError(f"{path}: `{key}` lists no images")
    files = _label_files(images)
    if not any(files.values()):
        raise InputError(f"{path}: no label files; expected {_mirrored(images[0])}")
    return yolo_labels.read(files, classes, _stated_form(config, path), selection, path).noting(*notes)
