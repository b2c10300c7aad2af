"""The objective that loses the most objects for a small budget."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.objectives import neighbourhoods
from detattack.detection.surrogate import Surrogate

_CANDIDATES = 16
"""For each object."""
_MATCHING_IOU, _OVERLAP_SHARPNESS = 0.5, 16
_SHARPNESS = 4
"""Of the soft maximum over an object's candidates."""
_TEMPERATURE = 0.7
"""In logits. An object that is further than a few of these from the threshold, on either side, hardly pulls."""


def margin(surrogate: Surrogate) -> Objective:
    """A soft count of the targets that still have a candidate of their class, on their box, above the threshold."""
    threshold = torch.logit(torch.tensor(surrogate.settings.conf), 1e-3).item()

    def loss(view: View) -> Tensor:
        near = neighbourhoods(surrogate, surrogate.heads(view)[0], view, surrogate.targets, _CANDIDATES)
        scores = (near.logits * near.own).sum(2) + F.logsigmoid(_OVERLAP_SHARPNESS * (near.overlap - _MATCHING_IOU))
        lead = (_SHARPNESS * scores).logsumexp(1) / _SHARPNESS - threshold
        return lead.new_zeros(len(view.index)).index_add(0, near.rows, torch.sigmoid(lead / _TEMPERATURE))

    return loss
