"""YOLO label files: boxes, polygons, oriented boxes and poses, all as fractions of the image."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detattack.core.pixels import Size
from detattack.data.annotations import DetectionSet, Row, Truth, check_count, oriented_box
from detattack.data.selection import PROBE, Selection, spread
from detattack.data.text import lines, number
from detattack.errors import InputError, some

BOX, QUADRILATERAL = 4, 8
"""How many values follow the class."""
BOX_SLACK = 0.01
"""How far from [0, 1] ultralytics lets a box's values be."""
CORNER_SLACK = 0.5
"""A turned box on the edge of a tile has corners well outside it."""
KEYPOINT_SLACK = 0.1
"""How far outside its box a keypoint may be, as a share of the box."""


class Line(NamedTuple):
    """One row of a label file."""

    where: str
    label: float
    values: tuple[float, ...]


class Form(NamedTuple):
    """What a set's rows of more than four values are. By default they are polygons."""

    pose: int | None = None
    """How many values a row has that holds a box and its keypoints."""
    oriented: bool = False


def _lines(path: Path) -> list[Line]:
    found = []
    for where, line in lines(path):
        label, *values = (number(cell, where) for cell in line.split())
        found.append(Line(where, label, tuple(values)))
        check_count(len(found), where)
    return found


def _row(line: Line, size: Size, classes: int, form: Form) -> Row:
    (where, label, values), (height, width) = line, size
    if form.pose and len(values) not in (BOX, form.pose):
        raise InputError(
            f"{where}: expected a class and {form.pose} values, for a box and keypoints; found {len(values)}"
        )
    values = values[:BOX] if form.pose else values
    if len(values) < BOX or len(values) % 2:
        raise InputError(
            f"{where}: expected a class and 4 values, or a polygon; found {len(values)} values "
            "(keypoints need `kpt_shape` in the YAML file)"
        )
    if not (label.is_integer() and 0 <= label < classes):
        raise InputError(f"{where}: class {label:g} is not one of 0 to {classes - 1}")
    slack = BOX_SLACK if len(values) == BOX else CORNER_SLACK
    if min(values) < -slack or max(values) > 1 + slack:
        raise InputError(f"{where}: coordinates must be fractions of the image, from 0 to 1")
    if len(values) == BOX:
        x, y, w, h = values[0] - values[2] / 2, values[1] - values[3] / 2, values[2], values[3]
    else:
        x, y = min(values[::2]), min(values[1::2])
        w, h = max(values[::2]) - x, max(values[1::2]) - y
    turned = form.oriented and len(values) > BOX
    oriented = oriented_box(np.reshape(values, (-1, 2)) * (width, height)) if turned else None
    return Row(x * width, y * height, w * width, h * height, int(label), oriented=oriented)


def _truth(found: Sequence[Line], size: Size, classes: int, form: Form, where: Path) -> Truth:
    """A row that repeats another counts once, as in YOLO's own reader."""
    distinct = {(line.label, line.values[: BOX if form.pose else None]): line for line in found}
    rows = {line: _row(line, size, classes, form) for line in found}
    return Truth.of([rows[line] for line in distinct.values()], where)


def _in_own_box(boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each row, whether all its points lie in its box. A point at zero or below is one that is not labelled."""
    near = np.abs(points - boxes[:, None, :2]) <= boxes[:, None, 2:] * (0.5 + KEYPOINT_SLACK)
    return (near.all(2) | (points <= 0).all(2)).all(1)


def _form_of(found: Sequence[Line], source: Path) -> Form:
    """Tells poses, oriented boxes and polygons apart. Only polygons differ in length from row to row."""
    longer = [line.values for line in found if len(line.values) > BOX]
    if len(lengths := {len(values) for values in longer}) != 1:
        return Form()
    table, (length,) = np.array(longer), lengths
    boxes, rest = table[:, :BOX], table[:, BOX:]
    in_image = (np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.5 + KEYPOINT_SLACK).all(1)

    def posed(points: np.ndarray) -> bool:
        return (in_image & _in_own_box(boxes, points)).mean() > 0.8  # a real set has a few keypoints further out

    if (length - BOX) % 3 == 0:
        triples = rest.reshape(len(table), -1, 3)
        if np.isin(triples[..., 2], (0, 1, 2)).all() or (length % 2 and posed(triples[..., :2])):
            return Form(pose=length)
    if length % 2:
        return Form()
    points = table.reshape(len(table), -1, 2)
    # An oriented box's diagonals halve each other.
    rectangles = length == QUADRILATERAL and np.abs(points[:, ::2].sum(1) - points[:, 1::2].sum(1)).max() < BOX_SLACK
    if not rectangles and posed(points[:, 2:]):
        # A polygon's second point lies with the others. A pose's width and height, taken for a point, seldom do.
        if _in_own_box(boxes, points[:, 1:2]).mean() < 0.7:
            return Form(pose=length)
        if np.median((np.ptp(points[:, 2:], axis=1) / boxes[:, 2:].clip(1e-9)).max(1)) > 0.5:
            raise InputError(
                f"{source}: its label rows may be polygons, or boxes with keypoints; add `task: segment`, "
                f"`task: obb` or `kpt_shape: [{(length - BOX) // 2}, 2]` to the set's YAML file"
            )
    return Form(oriented=length == QUADRILATERAL)


def read_labels(path: Path, size: Size, classes: int) -> Truth:
    """Reads one file of boxes and polygons. A polygon counts as the box around it.

    Args:
        path: the label file.
        size: its image's height and width.
        classes: how many the set has.
    """
    return _truth(_lines(path), size, classes, Form(), path)


def read(
    files: Mapping[Path, Path | None], classes: Sequence[str], form: Form | None, selection: Selection, source: Path
) -> DetectionSet:
    """Reads images with YOLO labels.

    Args:
        files: each image's label file. An image without one is background, as in YOLO.
        classes: the class names.
        form: what the longer rows are, where the set says so. Otherwise their values tell.
        selection: which images to take.
        source: the set's YAML file or folder, for an error.
    """
    labelled = {image: file for image, file in files.items() if file}
    taken = selection.take(list(files), labelled=labelled)
    found = {item.path: _lines(labelled[item.path]) if item.path in labelled else [] for item in taken.items}
    notes = []
    if form is None:
        evidence = [line for rows in found.values() for line in rows]
        if any(len(line.values) > BOX for line in evidence):
            for image in set(spread(list(labelled), PROBE)) - set(found):
                with suppress(InputError):  # a file that the run does not take
                    evidence += _lines(labelled[image])
        form = _form_of(evidence, source)
        notes += ["The label rows were read as boxes with keypoints; `kpt_shape` would say so."] * bool(form.pose)
    truths = [_truth(found[item.path], item.size, len(classes), form, item.path) for item in taken.items]
    counted = zip(taken.items, truths)
    if repeats := [item.path.name for item, t in counted if len(t.boxes) + t.degenerate < len(found[item.path])]:
        notes.append(f"Repeated label rows count once, as in YOLO: {some(repeats)}.")
    if missing := [item.path.name for item in taken.items if item.path not in labelled]:
        notes.append(f"No label file, so scored as background, as YOLO does: {some(missing, 100)}.")
    return DetectionSet.labelled(taken, truths, classes, range(len(classes)), source).noting(*notes)
