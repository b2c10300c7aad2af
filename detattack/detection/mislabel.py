"""The attack that keeps each object's box and gives it another class. Each image takes only the steps that it needs."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from detattack.core import rules
from detattack.core.boxes import Objects
from detattack.core.loop import Objective, Perturbed
from detattack.core.recipes import Recipe
from detattack.core.transforms import View
from detattack.detection.holding import Holding
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate
from detattack.detection.targets import target_label

_SHORTEST_STEP = 0.25 / 255


@dataclass(frozen=True)
class Mislabel(Holding):
    """The constants of the attack, besides those of `Holding`.

    Args:
        stray_weight: of the loss on strays, beside the objects' margins.
        stray_cost: in choosing an image's best step, a fabricated candidate counts as this much of a missed object.
        steps: the most that an image takes.
        patience: an image is given up after so many steps without a gain.
        decay: of the momentum.
        halving: the first step is the whole budget, and after this many it is half as long.
    """

    stray_weight: float = 0.3
    stray_cost: float = 0.1
    steps: int = 160
    patience: int = 20
    decay: float = 0.7
    halving: float = 4

    @property
    def recipe(self) -> Recipe:
        """The steps shrink by their number alone, since most images never take the last."""
        rule = partial(rules.momentum, decay=self.decay)
        return Recipe(rule=rule, schedule=self._step_length, steps=self.steps, rounded=True)

    def _step_length(self, step: int, steps: int, eps: float) -> float:
        return max(eps / (1 + step / self.halving), min(_SHORTEST_STEP, eps))

    def objective(self, surrogate: Surrogate) -> Objective:
        """For one detector. Its value counts what is still wrong, and its gradient is that of the smooth losses."""
        objects = Objects.padded(surrogate.desired)

        def loss(view: View) -> Tensor:
            placed = surrogate.place(view, objects)
            final, *proposed = (self(head, placed, surrogate.threshold) for head in surrogate.heads(view))
            smooth = sum((each.margins for each in proposed), final.margins + self.stray_weight * final.strays)
            return smooth - smooth.detach() + final.missed + self.stray_cost * final.fabricated

        return loss

    def run(self, job: DetectionJob) -> Perturbed:
        """Attack a `job`'s images, each until it is done or gains no more."""
        return with_assigned_labels(job, job.settle(job.objective(self.objective), self.patience))


def with_assigned_labels(job: DetectionJob, result: Perturbed) -> Perturbed:
    """Where each object of a `job` gets a class of its own, make the `result`'s record say which."""
    if target_label(job.settings.target, job.surrogates[0].detector.names) is None:
        result.notes["assigned"] = list(zip(*(surrogate.assigned() for surrogate in job.surrogates)))
    return result
