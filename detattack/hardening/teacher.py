"""Distillation: the hardened model is to see in an attacked picture what the original sees in the clean one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Teacher:
    """Compares the feature maps that feed the two models' heads. These say far more about a picture than its labels.

    Args:
        features: the original's maps for a batch.
        weight: what a relative squared error of 1 counts for, as a multiple of the loss on the labels.
    """

    def __init__(self, features: Callable[[Any], Sequence[Tensor]], weight: float) -> None:
        self._features, self._weight = features, weight
        self._wanted: Sequence[Tensor] = ()
        self._seen: Sequence[Tensor] = ()

    @torch.no_grad()
    def look_at(self, clean: Any) -> None:
        """Take the original's view of a batch, before it is attacked.

        Args:
            clean: in the form that `features` takes.
        """
        self._wanted = self._features(clean) if self._weight else ()

    def watch(self, maps: Sequence[Tensor]) -> None:
        """Note the maps of the model in training. The last ones before `penalty` count.

        Args:
            maps: what its head is given. YOLOv5's head overwrites the list, so it is copied.
        """
        self._seen = list(maps)

    def penalty(self, loss: Tensor) -> Tensor:
        """What to add to the loss. It is in proportion to that, since each framework's loss has a scale of its own.

        Args:
            loss: on the labels, as one number.
        """
        errors = [
            F.mse_loss(seen.float(), wanted.float()) / wanted.float().var().clamp(min=torch.finfo().eps)
            for seen, wanted in zip(self._seen, self._wanted)
        ]
        self._seen = ()
        return self._weight * loss.detach() * sum(errors) / max(len(errors), 1)
