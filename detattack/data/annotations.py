"""What every detection data set becomes, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detattack.core.pixels import Picture
from detattack.data.images import Item, read_picture
from detattack.data.regions import covered
from detattack.data.selection import Taken
from detattack.errors import InputError, some

MAX_BOXES = 20_000
"""For one image. VisDrone's fullest has about 900."""
MAX_REGIONS = 5_000
"""Ignored regions for one image. The time for their union can grow with the square of their number."""

REGION = -1
"""The class of a row that marks an ignored region."""

SLIGHT_OVERHANG, GROSS_OVERHANG = 0.02, 0.25
"""As shares of the image's side. A box lies far outside if it overhangs grossly, or by its centre and not slightly."""
MOST_FAR_OUTSIDE = 0.2
"""A set with more such boxes is misread. Corners taken for sizes put about half of them there."""

type Id = int | str


class Row(NamedTuple):
    """One labelled box, in pixels."""

    x: float
    y: float
    width: float
    height: float
    label: int
    """A position in the data set's classes, or `REGION`."""
    crowd: bool = False
    area: float | None = None
    oriented: tuple[float, ...] | None = None


def oriented_box(corners: np.ndarray) -> tuple[float, ...]:
    """The smallest rectangle around points, as ultralytics gives it: the long side first, at -π/4 to 3π/4.

    Args:
        corners: (n, 2) points in pixels.
    """
    (x, y), (width, height), degrees = cv2.minAreaRect(corners.astype(np.float32))
    if width < height:
        width, height, degrees = height, width, degrees + 90
    return x, y, width, height, float(np.radians((degrees + 45) % 180 - 45))


def _as_oriented(boxes: np.ndarray) -> np.ndarray:
    return np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], np.zeros(len(boxes))]


@dataclass(frozen=True)
class Truth:
    """One image's objects, without those that an ignored region covers. Boxes are corners, in pixels."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    regions: np.ndarray
    degenerate: int = 0
    """How many objects were left out for having no area."""
    oriented: np.ndarray | None = None
    """Centre x, centre y, width, height and angle in radians of each object; `boxes` then holds upright ones."""

    @classmethod
    def of(cls, rows: Sequence[Row], where: object) -> Truth:
        """Sorts rows into objects and ignored regions.

        Args:
            rows: all of one image's.
            where: their file, for an error.
        """
        check_count(len(rows), where)
        table = np.array([row[:6] for row in rows], float).reshape(-1, 6)
        boxes = np.c_[table[:, :2], table[:, :2] + table[:, 2:4]]
        areas = np.array([row.width * row.height if row.area is None else row.area for row in rows])
        solid, is_region = (table[:, 2:4] > 0).all(1), table[:, 4] == REGION
        oriented = None
        if any(row.oriented for row in rows):
            oriented = np.array([row.oriented or box for row, box in zip(rows, _as_oriented(boxes))], float)
            solid &= (oriented[:, 2:4] > 0).all(1)
        regions = boxes[solid & is_region]
        if len(regions) > MAX_REGIONS:
            raise InputError(f"{where}: more than the limit of {MAX_REGIONS} ignored regions for one image")
        keep = solid & ~is_region
        degenerate = int((~solid & ~is_region).sum())
        keep[keep] = ~covered(boxes[keep], regions)
        return cls(boxes, table[:, 4].astype(int), table[:, 5] > 0, areas, regions, degenerate, oriented).only(keep)

    def only(self, keep: np.ndarray) -> Truth:
        """The same image with fewer objects.

        Args:
            keep: one flag for each object.
        """
        arrays = (self.boxes[keep], self.labels[keep], self.crowd[keep], self.areas[keep])
        return Truth(*arrays, self.regions, self.degenerate, None if self.oriented is None else self.oriented[keep])


def check_count(count: int, where: object) -> None:
    """Refuses an image with too many boxes.

    Args:
        count: how many have been read.
        where: the file and line, for the error.
    """
    if count > MAX_BOXES:
        raise InputError(f"{where}: more than the limit of {MAX_BOXES} boxes for one image")


def check_size(item: Item, height: float, width: float, where: object) -> None:
    """Refuses labels that were drawn on an image of another size.

    Args:
        item: the image.
        height: as its labels state it; 0 where they do not.
        width: likewise.
        where: the labels' file, for the error.
    """
    if (height or item.size[0], width or item.size[1]) != item.size:
        raise InputError(
            f"{where}: says {width:g}x{height:g} px, but {item.path} is {item.size[1]}x{item.size[0]} "
            "when upright, so its boxes would not fit"
        )


@dataclass(frozen=True)
class DetectionSet:
    """Images, and their objects if they are labelled."""

    items: list[Item]
    image_ids: list[Id]
    classes: list[str] = field(default_factory=list)
    class_ids: list[Id] = field(default_factory=list)
    truths: list[Truth] | None = None
    """None for data without labels. Either all have oriented boxes or none has."""
    notes: list[str] = field(default_factory=list)
    full_scale: float | None = None
    """The value that means white in the set's deep images; None where all are 8-bit."""

    @classmethod
    def unlabelled(cls, taken: Taken) -> DetectionSet:
        """A set of images alone.

        Args:
            taken: the checked images.
        """
        return cls(taken.items, [item.name for item in taken.items], notes=taken.notes, full_scale=taken.full_scale)

    @classmethod
    def labelled(
        cls, taken: Taken, truths: Sequence[Truth], classes: Sequence[str], class_ids: Sequence[Id], source: Path
    ) -> DetectionSet:
        """A set whose boxes have been checked against their images.

        Args:
            taken: the checked images.
            truths: one for each image.
            classes: the class names.
            class_ids: their ids in result files.
            source: the labels' file or folder, for an error.
        """
        truths, notes = _within_images(taken.items, truths, source)
        if any(truth.oriented is not None for truth in truths):
            truths = [replace(t, oriented=_as_oriented(t.boxes)) if t.oriented is None else t for t in truths]
        data = replace(cls.unlabelled(taken), classes=list(classes), class_ids=list(class_ids), truths=truths)
        return data.noting(*notes)

    def noting(self, *notes: str) -> DetectionSet:
        """The same set with further remarks.

        Args:
            notes: whole sentences.
        """
        return replace(self, notes=[*self.notes, *notes])

    def picture(self, position: int) -> Picture:
        """One image as RGB uint8. Any thread may ask, in any order.

        Args:
            position: its place in `items`.
        """
        return read_picture(self.items[position].path, full_scale=self.full_scale)

    def remarks(self) -> list[str]:
        """What the reader of a report should know about this data."""
        if self.truths is None:
            return ["The data has no labels: AP is scored against the model's own clean detections.", *self.notes]
        names = [item.name for item, truth in zip(self.items, self.truths) if truth.degenerate]
        return self.notes + ([f"Boxes of zero width or height were left out of {some(names)}."] if names else [])


def _within_images(items: Sequence[Item], truths: Sequence[Truth], source: Path) -> tuple[list[Truth], list[str]]:
    """Refuses labels that do not fit their images, and drops the odd box that no model could find."""
    kept, far, lost, reaching = [], [], [], []
    for item, truth in zip(items, truths):
        starts, ends = truth.boxes[:, :2] / item.size[::-1], truth.boxes[:, 2:] / item.size[::-1]
        overhang = np.maximum(-starts, ends - 1).max(1)
        centre_outside = (np.abs(starts + ends - 1) > 1).any(1)
        is_far = (overhang > GROSS_OVERHANG) | (centre_outside & (overhang > SLIGHT_OVERHANG))
        is_lost = ((starts >= 1) | (ends <= 0)).any(1)
        far += [(item, box) for box in truth.boxes[is_far]]
        lost += [item.name] * bool(is_lost.any())
        reaching += [item.name] * bool((is_far & ~is_lost).any())
        kept.append(truth.only(~is_lost))
    boxes = np.concatenate([truth.boxes for truth in truths])
    # In a very small set one or two odd boxes are a large share, and still say little.
    if len(far) > MOST_FAR_OUTSIDE * len(boxes) and len(far) > min(2, len(boxes) / 2):
        item, box = far[0]
        corners = (boxes[:, 2:] > 2 * boxes[:, :2]).all()
        cause = "corners seem to stand for widths and heights" if corners else "they may be for images of another size"
        raise InputError(
            f"{source}: {len(far)} of {len(boxes)} boxes lie far outside their image, such as the one from "
            f"({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) in {item.path.name}, which is "
            f"{item.size[1]}x{item.size[0]} px; {cause}"
        )
    if len(boxes) and (boxes[:, 2:] - boxes[:, :2] < 1).all() and boxes.max() < 2:
        raise InputError(f"{source}: every box lies within the first pixel; give pixels, not fractions of the image")
    notes = [f"Boxes that lie wholly outside their image were left out of {some(lost)}."] * bool(lost)
    return kept, notes + [f"Boxes reach far outside {some(reaching)}, and were kept as they are."] * bool(reaching)
