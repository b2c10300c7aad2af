"""An attack is a row of a table. This is the row's shape, and the job that a row is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from detattack.core import budgets
from detattack.core.budgets import NORMS, Budget, Linf
from detattack.core.loop import Objective, Perturbed, Stop, descend
from detattack.core.randomness import Randomness
from detattack.core.recipes import Recipe
from detattack.core.transforms import Partners
from detattack.errors import InputError, unknown

Weights = dict[str, Tensor]


@dataclass(kw_only=True)
class Job:
    """A batch to attack. Each task adds its models and goals."""

    clean: Tensor
    budget: Budget
    recipe: Recipe
    rng: Randomness
    mask: Tensor | None = None
    partners: Partners | None = None
    fitted: Weights = field(default_factory=dict)
    """What the attack's `fit` returned."""

    def descend(self, objective: Objective, *, mask: Tensor | None = None, stop: Stop | None = None) -> Perturbed:
        if self.mask is not None:
            mask = self.mask if mask is None else self.mask & mask
        return descend(
            self.clean, objective, self.recipe, self.budget, self.rng, mask=mask, stop=stop, partners=self.partners
        )

    def result(self, images: Tensor, **notes: list) -> Perturbed:
        """For an attack that does not end in the loop: its images, held to the budget."""
        return Perturbed(budgets.fit(images.detach(), self.clean, self.budget, self.mask), notes)


def noise(job: Job) -> Perturbed:
    return Perturbed(budgets.noise(job.clean, job.budget, job.rng, job.mask))


@dataclass(frozen=True, kw_only=True)
class Attack:
    summary: str
    run: Callable[[Any], Perturbed]
    recipe: Recipe = field(default_factory=Recipe)
    combines: bool = True
    """Whether the attack follows its recipe, so that parts may be added with `+`."""
    reads: tuple[str, ...] = ("steps", "step_size")
    """The attack settings that it takes."""
    bounded: bool = True
    """False where the attack limits itself in another way, and has a budget only if the user gives one."""
    goal: str = "untargeted"
    fit: Callable[[Callable[[], Any]], Weights] | None = None
    """Runs once before the images, on jobs drawn from the fitting data."""
    needs_proposals: bool = False
    native_size: bool = False
    """Whether it must work on the original pixels, however large the picture."""

    def budget(self, norm: str, eps: float | None, usual: float) -> Budget:
        if eps is not None:
            return NORMS[norm](eps)
        if norm != "linf":
            raise InputError(f"--norm {norm} needs --eps: a useful budget depends on the image size")
        return Linf(usual if self.bounded else 1.0)


def resolve(table: Mapping[str, Attack], name: str) -> Attack:
    """The row called `name`, or one followed by parts: `bsr+tim+dim`."""
    first, *parts = (part.strip() for part in name.split("+"))
    if first not in table:
        raise unknown("attack", first, table)
    attack = table[first]
    if parts and not attack.combines:
        raise InputError(f"{first} does not use the gradient loop's parts, so it cannot be combined with {parts[0]}")
    return replace(attack, recipe=attack.recipe.combined(parts))


def nothing_left(images: Tensor, losses: Tensor) -> Tensor:
    """The stop rule for a loss that sums over whatever still resists."""
    return losses == 0
