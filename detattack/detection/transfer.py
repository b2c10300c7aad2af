"""The attack that is made to carry over to other detectors."""

from dataclasses import dataclass
from functools import partial

from detattack.core import rules, transforms
from detattack.core.recipes import Recipe, shrinking
from detattack.detection.untargeted import Untargeted


@dataclass(frozen=True)
class Transfer(Untargeted):
    """`Untargeted` on a freshly distorted copy in each step, so that the change cannot rely on one model's grid.

    Args:
        stretch: each axis is stretched by up to exp(±`stretch`).
        degrees: the largest turn.
        gain: the brightness is multiplied by up to exp(±`gain`).
        steps: their number. Twice as many gain next to nothing.
        first_step: its length, in budgets. They shrink evenly to `last_step`.
    """

    stretch: float = 0.2
    degrees: float = 10
    gain: float = 0.3
    steps: int = 60
    first_step: float = 1
    last_step: float = 0.3
    decay: float = 1

    @property
    def recipe(self) -> Recipe:
        return Recipe(
            rule=partial(rules.momentum, decay=self.decay),
            transforms=(partial(transforms.jitter, stretch=self.stretch, degrees=self.degrees, gain=self.gain),),
            schedule=shrinking(self.first_step, self.last_step),
            steps=self.steps,
        )
