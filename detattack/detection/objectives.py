"""Our objectives. They aim at the metric and read raw candidates, so they serve every detector alike.

The constants were chosen on VisDrone training images, and those for queries on DETR and COCO. Margins
and offsets are in logits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import Objects, overlaps
from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.adapters.base import ABSENT, Candidates
from detattack.detection.surrogate import Surrogate

_TOUCHING_IOU = 0.3
"""A candidate that overlaps an object by more than this could become its detection within a few steps."""
_SCORE_WEIGHT = 0.3
"""How much a touching candidate's score counts beside its IoU, in choosing those that stand for an object."""
_SAFE_IOU = 0.65
"""A box that overlaps its object by this much is safely a match at AP50's 0.5."""
_LIKELY_OBJECTS = 100
"""AP counts detections down to low scores, so at least this many are taken for objects."""

# Holding a detection with a given label.
_HELD_CANDIDATES = 24
"""For each object. Fewer let a rival from further off win."""
_SOFT_MAXIMUM_SHARPNESS = 4
_DRIFT_COST, _REFINED_DRIFT_COST = 10, 20
"""The logits that a candidate loses for each unit of IoU under the safe one. Refined proposals drift more."""
_DRIFT_SHARPNESS = 20
_RIVAL_MARGIN, _THRESHOLD_MARGIN = 4, 2
"""The lead over every other class, and over the confidence threshold, at which an object stops pulling."""

# Vanishing.
_VANISHED_LOGIT = -5
"""A score of 0.007, under which the pressure on a candidate fades."""
_PROPOSALS_ON_OBJECTS, _PROPOSALS_ELSEWHERE = 0.1, -0.001
"""The weights of a proposal head's candidates, beside the final head's 1."""

# Fabrication.
_FABRICATION_TEMPERATURE = 2
"""Spreads the gradient to candidates that are still far under the threshold."""

# Untargeted.
_LOWERED_CANDIDATES = 16
"""For each object."""
_CERTAIN_SCORE = 0.1
"""A clean detection with this score or more is taken for a real object, on which no false score is raised."""
_OTHER_CLASS_DISCOUNT = 3
"""A detection may have the wrong class, so its other classes are lowered too, but count for this much less."""
_QUERY_OTHER_CLASS_DISCOUNT = 20
"""A query changes its class far more readily than it lets go of its object, so its other classes are left free."""
_OVERLAP_SHARPNESS = 16
_OUTRANKED_LOGIT = -3
"""A score of 0.05, under which a true detection hardly adds to AP."""
_FALSE_LOGIT, _FALSE_TEMPERATURE = 1, 0.6
"""A false score counts from about 0.73, where it outranks most true ones."""
_FALSE_WEIGHT = 0.36
"""Of raising false scores, beside lowering true ones."""
_PROPOSAL_WEIGHT = 0.2

_HOLDING_WEIGHTS = {"vanishing": 3, "fabrication": 1e-4, "untargeted": 0.01}
"""Of holding the classes that are not under attack. They differ as the scales of the three losses do."""


def _attacked_classes(surrogate: Surrogate, logits: Tensor) -> Tensor:
    """The last axis, cut down to the classes under attack."""
    return logits[..., surrogate.wanted] if surrogate.settings.classes else logits


def _own_class(head: Candidates, objects: Objects) -> Tensor:
    """(object, class), true at each object's label. A proposal head has one class for all."""
    return F.one_hot(objects.labels * (not head.proposals), head.logits.shape[2]).bool()


def _overlap(head: Candidates, row: int, objects: Objects) -> Tensor:
    """(object, candidate) IoU in one image."""
    return overlaps(head.shapes_of(objects)[:, None], head.shapes[row])


def _nearest(head: Candidates, row: int, overlap: Tensor, count: int) -> Tensor:
    """For each object, the `count` candidates that are most likely to stand for it."""
    likelihood = overlap + _SCORE_WEIGHT * head.logits[row].amax(1).sigmoid() * (overlap > _TOUCHING_IOU)
    return likelihood.topk(min(count, overlap.shape[1]), sorted=False).indices


@dataclass
class _Neighbourhoods:
    """The candidates near each object of a whole batch.

    Args:
        rows: (object,) the row of each object's image.
        own: (object, 1, class), true at its label.
        logits: (object, candidate, class).
        overlap: (object, candidate) IoU with the object.
    """

    rows: Tensor
    own: Tensor
    logits: Tensor
    overlap: Tensor

    @classmethod
    def gather(cls, head: Candidates, objects: Sequence[Objects], nearest: Sequence[Tensor]) -> "_Neighbourhoods":
        rows = torch.cat([index.new_full((len(index),), row) for row, index in enumerate(nearest)])
        everything, index = Objects.joined(objects), torch.cat(list(nearest))
        flat = (rows[:, None] * head.logits.shape[1] + index).flatten()
        # Unlike plain indexing, index_select sums its gradient in a fixed order on a CPU.
        logits, shapes = (
            values.flatten(0, 1).index_select(0, flat).view(*index.shape, values.shape[2])
            for values in (head.logits, head.shapes)
        )
        overlap = overlaps(head.shapes_of(everything)[:, None], shapes)
        return cls(rows, _own_class(head, everything)[:, None], logits, overlap)


def neighbourhoods(
    surrogate: Surrogate, head: Candidates, view: View, objects: Sequence[Objects], count: int
) -> _Neighbourhoods:
    """For each of the batch's `objects`, the `count` candidates of `head` that are most likely to stand for it."""
    placed = surrogate.placed(view, objects)

    def match(row: int) -> Tensor:
        return _nearest(head, row, _overlap(head, row, placed[row]), count)

    return _Neighbourhoods.gather(head, placed, surrogate.matched("nearest", head, view, match))


def _soft_maximum(values: Tensor) -> Tensor:
    return (_SOFT_MAXIMUM_SHARPNESS * values).logsumexp(1) / _SOFT_MAXIMUM_SHARPNESS


def _detected_as(surrogate: Surrogate, head: Candidates, view: View, objects: Sequence[Objects]) -> Tensor:
    """A margin for each object: its best candidate has its label, stays on its box, and outscores all rivals."""
    near = neighbourhoods(surrogate, head, view, objects, _HELD_CANDIDATES)
    threshold = torch.logit(torch.tensor(surrogate.settings.conf), 1e-3).item()
    drift_cost = _DRIFT_COST if head.fixed else _REFINED_DRIFT_COST
    wanted = _soft_maximum(
        (near.logits * near.own).sum(2) - drift_cost * F.softplus(_SAFE_IOU - near.overlap, beta=_DRIFT_SHARPNESS)
    )
    rivals = near.logits.masked_fill(near.own | (near.overlap[..., None] < _TOUCHING_IOU), ABSENT).flatten(1)
    rival = _soft_maximum(F.pad(rivals, (0, 1), value=threshold))
    margins = F.softplus(rival + _RIVAL_MARGIN - wanted) + F.softplus(threshold + _THRESHOLD_MARGIN - wanted)
    return near.logits.new_zeros(len(view.index)).index_add(0, near.rows, margins)


def _over_heads(surrogate: Surrogate, head_loss: Callable[[Candidates, View], Tensor], goal: str) -> Objective:
    """The sum of a loss over the heads.

    An attack on some classes also holds the detections of the others, and leaves out the classless proposals.
    """

    def loss(view: View) -> Tensor:
        heads = surrogate.heads(view)
        if not surrogate.settings.classes:
            return torch.stack([head_loss(head, view) for head in heads]).sum(0)
        attacking = head_loss(heads[0], view)
        return attacking + _HOLDING_WEIGHTS[goal] * _detected_as(surrogate, heads[0], view, surrogate.bystanders)

    return loss


def mislabel(surrogate: Surrogate) -> Objective:
    """Keep each object's box, and give it the class that the `target` setting assigns."""
    objects = surrogate.desired

    def loss(view: View) -> Tensor:
        return torch.stack([_detected_as(surrogate, head, view, objects) for head in surrogate.heads(view)]).sum(0)

    return loss


def vanishing(surrogate: Surrogate) -> Objective:
    """Press on every score, and the harder the higher it is.

    A proposal head always proposes its best boxes, so lowering them all only brings up new ones that the attack
    has not seen. It is lowered on the objects and raised a little elsewhere, which keeps it proposing background.
    """

    def proposal_weights(head: Candidates, view: View, row: int) -> Tensor:
        objects = surrogate.place(view, row, surrogate.found[view.index[row]][:_LIKELY_OBJECTS])
        on_objects = (_overlap(head, row, objects) > _TOUCHING_IOU).any(0)
        return torch.where(on_objects, _PROPOSALS_ON_OBJECTS, _PROPOSALS_ELSEWHERE)

    def head_loss(head: Candidates, view: View) -> Tensor:
        pressure = F.softplus(_attacked_classes(surrogate, head.logits) - _VANISHED_LOGIT).square().sum(2)
        if head.proposals:
            weights = surrogate.matched("proposed", head, view, partial(proposal_weights, head, view))
            pressure = pressure * torch.stack(weights)
        return pressure.sum(1)

    return _over_heads(surrogate, head_loss, "vanishing")


def fabrication(surrogate: Surrogate) -> Objective:
    """Raise the soft share of the candidates that pass."""

    def head_loss(head: Candidates, view: View) -> Tensor:
        return torch.sigmoid(-_attacked_classes(surrogate, head.logits).amax(2) / _FABRICATION_TEMPERATURE).mean(1)

    return _over_heads(surrogate, head_loss, "fabrication")


def _likely_objects(surrogate: Surrogate) -> tuple[list[Objects], list[Tensor]]:
    """Each image's best detections, and a weight for each that favours rare classes, as the mean over classes does."""
    likely, weights = [], []
    for found in surrogate.found:
        objects = found[surrogate.wanted[found.labels]]
        objects = objects[: max(_LIKELY_OBJECTS, int((objects.scores >= surrogate.settings.conf).sum()))]
        class_mass = (objects.labels[:, None] == objects.labels).float() @ objects.scores
        likely.append(objects)
        weights.append(F.normalize(objects.scores / (1 + class_mass).sqrt(), p=1, dim=0))
    return likely, weights


def untargeted(surrogate: Surrogate) -> Objective:
    """Lower AP, which falls when false detections outrank true ones.

    Each likely object's best score is lowered, where sliding off its box counts as much as losing confidence.
    The scores that belong to no object are raised, the highest first.
    """
    objects, weights = _likely_objects(surrogate)

    def match(head: Candidates, placed: list[Objects], row: int) -> tuple[Tensor, Tensor]:
        """Each object's nearest candidates, and (candidate, class): how surely a detection there would be false."""
        overlap = _overlap(head, row, placed[row])
        belief = _own_class(head, placed[row]) * (placed[row].scores[:, None] / _CERTAIN_SCORE).clamp(max=1)
        falseness = 1 - ((overlap > _TOUCHING_IOU).T.float() @ belief).clamp(max=1)
        return _nearest(head, row, overlap, _LOWERED_CANDIDATES), falseness

    def head_loss(head: Candidates, view: View) -> Tensor:
        placed = surrogate.placed(view, objects)
        nearest, falseness = zip(*surrogate.matched("lowered", head, view, partial(match, head, placed)))
        near = _Neighbourhoods.gather(head, placed, nearest)
        discounted = near.logits - (_QUERY_OTHER_CLASS_DISCOUNT if head.queries else _OTHER_CLASS_DISCOUNT) * ~near.own
        on_box = F.logsigmoid(_OVERLAP_SHARPNESS * (near.overlap - _SAFE_IOU))
        best = (discounted + on_box[..., None]).flatten(1).logsumexp(1)
        pressure = torch.cat([weights[i] for i in view.index]) * F.softplus(best - _OUTRANKED_LOGIT)
        false = torch.stack(falseness) * torch.sigmoid((head.logits - _FALSE_LOGIT) / _FALSE_TEMPERATURE)
        false_mass = _attacked_classes(surrogate, false).sum((1, 2))
        total = (-_FALSE_WEIGHT * torch.log(false_mass + head.logits.shape[2])).index_add(0, near.rows, pressure)
        return total * (_PROPOSAL_WEIGHT if head.proposals else 1)

    return _over_heads(surrogate, head_loss, "untargeted")
