"""The steps of ultralytics' predictor before and after the network, for PyTorch models and exports alike."""

import torch
import torch.nn.functional as F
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


def masks_have_pixels(prototypes: Tensor, weights: Tensor, boxes: Tensor, size: Size) -> Tensor:
    """Whether each mixture of the `prototypes`, enlarged to `size`, is positive anywhere in its box.

    Only the part round the box is enlarged, with the margin of one pixel that bilinear interpolation reads.
    """
    scale = size[0] // prototypes.shape[1]
    pixels = boxes.ceil().relu().minimum(boxes.new_tensor(extent(size))).long().tolist()
    found = torch.zeros(len(boxes), dtype=torch.bool, device=boxes.device)
    for i, (x1, y1, x2, y2) in enumerate(pixels):
        if x1 < x2 and y1 < y2:
            top, left = max(y1 // scale - 1, 0), max(x1 // scale - 1, 0)
            window = torch.tensordot(weights[i], prototypes[:, top : y2 // scale + 2, left : x2 // scale + 2], 1)
            mask = F.interpolate(window[None, None], scale_factor=scale, mode="bilinear")[0, 0]
            found[i] = mask[y1 - top * scale : y2 - top * scale, x1 - left * scale : x2 - left * scale].max() > 0
    return found
