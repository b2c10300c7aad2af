"""The published loss-targeted objectives (TOG, Chow et al. 2020), on each detector's own training loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import Objects
from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.surrogate import Surrogate


def _training_loss(surrogate: Surrogate, objects: Sequence[Objects], sign: int) -> Objective:
    detector = surrogate.detector

    def loss(view: View) -> Tensor:
        parts = detector.losses(surrogate.inputs(view), surrogate.layout, surrogate.placed(view, objects), view.rng)
        return sign * torch.stack([parts[name] for name in surrogate.settings.loss or parts]).sum(0)

    return loss


def untargeted(surrogate: Surrogate) -> Objective:
    """Ascend the training loss against the clean detections."""
    if not surrogate.settings.classes:
        return _training_loss(surrogate, surrogate.targets, -1)
    # The loss that the attacked objects add. Ascending against them alone would boost every other object.
    everything = [Objects.joined(both) for both in zip(surrogate.targets, surrogate.bystanders)]
    rise, fall = _training_loss(surrogate, everything, -1), _training_loss(surrogate, surrogate.bystanders, 1)
    return lambda view: rise(view) + fall(view)


def vanishing(surrogate: Surrogate) -> Objective:
    """Against an empty set only the objectness loss is left, or the class loss of a head that has none."""
    return _training_loss(surrogate, surrogate.bystanders, 1)


def mislabel(surrogate: Surrogate) -> Objective:
    """Descend the training loss against the same boxes with other labels."""
    return _training_loss(surrogate, surrogate.desired, 1)


def fabrication(surrogate: Surrogate) -> Objective:
    """Objectness towards 1 everywhere. A head without objectness raises each candidate's best class."""

    def loss(view: View) -> Tensor:
        parts = []
        for head in surrogate.heads(view):
            classes = head.logits if head.proposals else surrogate.attacked_classes(head.logits)
            logits = classes.amax(2) if head.objectness is None or surrogate.settings.classes else head.objectness
            parts.append(F.softplus(-logits).mean(1))
        return torch.stack(parts).sum(0)

    return loss
