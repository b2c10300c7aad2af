"""What every detection data set becomes, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detattack.core.pixels import Picture
from detattack.data.images import Item, folded, read_picture
from detattack.errors import InputError, some

MAX_BOXES = 20_000
"""For one image. VisDrone's fullest has about 900."""

REGION = -1
"""The class of a row that marks an ignored region."""

Id = int | str


class Row(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    label: int
    """A position in the data set's classes, or `REGION`."""
    crowd: bool = False
    area: float | None = None
    oriented: tuple[float, ...] | None = None


def covered(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Which boxes the union of `regions` covers by half or more. Both are given by their corners."""
    if not len(regions):
        return np.zeros(len(boxes), bool)
    # The regions' edges cut the plane into cells, each wholly inside the union or wholly outside it.
    xs, ys = np.unique(regions[:, [0, 2]]), np.unique(regions[:, [1, 3]])

    def overlaps(corners: np.ndarray, edges: np.ndarray, axis: int) -> np.ndarray:
        return (np.minimum(corners[:, [axis + 2]], edges[1:]) - np.maximum(corners[:, [axis]], edges[:-1])).clip(0)

    inside = overlaps(regions, xs, 0).T @ overlaps(regions, ys, 1) > 0
    shared = (overlaps(boxes, xs, 0) @ inside * overlaps(boxes, ys, 1)).sum(1)
    return (shared > 0) & (2 * shared >= (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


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
    """Centre x, centre y, width, height and angle in radians of each object, which its row of `boxes` encloses."""

    @classmethod
    def of(cls, rows: Sequence[Row], where: object) -> "Truth":
        check_count(len(rows), where)
        table = np.array([row[:6] for row in rows], float).reshape(-1, 6)
        boxes = np.c_[table[:, :2], table[:, :2] + table[:, 2:4]]
        areas = np.array([row.width * row.height if row.area is None else row.area for row in rows])
        solid, is_region = (table[:, 2:4] > 0).all(1), table[:, 4] == REGION
        regions = boxes[solid & is_region]
        keep = solid & ~is_region & ~covered(boxes, regions)
        degenerate = int((~solid & ~is_region).sum())
        oriented = None
        if any(row.oriented for row in rows):
            upright = np.c_[table[:, :2] + table[:, 2:4] / 2, table[:, 2:4], np.zeros(len(rows))]
            oriented = np.array([row.oriented or box for row, box in zip(rows, upright)], float)[keep]
        labels, crowd = table[keep, 4].astype(int), table[keep, 5] > 0
        return cls(boxes[keep], labels, crowd, areas[keep], regions, degenerate, oriented)


def check_count(count: int, where: object) -> None:
    if count > MAX_BOXES:
        raise InputError(f"{where}: more than the limit of {MAX_BOXES} boxes for one image")


@dataclass(frozen=True)
class DetectionSet:
    items: list[Item]
    image_ids: list[Id]
    classes: list[str] = field(default_factory=list)
    class_ids: list[Id] = field(default_factory=list)
    truths: list[Truth] | None = None
    """None for a folder without labels."""
    notes: list[str] = field(default_factory=list)
    full_scale: float | None = None
    """The value that means white in the set's deep images; None where all are 8-bit."""

    def picture(self, position: int) -> Picture:
        """One image as RGB uint8. Any thread may ask, in any order.

        Args:
            position: its place in `items`.
        """
        return read_picture(self.items[position].path, full_scale=self.full_scale)

    def remarks(self) -> list[str]:
        """What the reader of a report should know about this data."""
        if self.truths is None:
            return ["The data has no labels: AP is scored against the model's own clean detections."]
        names = [item.name for item, truth in zip(self.items, self.truths) if truth.degenerate]
        return self.notes + ([f"Boxes of zero width or height were left out of {some(names)}."] if names else [])


class TextFiles:
    """Finds `<stem>.txt` as Windows and macOS would, whatever the letter case or Unicode form."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, Path]] = {}

    def beside(self, path: Path) -> Path | None:
        wanted = path.with_suffix(".txt")
        if wanted.is_file():
            return wanted
        if path.parent not in self._folders:
            self._folders[path.parent] = {folded(file.name): file for file in path.parent.glob("*")}
        return self._folders[path.parent].get(folded(wanted.name))
