"""The training loss of an anchor-free YOLO with upright boxes, for each image of a batch alone.

It gives ultralytics' own values. That criterion sums over its batch, and waits for a GPU a dozen times in each call.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import Objects, extent, sides
from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.detection.adapters.yolo.compat import metrics

_SCORE_POWER, _OVERLAP_POWER = 0.5, 6
"""A cell's alignment with an object is the product of these powers of its score and its overlap."""
_LAST_BIN_MARGIN = 0.01
_TINY = 1e-9


@dataclass(frozen=True)
class AlignedLoss:
    """Task-aligned assignment (Feng et al. 2021), with the losses for overlap, distances and classes.

    Args:
        centres: (cell, 2) in pixels.
        strides: (cell, 1) the side of each cell.
        least_side: a smaller object is taken to have this width or height, so that some cells lie inside it.
        cells_per_object: how many of the best cells an object claims.
        one_to_one: whether it then keeps only the best of those that no other object takes from it.
    """

    centres: Tensor
    strides: Tensor
    least_side: float
    cells_per_object: int
    one_to_one: bool

    def __call__(self, logits: Tensor, boxes: Tensor, distances: Tensor, objects: Objects, size: Size) -> list[Tensor]:
        """The overlap, distance and class loss of each image, before their gains.

        Args:
            logits: (batch, cell, class).
            boxes: (batch, cell, 4) corners in pixels.
            distances: (batch, cell, 4 × bins), as the head gives them.
            objects: padded, in pixels.
            size: the height and width of the network's input.
        """
        owners, weights = self._assigned(logits.detach(), boxes.detach(), objects)
        wanted = objects.boxes.gather(1, owners[..., None].expand(-1, -1, 4))
        scores = torch.zeros_like(logits).scatter_(2, objects.labels.gather(1, owners)[..., None], weights[..., None])
        overlap = metrics.bbox_iou(boxes / self.strides, wanted / self.strides, xywh=False, CIoU=True)[..., 0]
        reaches = torch.cat([self.centres - wanted[..., :2], wanted[..., 2:] - self.centres], 2) / self.strides
        errors = (
            weights * (1 - overlap),
            weights * self._distance_errors(distances.unflatten(2, (4, -1)), reaches, size).mean(2),
            F.binary_cross_entropy_with_logits(logits, scores, reduction="none").sum(2),
        )
        return [each.sum(1) / weights.sum(1).clamp(min=1) for each in errors]

    def _distance_errors(self, distances: Tensor, reaches: Tensor, size: Size) -> Tensor:
        """For each side: the cross-entropy against the two nearest bins, or without bins the error as a fraction."""
        if (bins := distances.shape[3]) == 1:
            return (distances[..., 0] - reaches).abs() * self.strides / constant(extent(size), reaches)
        reaches = reaches.clamp(0, bins - 1 - _LAST_BIN_MARGIN)[..., None]
        shares = (1 - (torch.arange(bins, device=reaches.device) - reaches).abs()).relu()
        return -(shares * distances.log_softmax(3)).sum(3)

    def _assigned(self, logits: Tensor, boxes: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
        """For each cell, its object and the score that it should have. That is 0 in the background."""
        middles = (objects.boxes[..., :2] + objects.boxes[..., 2:])[:, :, None] / 2
        halves = sides(objects.boxes).clamp(min=self.least_side)[:, :, None] / 2
        across, down = ((self.centres[:, i] - middles[..., i]).abs() < halves[..., i] for i in range(2))
        inside = across & down & objects.present[..., None]
        overlap = metrics.bbox_iou(objects.boxes[:, :, None], boxes[:, None], xywh=False, CIoU=True)[..., 0]
        overlap = overlap.relu_() * inside
        scores = logits.sigmoid().mT.gather(1, objects.labels[..., None].expand(-1, -1, logits.shape[1]))
        alignment = scores**_SCORE_POWER * overlap**_OVERLAP_POWER
        claimed = _best(alignment, self.cells_per_object, 2) & inside
        claimed = torch.where(claimed.sum(1, keepdim=True) > 1, _best(overlap, 1, 1), claimed)
        if self.one_to_one:
            claimed &= _best(alignment * claimed, 1, 2)
        alignment, overlap = alignment * claimed, overlap * claimed
        weights = alignment * overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + _TINY)
        highest, owners = weights.max(1)
        return owners, highest


def _best(values: Tensor, count: int, axis: int) -> Tensor:
    """True at the `count` highest values along an axis."""
    index = (
        values.argmax(axis, keepdim=True) if count == 1 else values.topk(min(count, values.shape[axis]), axis).indices
    )
    return torch.zeros_like(values, dtype=torch.bool).scatter_(axis, index, True)
