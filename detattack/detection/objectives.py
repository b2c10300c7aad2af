"""What our objectives share, and the two simplest: vanishing and fabrication.

They aim at the metric and read raw candidates, so they serve every detector alike. Margins and offsets are in logits.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import Objects
from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates
from detattack.detection.holding import Holding
from detattack.detection.nearby import TOUCHING_IOU
from detattack.detection.surrogate import Surrogate

_VANISHED_LOGIT = -5
"""A score of 0.007, under which the pressure on a candidate fades."""
_PROPOSED_OBJECTS = 100
_PROPOSALS_ON_OBJECTS, _PROPOSALS_ELSEWHERE = 0.1, -0.001
"""The weights of a proposal head's candidates, beside the final head's 1."""
_FABRICATION_TEMPERATURE = 2
"""Spreads the gradient to candidates that are still far under the threshold."""
_VANISHING_HOLDS, _FABRICATION_HOLDS = 3, 1e-4
"""The weights of holding the classes that are not under attack. They differ as the scales of the losses do."""


def over_heads(surrogate: Surrogate, head_loss: Callable[[Candidates, View], Tensor], holding: float) -> Objective:
    """The sum of `head_loss` over the heads of the `surrogate`.

    An attack on some classes leaves out the classless proposals, and holds the detections of the other classes with
    the weight `holding`.
    """
    if not surrogate.settings.classes:
        return lambda view: torch.stack([head_loss(head, view) for head in surrogate.heads(view)]).sum(0)
    bystanders = Objects.padded(surrogate.bystanders)

    def loss(view: View) -> Tensor:
        final = surrogate.heads(view)[0]
        held = Holding()(final, surrogate.place(view, bystanders), surrogate.threshold)
        return head_loss(final, view) + holding * held.margins

    return loss


def vanishing(surrogate: Surrogate) -> Objective:
    """Press on every score, and the harder the higher it is.

    A proposal head always proposes its best boxes, so lowering them all only brings up new ones that the attack
    has not seen. It is lowered on the objects and raised a little elsewhere, which keeps it proposing background.
    """
    objects = cache(lambda: Objects.padded([found[:_PROPOSED_OBJECTS] for found in surrogate.found]))

    def proposal_weights(overlap: Tensor, logits: Tensor, placed: Objects) -> tuple[Tensor]:
        return (torch.where(overlap.amax(1) > TOUCHING_IOU, _PROPOSALS_ON_OBJECTS, _PROPOSALS_ELSEWHERE),)

    def head_loss(head: Candidates, view: View) -> Tensor:
        pressure = F.softplus(surrogate.attacked_classes(head.logits) - _VANISHED_LOGIT).square().sum(2)
        if head.proposals:
            placed = surrogate.place(view, objects())
            pressure = pressure * surrogate.matched("proposed", proposal_weights, head, view, placed)[0]
        return pressure.sum(1)

    return over_heads(surrogate, head_loss, _VANISHING_HOLDS)


def fabrication(surrogate: Surrogate) -> Objective:
    """Raise the soft share of the candidates that pass."""

    def head_loss(head: Candidates, view: View) -> Tensor:
        return torch.sigmoid(-surrogate.attacked_classes(head.logits).amax(2) / _FABRICATION_TEMPERATURE).mean(1)

    return over_heads(surrogate, head_loss, _FABRICATION_HOLDS)
