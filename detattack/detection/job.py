"""A batch to attack with one detector or an ensemble."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detattack.core.attack import Job
from detattack.core.budgets import unit_mean
from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.surrogate import Surrogate
from detattack.detection.tiling import over_tiles

ObjectiveFactory = Callable[[Surrogate], Objective]
"""Makes the objective for one detector."""


@dataclass(kw_only=True)
class DetectionJob(Job):
    """A `Job` with the detectors whose gradients the attack follows, as `surrogates`."""

    surrogates: list[Surrogate]

    def objective(self, factory: ObjectiveFactory) -> Objective:
        """The objective of the whole ensemble.

        Frameworks scale their losses differently, so each member's gradient is normalised before the sum.

        Args:
            factory: makes the objective for one detector.
        """
        objectives = [over_tiles(each, factory) if each.tiles else factory(each) for each in self.surrogates]
        if len(objectives) == 1:
            return objectives[0]

        def normalising(view: View) -> View:
            images = view.images.view_as(view.images)
            images.register_hook(unit_mean)
            return view.showing(images)

        def loss(view: View) -> Tensor:
            return torch.stack([objective(normalising(view)) for objective in objectives]).sum(0)

        return loss
