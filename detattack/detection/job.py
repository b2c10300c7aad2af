"""A batch to attack with one detector or an ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from detattack.core.attack import Job
from detattack.core.budgets import ReducedL2, unit_mean
from detattack.core.loop import Objective, Perturbed, Stop
from detattack.core.transforms import View
from detattack.detection.canvas import SampledCanvas
from detattack.detection.surrogate import Surrogate
from detattack.detection.tiling import over_tiles

type ObjectiveFactory = Callable[[Surrogate], Objective]
"""Makes the objective for one detector."""


@dataclass(kw_only=True)
class DetectionJob(Job):
    """A `Job` for detectors.

    Args:
        surrogates: the detectors whose gradients the attack follows.
        sampled: the canvas, where it holds the pixels that a reduction reads.
    """

    surrogates: list[Surrogate]
    sampled: SampledCanvas | None = None

    def descend(
        self, objective: Objective, *, mask: Tensor | None = None, stop: Stop | None = None, keep_best: bool = False
    ) -> Perturbed:
        """As for any job. Where nothing in the search needs the canvas's own pixels, it runs at the network's size."""
        canvas = self.sampled
        if canvas is None or mask is not None or stop or self.recipe.transforms or self.recipe.normalise:
            return super().descend(objective, mask=mask, stop=stop, keep_best=keep_best)
        clean, start = canvas.shown(self.clean), None if self.start is None else canvas.shown(self.start)
        reduced = replace(self, clean=clean, start=start, budget=ReducedL2(self.budget.eps, canvas.gains), sampled=None)
        result = reduced.descend(objective, keep_best=keep_best)
        return replace(result, images=self.result(canvas.lifted(result.images - clean).add_(self.clean)).images)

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
