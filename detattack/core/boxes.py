"""Detections and the geometry of boxes. No other module knows which column of a box holds what.

An upright box is its corners: x1, y1, x2, y2. An oriented box is its centre x, centre y, width, height, and the
angle in radians by which its width is turned from the x axis towards the y axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from pycocotools import mask
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.errors import InputError

ROW_COLUMNS = 6
"""A row of a detection is x1, y1, x2, y2, score and class."""
ORIENTED_COLUMNS = 5
MATCHING_IOU = 0.5
"""From this overlap, AP50 and the success rates take two boxes for one object."""

_CORNER_SIGNS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if isinstance(values, Tensor) else values)


def _column(name: str, given: Any, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    values = _as_array(given)
    if values.shape != shape and (values.size or shape[0]):
        raise InputError(f"the detections' `{name}` has the shape {values.shape}, where {shape} is expected")
    return values.astype(dtype, copy=False).reshape(shape)


@dataclass(init=False, eq=False)
class Detections:
    """What a detector found in one image. Lists and tensors are converted to arrays.

    Indexing with a mask, a slice or positions gives those detections, and `len` their number.

    Args:
        boxes: (n, 4) corners x1, y1, x2, y2 in the picture's pixels. For an oriented box, the upright one round it.
        scores: (n,) confidences from 0 to 1.
        labels: (n,) positions in the model's `names`.
        oriented: (n, 5) centre x, centre y, width, height and angle in radians, if the model predicts oriented boxes.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    oriented: np.ndarray | None

    def __init__(self, boxes: Any, scores: Any, labels: Any, oriented: Any = None) -> None:
        count = len(boxes)
        self.boxes = _column("boxes", boxes, (count, 4), np.float32)
        self.scores = _column("scores", scores, (count,), np.float32)
        self.labels = _column("labels", labels, (count,), np.int64)
        self.oriented = None if oriented is None else _column("oriented", oriented, (count, 5), np.float32)

    @classmethod
    def of(cls, found: Any) -> Detections:
        """Detections from rows of x1, y1, x2, y2, score and class. Detections themselves pass unchanged.

        Args:
            found: an array, tensor or list of rows, which may be empty.
        """
        if isinstance(found, Detections):
            return found
        expected = "expected rows of x1, y1, x2, y2, score and class"
        try:
            rows = _as_array(found).astype(np.float32, copy=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{expected}, not a {type(found).__name__} of other things") from error
        if rows.size and (rows.ndim != 2 or rows.shape[1] != ROW_COLUMNS):
            raise InputError(f"{expected}, not an array of the shape {rows.shape}")
        rows = rows.reshape(-1, ROW_COLUMNS)
        if (rows[:, 5] % 1 != 0).any():
            raise InputError(f"{expected}, but the last column does not hold whole numbers")
        return cls.unpacked(rows)

    @classmethod
    def unpacked(cls, table: np.ndarray) -> Detections:
        """The reverse of `packed`."""
        oriented = table[:, ROW_COLUMNS:] if table.shape[1] > ROW_COLUMNS else None
        return cls(table[:, :4], table[:, 4], table[:, 5], oriented)

    @classmethod
    def joined(cls, parts: Sequence[Detections]) -> Detections:
        """The detections of all the `parts`, of which there must be at least one."""
        return cls.unpacked(np.concatenate([part.packed() for part in parts]))

    def rows(self) -> np.ndarray:
        """float32 rows of x1, y1, x2, y2, score and class."""
        return np.column_stack([self.boxes, self.scores, self.labels]).astype(np.float32)

    def packed(self) -> np.ndarray:
        """Everything in one array, for storing: the rows, followed by the oriented boxes where there are any."""
        return self.rows() if self.oriented is None else np.hstack([self.rows(), self.oriented])

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Detections:
        oriented = None if self.oriented is None else self.oriented[index]
        return Detections(self.boxes[index], self.scores[index], self.labels[index], oriented)

    def best_first(self) -> Detections:
        """The detections by falling score. Equal scores keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def confident(self, threshold: float) -> Detections:
        """The detections that reach the score `threshold` and have an area."""
        return self[(self.scores >= threshold) & (sides(self.boxes) > 0).all(1)]

    def moved(self, scale: ArrayLike = (1, 1), shift: ArrayLike = (0, 0)) -> Detections:
        """The detections with x and y multiplied by `scale`, and then `shift` added to them."""
        factor, offset = np.array(scale, np.float32), np.array(shift, np.float32)
        oriented = self.oriented
        if oriented is not None:
            oriented = _around_outlines(outlines(torch.tensor(oriented)) * torch.tensor(factor) + torch.tensor(offset))
        return replace(self, boxes=self.boxes * np.tile(factor, 2) + np.tile(offset, 2), oriented=oriented)

    def clipped(self, size: Size) -> Detections:
        """The detections with their upright boxes cut to a picture of `size`."""
        return replace(self, boxes=self.boxes.clip(0, extent(size)))

    def painted(self, size: Size) -> np.ndarray:
        """A boolean picture of `size`, true at each pixel whose centre lies in one of the upright boxes."""
        inside = np.zeros(size, bool)
        for x1, y1, x2, y2 in self.clipped(size).boxes.round().astype(int):
            inside[y1:y2, x1:x2] = True
        return inside

    @property
    def shapes(self) -> np.ndarray:
        """The oriented boxes where there are any, and otherwise the upright ones."""
        return self.boxes if self.oriented is None else self.oriented


@dataclass(frozen=True, eq=False)
class Objects:
    """One image's detections or labels as tensors, for an attack to aim at.

    They are kept as fractions of the picture, and `Surrogate.place` turns them into the network's pixels. `padded`
    gives every field a leading axis for the images of a batch.

    Args:
        boxes: (n, 4) corners.
        scores: (n,) confidences; 1 for labels.
        labels: (n,) whole numbers.
        outlines: (n, 4, 2) the corner points of oriented boxes, which unlike an angle can be stretched.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    outlines: Tensor | None = None

    @classmethod
    def as_fractions(cls, found: Detections, size: Size, device: torch.device) -> Objects:
        """From detections in the pixels of a picture of `size`."""
        boxes, scores, labels = (
            torch.tensor(part, device=device) for part in (found.boxes, found.scores, found.labels)
        )
        points = None if found.oriented is None else outlines(torch.tensor(found.oriented, device=device))
        return cls(boxes, scores, labels, points).mapped(lambda corners: corners / constant(extent(size), corners))

    @classmethod
    def joined(cls, parts: Sequence[Objects]) -> Objects:
        """The objects of all the `parts`, of which there must be at least one."""
        return cls._combined(parts, torch.cat)

    @classmethod
    def padded(cls, images: Sequence[Objects]) -> Objects:
        """The objects of several `images`, a row for each. Rows end in one or more empty boxes with a score of 0."""
        longest = max(map(len, images)) + 1

        def stacked(parts: list[Tensor]) -> Tensor:
            return pad_sequence([*parts, parts[0].new_zeros(longest, *parts[0].shape[1:])], batch_first=True)[:-1]

        return cls._combined(images, stacked)

    @classmethod
    def _combined(cls, parts: Sequence[Objects], combine: Callable[[list[Tensor]], Tensor]) -> Objects:
        """An image without objects has no outlines either, and does not take away those of the others."""
        blank = parts[0].boxes.new_zeros(0, 4, 2)
        points = [blank if part.outlines is None else part.outlines for part in parts]
        oriented = any(part.outlines is not None for part in parts) and [*map(len, points)] == [*map(len, parts)]
        return cls(
            combine([part.boxes for part in parts]),
            combine([part.scores for part in parts]),
            combine([part.labels for part in parts]),
            combine(points) if oriented else None,
        )

    @property
    def present(self) -> Tensor:
        """False at the padding."""
        return self.scores > 0

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Objects:
        points = None if self.outlines is None else self.outlines[index]
        return Objects(self.boxes[index], self.scores[index], self.labels[index], points)

    def mapped(self, move: Callable[[Tensor], Tensor]) -> Objects:
        """The objects in other coordinates. `move` maps corners, and sees each point as a box of no size."""
        points = self.outlines
        if points is not None:
            points = move(points.flatten(-3, -2).tile(2))[..., :2].reshape(points.shape)
        return replace(self, boxes=move(self.boxes), outlines=points)

    def with_area(self) -> Objects:
        """The objects whose boxes have a width and a height."""
        return self[(sides(self.boxes) > 0).all(1).nonzero()[:, 0]]

    @property
    def oriented(self) -> Tensor:
        """(n, 5) oriented boxes. Upright boxes have an angle of 0."""
        return as_oriented(self.boxes) if self.outlines is None else _around_outlines(self.outlines)


def extent(size: Size) -> tuple[int, int, int, int]:
    """What turns corners that are fractions of a picture of `size` into pixels."""
    height, width = size
    return width, height, width, height


def sides(boxes: Any) -> Any:
    """The width and height of upright boxes, in an array or a tensor."""
    return boxes[..., 2:] - boxes[..., :2]


def areas(shapes: np.ndarray) -> np.ndarray:
    """The areas of (n, 4) upright or (n, 5) oriented boxes."""
    shapes = shapes.astype(float)
    return (shapes[:, 2:4] if shapes.shape[1] == ORIENTED_COLUMNS else sides(shapes)).prod(1)


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """Upright boxes as COCO writes them: left, top, width and height."""
    return np.concatenate([boxes[:, :2], sides(boxes)], 1, dtype=float)


def as_oriented(boxes: Tensor) -> Tensor:
    """Upright boxes as oriented ones with an angle of 0."""
    return torch.cat([boxes[..., :2] + sides(boxes) / 2, sides(boxes), torch.zeros_like(boxes[..., :1])], -1)


def outlines(oriented: Tensor) -> Tensor:
    """The (..., 4, 2) corner points of oriented boxes, in order round each box."""
    along, across = (constant(_CORNER_SIGNS, oriented) * oriented[..., None, 2:4] / 2).unbind(-1)
    cos, sin = oriented[..., 4:].cos(), oriented[..., 4:].sin()
    return oriented[..., None, :2] + torch.stack([along * cos - across * sin, along * sin + across * cos], -1)


def _around_outlines(points: Tensor) -> Any:
    width, height = points.diff(dim=-2)[..., :2, :].unbind(-2)
    angle = torch.atan2(width[..., 1], width[..., 0])
    return torch.cat([points.mean(-2), torch.stack([width.norm(dim=-1), height.norm(dim=-1), angle], -1)], -1)


def enclosing(oriented: Tensor) -> Tensor:
    """The upright boxes round oriented ones."""
    points = outlines(oriented)
    return torch.cat([points.amin(-2), points.amax(-2)], -1)


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of boxes, broadcast against each other, with a gradient. Both are upright or both oriented.

    For oriented boxes it is ProbIoU (Llerena et al. 2021), the smooth rotated IoU that such detectors are trained on.
    """
    if first.shape[-1] == ORIENTED_COLUMNS:
        return _probabilistic_iou(first, second)
    # One coordinate at a time is fastest on a CPU.
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = (boxes.movedim(-1, 0).contiguous() for boxes in (first, second))
    shared = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    return shared / ((ax2 - ax1) * (ay2 - ay1) + 1e-6 + (bx2 - bx1) * (by2 - by1) - shared)


def _probabilistic_iou(first: Tensor, second: Tensor) -> Tensor:
    """One minus the Hellinger distance between the Gaussians that have the boxes' means and covariances."""
    tiny = 1e-7

    def gaussian(oriented: Tensor) -> tuple[Tensor, ...]:
        x, y, width, height, angle = oriented.movedim(-1, 0).contiguous()
        along, across, cos, sin = width.square() / 12, height.square() / 12, angle.cos(), angle.sin()
        xx, yy = along * cos.square() + across * sin.square(), along * sin.square() + across * cos.square()
        return x, y, xx, yy, (along - across) * cos * sin, (width * height).abs() / 12

    (ax, ay, axx, ayy, axy, a_spread), (bx, by, bxx, byy, bxy, b_spread) = gaussian(first), gaussian(second)
    dx, dy, xx, yy, xy = ax - bx, ay - by, axx + bxx, ayy + byy, axy + bxy
    determinant = (xx * yy - xy.square()).clamp(min=tiny)
    apart = (yy * dx.square() + xx * dy.square() - 2 * xy * dx * dy) / (4 * determinant)
    unlike = torch.log(determinant / (4 * a_spread * b_spread + tiny)) / 2
    return 1 - (1 - torch.exp(-(apart + unlike).clamp(min=tiny)) + tiny).sqrt()


def iou(first: np.ndarray, second: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """The exact IoU of every box of `first` with every box of `second`.

    Args:
        first: (n, 4) upright or (n, 5) oriented boxes.
        second: the same for m boxes. If only one side is oriented, the upright boxes round it are compared.
        crowd: (m,) flags. A crowd's overlap is taken over the area of the box of `first` alone, as in COCO.
    """
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    crowd = np.zeros(len(second), bool) if crowd is None else crowd
    turned = [shapes.shape[1] == ORIENTED_COLUMNS for shapes in (first, second)]
    upright = [enclosing(torch.tensor(s)).numpy() if is_turned else s for s, is_turned in zip((first, second), turned)]
    result = mask.iou(as_xywh(upright[0]), as_xywh(upright[1]), crowd.astype(int).tolist())
    if all(turned):
        points, sizes = ([f(s) for s in (first, second)] for f in (lambda s: outlines(torch.tensor(s).float()), areas))
        for i, j in zip(*result.nonzero()):  # boxes can overlap only where the upright ones round them do
            shared = max(cv2.intersectConvexConvex(points[0][i].numpy(), points[1][j].numpy())[0], 0)
            result[i, j] = shared / max(sizes[0][i] + (0 if crowd[j] else sizes[1][j] - shared), 1e-9)
    return result


def covering(objects: Objects, size: Size) -> Tensor:
    """On a grid of `size`, the summed scores of the `objects` whose fractional boxes hold each pixel's centre."""
    ys, xs = ((torch.arange(length, device=objects.boxes.device) + 0.5) / length for length in size)
    x1, y1, x2, y2 = objects.boxes[..., None].unbind(1)
    return (((ys >= y1) & (ys <= y2)) * objects.scores[:, None]).T @ ((xs >= x1) & (xs <= x2)).float()


def union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The smallest upright box that holds two others."""
    return np.concatenate([np.minimum(first[:2], second[:2]), np.maximum(first[2:], second[2:])])


def cells_of(boxes: np.ndarray, side: int) -> list[list[tuple[int, int]]]:
    """For each upright box, the column and row of each cell that it touches, in a grid of squares of `side`."""
    return [
        list(product(range(x1, x2 + 1), range(y1, y2 + 1))) for x1, y1, x2, y2 in (boxes // side).astype(int).tolist()
    ]
