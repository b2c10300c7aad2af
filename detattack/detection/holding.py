"""Making a detector report given objects with given labels, and nothing besides."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import MATCHING_IOU, Objects, overlaps
from detattack.detection.adapters.base import ABSENT, Candidates, picked
from detattack.detection.nearby import Neighbourhoods, compared, soft_maximum

_EDGE_SHARPNESS = 20
"""How quickly a cost sets in, where an IoU passes its limit."""
_STRAY_SHARPNESS = 2
_LEAST_IOU = 0.1
"""A candidate that overlaps an object less is not chosen for it, whatever its score."""


@dataclass(frozen=True)
class Held:
    """How well a head reports the objects. Each field has a value for each image.

    Args:
        margins: falls as each object's best candidate gets its label, stays on its box and beats its rivals.
        strays: a loss on the confident candidates that lie on no object.
        missed: the number of objects that are not safely reported.
        fabricated: the number of those confident candidates.
    """

    margins: Tensor
    strays: Tensor
    missed: Tensor
    fabricated: Tensor


@dataclass(frozen=True)
class Holding:
    """The constants, which were chosen on training images by `benchmarks.tuning`. Margins and costs are in logits.

    Args:
        candidates: how many may come to stand for an object. They are chosen afresh in each pass.
        rivals: how many of the best others on the object are watched too.
        strays: how many of the best candidates off the objects are pressed.
        sharpness: of the soft maximum over an object's candidates. A low one lets several of them try.
        safe_iou: a box that overlaps its object by this much is safely a match.
        drift_cost: what a candidate loses for each unit of IoU under that.
        rival_iou: a candidate that overlaps an object by more than this may soon be read as its detection.
        rival_margin: the lead over every other class at which an object stops pulling.
        threshold_margin: the same for its lead over the confidence threshold.
        stray_iou: a candidate that overlaps no object by this much is a stray.
        stray_margin: how far under the threshold strays are pressed.
        slack: an object counts as reported only with this lead, since the attack's own pass may be in bfloat16.
        iou_slack: the same for overlaps.
    """

    candidates: int = 24
    rivals: int = 12
    strays: int = 256
    sharpness: float = 1.5
    safe_iou: float = 0.65
    drift_cost: float = 20
    rival_iou: float = 0.4
    rival_margin: float = 4
    threshold_margin: float = 2
    stray_iou: float = 0.55
    stray_margin: float = 0.5
    slack: float = 0.7
    iou_slack: float = 0.05

    def __call__(self, head: Candidates, objects: Objects, threshold: float) -> Held:
        """Measure a `head` against padded `objects`, in the network's pixels. `threshold` is the logit of `conf`."""
        index, strays, owners, missed, fabricated = compared(head, objects, partial(self._match, head, threshold))
        near = Neighbourhoods.gather(head, objects, index)
        drift = F.softplus(self.safe_iou - near.overlap, beta=_EDGE_SHARPNESS)
        wanted = soft_maximum(near.own_logits - self.drift_cost * drift, self.sharpness)
        rivals = near.logits.masked_fill(near.own | (near.overlap[..., None] < self.rival_iou), ABSENT).flatten(2)
        rival = soft_maximum(F.pad(rivals, (0, 1), value=threshold), self.sharpness)
        margins = F.softplus(rival + self.rival_margin - wanted) + F.softplus(
            threshold + self.threshold_margin - wanted
        )
        # A stray is as well served by moving on to its nearest object as by losing confidence.
        overlap = overlaps(picked(head.shapes_of(objects), owners), picked(head.shapes, strays))
        astray = picked(head.logits, strays).amax(2) + F.logsigmoid(_EDGE_SHARPNESS * (self.stray_iou - overlap))
        pressure = F.softplus(astray - threshold + self.stray_margin, beta=_STRAY_SHARPNESS)
        return Held((margins * objects.present).sum(1), pressure.sum(1), missed, fabricated)

    def _match(
        self, head: Candidates, threshold: float, overlap: Tensor, logits: Tensor, objects: Objects
    ) -> tuple[Tensor, ...]:
        """Each object's candidates and rivals; the strays and their nearest objects; and the two counts of `Held`."""
        labels, (best, best_labels) = objects.labels * (not head.proposals), logits.max(2)
        chances = picked(logits.mT, labels).sub_((self.safe_iou - overlap).relu_(), alpha=self.drift_cost)
        candidates = _highest(chances.add_(overlap < _LEAST_IOU, alpha=ABSENT), self.candidates)
        rivals = _highest(torch.where(overlap > self.rival_iou, best[:, None], ABSENT), self.rivals)
        closest, owners = overlap.max(1)
        strays = _highest(torch.where(closest < self.safe_iou, best, ABSENT), self.strays)
        # Only the best candidates on an object can decide what it is read as.
        scores, seen_as = (picked(values[..., None], rivals)[..., 0] for values in (best, best_labels))
        right, lead = seen_as == labels[..., None], overlap.gather(2, rivals) - MATCHING_IOU
        winner = torch.where(right & (lead > self.iou_slack), scores, ABSENT).amax(2)
        runner_up = torch.where(~right & (lead > -self.iou_slack), scores, ABSENT).amax(2).clamp(min=threshold)
        missed = ((winner < runner_up + self.slack) & objects.present).sum(1)
        fabricated = ((closest < MATCHING_IOU) & (best > threshold)).sum(1)
        return torch.cat([candidates, rivals], 2), strays, owners.gather(1, strays), missed, fabricated


def _highest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, values.shape[-1]), sorted=False).indices
