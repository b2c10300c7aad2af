"""The candidates that stand for each object, found for a whole batch without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detattack.core.boxes import Objects, overlaps
from detattack.detection.adapters.base import Candidates, picked

TOUCHING_IOU = 0.3
"""A candidate that overlaps an object by more than this could become its detection within a few steps."""

_SCORE_WEIGHT = 0.3
"""How much a touching candidate's score counts beside its IoU, in choosing those that stand for an object."""
_CPU_PAIRS, _GPU_PAIRS = 2**20, 2**26
"""The pairs of an object and a candidate that are compared at a time, if one image has no more."""

type Comparison = Callable[[Tensor, Tensor, Objects], tuple[Tensor, ...]]
"""Draws conclusions from some images' (row, object, candidate) IoU, their logits, and their padded objects."""


def compared(head: Candidates, objects: Objects, conclude: Comparison) -> tuple[Tensor, ...]:
    """What `conclude` makes of the overlap of the padded `objects` with every candidate of `head`, for all rows."""
    pairs, shapes = _CPU_PAIRS if head.logits.device.type == "cpu" else _GPU_PAIRS, head.shapes_of(objects)
    length, parts = max(pairs // (shapes.shape[1] * max(head.logits.shape[1], 1)), 1), []
    for rows in (slice(start, start + length) for start in range(0, len(objects), length)):
        overlap = overlaps(shapes[rows, :, None], head.shapes.detach()[rows, None])
        parts.append(conclude(overlap, head.logits.detach()[rows], objects[rows]))
    return tuple(torch.cat(each) for each in zip(*parts))


def nearest(overlap: Tensor, logits: Tensor, count: int) -> Tensor:
    """(row, object, `count`): the candidates most likely to stand for each object, from a `Comparison`'s arguments."""
    likelihood = overlap.addcmul(_SCORE_WEIGHT * logits.amax(2).sigmoid()[:, None], overlap > TOUCHING_IOU)
    return likelihood.topk(min(count, overlap.shape[2]), sorted=False).indices


def own_class(head: Candidates, objects: Objects) -> Tensor:
    """(row, object, class), true at each object's label. A proposal head has one class for all."""
    classes = torch.arange(head.logits.shape[2], device=objects.labels.device)
    return (objects.labels * (not head.proposals))[..., None] == classes


@dataclass
class Neighbourhoods:
    """The candidates near each of a batch's padded objects.

    Args:
        own: (row, object, 1, class), true at the object's label.
        logits: (row, object, candidate, class).
        overlap: (row, object, candidate) IoU with the object.
    """

    own: Tensor
    logits: Tensor
    overlap: Tensor

    @classmethod
    def gather(cls, head: Candidates, objects: Objects, index: Tensor) -> Neighbourhoods:
        """Those of `head` that the (row, object, candidate) `index` names for the `objects`."""
        overlap = overlaps(head.shapes_of(objects)[:, :, None], picked(head.shapes, index))
        return cls(own_class(head, objects)[:, :, None], picked(head.logits, index), overlap)

    @property
    def own_logits(self) -> Tensor:
        """(row, object, candidate): the logit of the object's own class."""
        return (self.logits * self.own).sum(3)


def soft_maximum(values: Tensor, sharpness: float) -> Tensor:
    """Over the last axis. It nears the true maximum as the `sharpness` grows."""
    return (sharpness * values).logsumexp(-1) / sharpness
