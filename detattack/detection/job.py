"""A batch to attack with one detector or an ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from detattack.core.attack import Attack, Job
from detattack.core.budgets import Budget, unit_mean
from detattack.core.loop import Objective
from detattack.core.randomness import Randomness
from detattack.core.recipes import Recipe
from detattack.core.transforms import View
from detattack.data.class_names import find_class
from detattack.detection.adapters.base import Detector
from detattack.detection.canvas import Canvas
from detattack.detection.surrogate import RANKED_TARGETS, Surrogate
from detattack.errors import InputError
from detattack.options import Options

Aim = Callable[[Surrogate], Objective]
"""Makes an objective for one detector."""

Member = tuple[Detector, Callable[[], Sequence[Tensor]]]
"""A detector, and where its targets come from."""


@dataclass(kw_only=True)
class DetectionJob(Job):
    surrogates: list[Surrogate]
    options: Options

    @classmethod
    def on(
        cls,
        canvas: Canvas,
        members: Sequence[Member],
        budget: Budget,
        recipe: Recipe,
        options: Options,
        rng: Randomness,
    ) -> "DetectionJob":
        surrogates = [
            Surrogate(detector, detector.layout(canvas.original), canvas.clean, find, options, rng)
            for detector, find in members
        ]
        return cls(clean=canvas.clean, budget=budget, recipe=recipe, rng=rng, surrogates=surrogates, options=options)

    def objective(self, aim: Aim) -> Objective:
        """Frameworks scale their losses differently, so each member's gradient is normalised before the sum."""
        objectives = [aim(surrogate) for surrogate in self.surrogates]
        if len(objectives) == 1:
            return objectives[0]

        def member_view(view: View) -> View:
            images = view.images.view_as(view.images)
            images.register_hook(unit_mean)
            return view.showing(images)

        return lambda view: torch.stack([objective(member_view(view)) for objective in objectives]).sum(0)


def check(name: str, attack: Attack, detector: Detector, options: Options) -> None:
    """Refuse what cannot work, before any long work."""
    if attack.needs_proposals and not detector.two_stage:
        raise InputError(f"{name} needs region proposals, which a one-stage detector does not make")
    named_target = "target" in attack.reads and options.target and options.target not in RANKED_TARGETS
    for class_name in (*options.classes, *([str(options.target)] if named_target else [])):
        find_class(class_name, detector.names)
    if attack.goal == "mislabel" and len(detector.names) < 2:
        raise InputError(f"{name} needs a model with at least two classes")
    if missing := [part for part in options.loss if part not in detector.loss_parts]:
        raise InputError(f"--loss {missing[0]}: this model's loss has only {' and '.join(detector.loss_parts)}")
