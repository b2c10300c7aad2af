"""The objective that loses the most objects for a small budget."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import MATCHING_IOU, Objects
from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.nearby import Neighbourhoods, nearest, soft_maximum
from detattack.detection.surrogate import Surrogate

_CANDIDATES = 16
"""For each object."""
_OVERLAP_SHARPNESS = 16
_SHARPNESS = 4
"""Of the soft maximum over an object's candidates."""
_TEMPERATURE = 0.7
"""In logits. An object that is further than a few of these from the threshold, on either side, hardly pulls."""


def margin(surrogate: Surrogate) -> Objective:
    """A soft count of the targets that still have a candidate of their class, on their box, above the threshold."""
    targets = Objects.padded(surrogate.targets)

    def match(overlap: Tensor, logits: Tensor, placed: Objects) -> tuple[Tensor]:
        return (nearest(overlap, logits, _CANDIDATES),)

    def loss(view: View) -> Tensor:
        head, placed = surrogate.heads(view)[0], surrogate.place(view, targets)
        near = Neighbourhoods.gather(head, placed, *surrogate.matched("nearest", match, head, view, placed))
        scores = near.own_logits + F.logsigmoid(_OVERLAP_SHARPNESS * (near.overlap - MATCHING_IOU))
        lead = soft_maximum(scores, _SHARPNESS) - surrogate.threshold
        return (torch.sigmoid(lead / _TEMPERATURE) * placed.present).sum(1)

    return loss
