"""Pascal VOC: an XML file for each image, and the lists of `ImageSets` that divide them into splits."""

from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element

from detattack.data import splits
from detattack.data.annotations import DetectionSet, Row, Truth, check_count, check_size
from detattack.data.files import Finder, entries, folded, visible_files
from detattack.data.images import Item, images_among, is_image
from detattack.data.label_files import pair
from detattack.data.relocation import spelled
from detattack.data.selection import Selection
from detattack.data.text import lines, number, read_xml
from detattack.errors import InputError, some

_FLAGS = {"": False, "unspecified": False, "false": False, "true": True}
"""What labelling tools write for `difficult`, besides 0 and 1."""


def fits(folder: Path) -> bool:
    """Whether a folder has VOC's own layout, with lists in `ImageSets` and XML files in `Annotations`.

    Args:
        folder: any.
    """
    place = Finder().find(folder / "Annotations")
    return bool(place and _image_sets(folder) and any(folded(file.suffix) == ".xml" for file in visible_files(place)))


def _image_sets(folder: Path) -> dict[str, Path]:
    """The lists by name, without those for one class, such as `car_val`."""
    finder = Finder()
    place = finder.find(folder / "ImageSets" / "Main") or finder.find(folder / "ImageSets")
    found = {file.stem: file for file in (entries(place) if place else []) if folded(file.suffix) == ".txt"}
    return {name: file for name, file in found.items() if "_" not in name or name.rpartition("_")[2] not in found}


def load(folder: Path, split: str | None, selection: Selection) -> DetectionSet:
    """Reads one split of a folder with `ImageSets`.

    Args:
        folder: holds `JPEGImages`, `Annotations` and `ImageSets`.
        split: a list's name. By default `test` where it is labelled, as VOC's models train on `val` too; else `val`.
        selection: which images to take.
    """
    lists, present = _image_sets(folder), visible_files(folder)
    photographs = [image for image in images_among(present) if not _is_mask(image.relative_to(folder))]
    annotations = pair(photographs, [file for file in present if folded(file.suffix) == ".xml"], folder)
    if split:
        if (name := splits.choose(split, lists, folder)) is None:
            raise splits.not_stated(split, lists, folder)
        return read(_listed(lists[name], annotations), selection, folder)
    labelled = {folded(image.stem) for image, file in annotations.items() if file}
    usual = [name for wanted in ("test", "val") for name in splits.matching(wanted, lists)]
    usual = [name for name in usual if any(folded(Path(line).stem) in labelled for _, line in lines(lists[name]))]
    if not usual and len(lists) > 1:
        raise InputError(f"{folder}: has no labelled test or val split; give --split, one of {some(lists, 10)}")
    name = (usual or list(lists))[0]
    return load(folder, name, selection).noting(splits.taken_note(name))


def _is_mask(path: Path) -> bool:
    return folded(path.parts[0]).startswith("segmentation") and len(path.parts) > 1


def _listed(image_set: Path, annotations: Mapping[Path, Path | None]) -> dict[Path, Path | None]:
    known: dict[str, list[Path]] = {}
    for image in annotations:
        for key in (image.stem, f"{image.parent.name}/{image.stem}"):
            known.setdefault(folded(key), []).append(image)
    files = {}
    for where, line in lines(image_set):
        path = spelled(line, where)
        stem = path.stem if is_image(path) else path.name
        found = known.get(folded(f"{path.parent.name}/{stem}")) or known.get(folded(stem), [])
        if len(found) != 1:
            raise InputError(f"{where}: {line!r:.80} matches {some(found) or 'no image'}")
        if annotations[found[0]] is None:
            raise InputError(f"{where}: {line!r:.80} has no XML file")
        files[found[0]] = annotations[found[0]]
    if not files:
        raise InputError(f"{image_set}: lists no images")
    return files


def _objects(path: Path) -> tuple[Element, list[tuple[str, str, Element]]]:
    """A file's root, and each object with its place and its class. An object's parts are no objects."""
    root = read_xml(path)
    if root.tag != "annotation":
        raise InputError(f"{path}: not a Pascal VOC file, whose root element is <annotation>")
    found = []
    for count, element in enumerate(root.findall("object"), 1):
        where = f"{path}, object {count}"
        check_count(count, where)
        found.append((where, _text(element, "name", where), element))
    return root, found


def _text(element: Element, tag: str, where: str) -> str:
    if not (text := element.findtext(tag, "").strip()):
        raise InputError(f"{where}: has no <{tag.replace('/', '><')}>")
    return text


def _truth(path: Path, item: Item, labels: Mapping[str, int]) -> Truth:
    root, objects = _objects(path)
    height, width = (number(root.findtext(f"size/{tag}", "").strip() or 0, str(path)) for tag in ("height", "width"))
    check_size(item, height, width, path)
    rows = []
    for where, name, element in objects:
        tags = ("xmin", "ymin", "xmax", "ymax")
        left, top, right, bottom = (number(_text(element, f"bndbox/{tag}", where), where) for tag in tags)
        if right < left or bottom < top:
            raise InputError(f"{where}: the width or height is negative")
        # VOC numbers pixels from 1 and includes the last, so pixels 1 to 10 span 0 to 10. A 0 stays at the edge.
        x, y = (max(first - 1, min(first, 0)) for first in (left, top))
        flag = element.findtext("difficult", "").strip().lower()
        difficult = _FLAGS[flag] if flag in _FLAGS else number(flag, where) != 0
        rows.append(Row(x, y, right - x, bottom - y, labels[name], difficult))
    return Truth.of(rows, path)


def read(files: Mapping[Path, Path | None], selection: Selection, source: Path) -> DetectionSet:
    """Reads images with VOC labels. A difficult object is marked as a crowd, so that it is neither hit nor miss.

    Args:
        files: each image's XML file. An image without one is left out, since nobody may have looked at it.
        selection: which images to take.
        source: the set's folder, for an error.
    """
    labelled = {image: file for image, file in files.items() if file}
    taken = selection.take(list(labelled))
    classes = sorted({name for file in labelled.values() for _, name, _ in _objects(file)[1]})
    labels = {name: label for label, name in enumerate(classes)}
    truths = [_truth(labelled[item.path], item, labels) for item in taken.items]
    data = DetectionSet.labelled(taken, truths, classes, range(1, len(classes) + 1), source)
    missing = [image.name for image in files if image not in labelled]
    return data.noting(f"Left out for having no XML file: {some(missing)}.") if missing else data
