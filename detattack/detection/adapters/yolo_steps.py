"""The steps of ultralytics' predictor before and after the network, for PyTorch models and exports alike."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from detattack.core.boxes import ORIENTED_COLUMNS, Detections, enclosing, extent, overlaps
from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.detection.adapters.base import Layout

_ORIENTED_NMS_CHUNK = 256
"""How many boxes are compared with all the better ones at a time."""


def letterbox(size: Size, room: Size, stride: int | None) -> Layout:
    """A picture of `size`, fitted into `room` and centred. It is padded to a multiple of `stride`, or to `room`."""
    ratio = min(space / length for space, length in zip(room, size))
    height, width = (max(round(length * ratio), 1) for length in size)
    rows, columns = (-height % stride, -width % stride) if stride else (room[0] - height, room[1] - width)
    return Layout((height, width), (height + rows, width + columns), rows // 2, columns // 2)


def in_picture(shapes: Tensor, scores: Tensor, labels: Tensor, layout: Layout, size: Size) -> Detections:
    """Detections in the pixels of a picture of `size`, from `shapes` in those of the network."""
    if shapes.shape[1] != ORIENTED_COLUMNS:
        return Detections(layout.to_fractions(shapes).clamp(0, 1) * constant(extent(size), shapes), scores, labels)
    centres, sides, angles = shapes.split(2, 1)
    scale = shapes.new_tensor(size[::-1]) / shapes.new_tensor(layout.size[::-1])
    centres = centres - shapes.new_tensor((layout.left, layout.top))
    oriented = torch.cat([centres * scale, sides.abs() * scale, angles], 1)
    return Detections(enclosing(oriented), scores, labels, oriented).clipped(size)


def oriented_survivors(shapes: Tensor, groups: Tensor, iou: float, most: int) -> Tensor:
    """The first `most` positions that ultralytics' NMS keeps of oriented boxes, which come best first.

    It is Fast NMS on ProbIoU: a box is dropped for any better one of its group, even one that was itself dropped.
    """
    positions = torch.arange(len(shapes), device=shapes.device)
    kept = positions[:0]
    for chunk in positions.split(_ORIENTED_NMS_CHUNK):
        rivals = (groups[chunk, None] == groups) & (positions < chunk[:, None])
        own, better = rivals.nonzero().T
        dropped = chunk[own[overlaps(shapes[chunk[own]], shapes[better]) > iou]]
        kept = torch.cat([kept, chunk[~torch.isin(chunk, dropped)]])
        if len(kept) >= most:
            break
    return kept[:most]


def masks_have_pixels(prototypes: Tensor, weights: Tensor, found: Detections, layout: Layout, size: Size) -> np.ndarray:
    """Whether each detection's mask is positive at any of the picture's pixels whose centre is in its box.

    Args:
        prototypes: (mask, row, column) over the network's whole input.
        weights: (detection, mask), which mix them.
        found: the detections, in the picture's pixels.
        layout: how the picture was fitted into the input.
        size: of the picture.
    """
    rows, columns = _places_on_prototypes(layout, size, layout.padded[0] // prototypes.shape[1])
    prototypes, weights, filled = prototypes.cpu(), weights.cpu(), np.zeros(len(found), bool)
    for i, (x1, y1, x2, y2) in enumerate(np.ceil(found.boxes - 0.5).astype(int).tolist()):
        if x1 < x2 and y1 < y2:
            down, read_rows = _interpolation(rows[y1:y2])
            across, read_columns = _interpolation(columns[x1:x2])
            window = torch.tensordot(weights[i], prototypes[:, read_rows, read_columns], 1)
            filled[i] = (down @ window @ across.T).max() > 0
    return filled


def _places_on_prototypes(layout: Layout, size: Size, cell: int) -> Iterator[Tensor]:
    """For the picture's rows, and then its columns: where their centres lie on a grid of `cell` network pixels."""
    starts = layout.top, layout.left
    # ultralytics cuts the padding off on the coarsest grid that fits it, and reads nothing beyond the outer centres.
    margin = math.gcd(cell, *starts, *layout.size) / 2
    for length, fitted, start, padded in zip(size, layout.size, starts, layout.padded):
        centres = ((torch.arange(length) + 0.5) * fitted / length).clamp(margin, fitted - margin) + start
        yield (centres / cell - 0.5).clamp(0, padded // cell - 1)


def _interpolation(places: Tensor) -> tuple[Tensor, slice]:
    """The matrix that interpolates linearly at rising `places`, and the cells that it reads."""
    first, stop = math.floor(places[0]), math.ceil(places[-1]) + 1
    return (1 - (places[:, None] - torch.arange(first, stop)).abs()).relu(), slice(first, stop)
