"""The attack that lowers AP, which falls when false detections outrank true ones."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core import rules
from detattack.core.boxes import Objects
from detattack.core.loop import Objective
from detattack.core.recipes import Recipe, shrinking
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates
from detattack.detection.nearby import TOUCHING_IOU, Neighbourhoods, nearest, own_class
from detattack.detection.objectives import over_heads
from detattack.detection.surrogate import Surrogate

_HOLDING_WEIGHT = 0.01
"""Of the classes that are not under attack."""
_FULL_SWING = 2
"""In budgets: a step that can take a pixel from one edge of the budget to the other."""
_FIRST_L2_STEP = 1.5
"""In budgets. A ball has no such edges, and a full swing there loses what the earlier steps found."""


@dataclass(frozen=True)
class Untargeted:
    """Each likely object's best score is lowered, where sliding off its box counts as much as losing confidence.

    The scores that belong to no object are raised, the highest first. `benchmarks.tuning` tries other constants.
    Beware that a detector knows its training images: a lower `false_logit` gains there, and loses on unseen ones.

    Args:
        objects: at least this many of the best detections are taken for objects.
        candidates: how many stand for each object.
        rarity_power: an object's weight is its score over this power of its class's, since AP is a mean over classes.
        other_class_discount: in logits. A detection may have the wrong class, so the others are lowered too, but less.
        query_discount: the same for a query, which changes its class far more readily than it lets go of its object.
        safe_iou: a box that overlaps its object by this much is safely a match.
        overlap_sharpness: how quickly a box stops counting below that overlap.
        outranked_logit: under this, a true detection hardly adds to AP.
        certain_score: from this clean score an object is taken to be real, and no false score is raised on it.
        false_logit: a false score counts by half at this logit.
        false_temperature: how far from that logit, to either side, a false score still pulls.
        false_weight: of raising false scores, beside lowering true ones.
        first_false_share: the share of that weight in the first pass. A short attack gains more by lowering.
        ramp: the rest of the weight comes in as the powers of this number fade.
        proposal_weight: of a proposal head, beside the final one.
        decay: of the momentum.
        last_step: in budgets, the length towards which the steps shrink after the first two.
        shrinking: their distance from that length is multiplied by this in each step.
    """

    objects: int = 100
    candidates: int = 16
    rarity_power: float = 0.5
    other_class_discount: float = 3
    query_discount: float = 20
    safe_iou: float = 0.65
    overlap_sharpness: float = 16
    outranked_logit: float = -3
    certain_score: float = 0.1
    false_logit: float = 1
    false_temperature: float = 0.6
    false_weight: float = 0.36
    first_false_share: float = 0.2
    ramp: float = 0.6
    proposal_weight: float = 0.2
    decay: float = 0.6
    last_step: float = 0.7
    shrinking: float = 0.6

    @property
    def recipe(self) -> Recipe:
        """Momentum, with steps that stay large: under L∞ every pixel should end at an edge of the budget."""
        rule, gentler = partial(rules.momentum, decay=self.decay), shrinking(_FIRST_L2_STEP, self.last_step)
        return Recipe(rule=rule, schedule=self._step_length, l2_schedule=gentler, rounded=True)

    def _step_length(self, step: int, steps: int, eps: float) -> float:
        return eps * (self.last_step + (_FULL_SWING - self.last_step) * self.shrinking ** max(step - 1, 0))

    def __call__(self, surrogate: Surrogate) -> Objective:
        """The objective for one detector."""
        return over_heads(surrogate, _HeadLoss(self, surrogate), _HOLDING_WEIGHT)


class _HeadLoss:
    """Its first call, which is for the final head on the whole batch, finds the objects."""

    _objects: Objects
    _weights: Tensor

    def __init__(self, tuned: Untargeted, surrogate: Surrogate) -> None:
        self._tuned, self._surrogate, self._passes = tuned, surrogate, 0

    def __call__(self, head: Candidates, view: View) -> Tensor:
        tuned, surrogate = self._tuned, self._surrogate
        if not self._passes:
            self._aim(head, view)
        self._passes += not head.proposals
        placed = surrogate.place(view, self._objects)
        index, falseness = surrogate.matched("lowered", partial(self._match, head), head, view, placed)
        true = (view.rows(self._weights) * self._pressure(head, Neighbourhoods.gather(head, placed, index))).sum(1)
        counts = falseness * torch.sigmoid((head.logits - tuned.false_logit) / tuned.false_temperature)
        false = torch.log(surrogate.attacked_classes(counts).sum((1, 2)) + head.logits.shape[2])
        share = 1 - (1 - tuned.first_false_share) * tuned.ramp ** (self._passes - 1)
        return (true - share * tuned.false_weight * false) * (tuned.proposal_weight if head.proposals else 1)

    def _aim(self, head: Candidates, view: View) -> None:
        tuned = self._tuned
        self._objects = objects = self._surrogate.likely_objects(head, view, tuned.objects)
        own = own_class(head, objects).float()
        class_mass = (own @ (objects.scores[:, None] @ own).mT)[..., 0]
        self._weights = F.normalize(objects.scores / (1 + class_mass) ** tuned.rarity_power, p=1)

    def _match(self, head: Candidates, overlap: Tensor, logits: Tensor, placed: Objects) -> tuple[Tensor, Tensor]:
        """Each object's nearest candidates, and (row, candidate, class): how surely a detection would be false."""
        belief = own_class(head, placed) * (placed.scores[..., None] / self._tuned.certain_score).clamp(max=1)
        falseness = 1 - ((overlap > TOUCHING_IOU).float().mT @ belief).clamp(max=1)
        return nearest(overlap, logits, self._tuned.candidates), falseness

    def _pressure(self, head: Candidates, near: Neighbourhoods) -> Tensor:
        """(row, object): how far each object's best candidate is from being outranked."""
        tuned = self._tuned
        discounted = near.logits - (tuned.query_discount if head.queries else tuned.other_class_discount) * ~near.own
        on_box = F.logsigmoid(tuned.overlap_sharpness * (near.overlap - tuned.safe_iou))
        return F.softplus((discounted + on_box[..., None]).flatten(2).logsumexp(2) - tuned.outranked_logit)
