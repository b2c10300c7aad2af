"""An attack is a row of a table. This module has the row's shape, the job that it is given, and the exit it passes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.core import budgets
from detattack.core.budgets import NORMS, Budget, Linf
from detattack.core.defences import Defence
from detattack.core.loop import Objective, Perturbed, Stop, descend
from detattack.core.pixels import Picture, to_levels
from detattack.core.randomness import Randomness, global_seed
from detattack.core.recipes import Recipe
from detattack.core.transforms import Partners
from detattack.errors import InputError, flag, unknown
from detattack.settings import AttackSettings

type Weights = dict[str, Tensor]

_CONFIRMING_PASSES = 8
"""Behind a random transform, one pass without a loss may be luck."""


class Capability(Enum):
    """What an attack may need of a model, beyond its predictions. Each value completes "the attack needs ..."."""

    GRADIENTS = "gradients"
    LOSSES = "the model's training loss"
    PROPOSALS = "region proposals"
    FEATURES = "the backbone's feature maps"


@dataclass(kw_only=True)
class Job:
    """A batch to attack. Each task adds its models and goals.

    Args:
        clean: (batch, channel, height, width) in [0, 1], in whole grey levels.
        budget: how far each image may move.
        recipe: the attack's recipe, with the user's steps and any defence that it knows of.
        rng: a random stream for each image.
        settings: what the user set about the attack.
        mask: (batch, 1, height, width), true where pixels may change. None allows all.
        partners: draws other images of the data set, where there is one.
        fitted: what the attack's `fit` returned.
        start: images that an attack with a smaller budget reached, from which the loop goes on.
    """

    clean: Tensor
    budget: Budget
    recipe: Recipe
    rng: Randomness
    settings: AttackSettings = field(default_factory=AttackSettings)
    mask: Tensor | None = None
    partners: Partners | None = None
    fitted: Weights = field(default_factory=dict)
    start: Tensor | None = None

    def descend(
        self, objective: Objective, *, mask: Tensor | None = None, stop: Stop | None = None, keep_best: bool = False
    ) -> Perturbed:
        """Run the gradient loop with this job's recipe and budget.

        Args:
            objective: the loss to lower, one value for each image.
            mask: confines the change further than the job's own mask does.
            stop: says which images are finished.
            keep_best: return each image as it was when its loss was lowest.
        """
        if self.mask is not None:
            mask = self.mask if mask is None else self.mask & mask
        return descend(
            self.clean,
            objective,
            self.recipe,
            self.budget,
            self.rng,
            mask=mask,
            stop=stop,
            keep_best=keep_best,
            partners=self.partners,
            start=self.start,
        )

    def settle(self, objective: Objective, patience: int, *, mask: Tensor | None = None) -> Perturbed:
        """Run the loop on each image until its loss is 0 or stops falling, and keep its best step.

        Behind a transform, or before L2 rounds, a pass does not show the saved image. There an image stops only when
        its loss has been 0 for several passes, and its last step is kept.

        Args:
            objective: the loss to lower. It is 0 for an image that is done.
            patience: an image is given up after so many steps without a gain.
            mask: confines the change further than the job's own mask does.
        """
        if self.recipe.transforms or not isinstance(self.budget, Linf):
            return self.descend(objective, mask=mask, stop=_done_for(_CONFIRMING_PASSES))
        lowest = self.clean.new_full((len(self.clean),), torch.inf, dtype=torch.float32)
        idle_steps = torch.zeros_like(lowest)

        def stop(images: Tensor, losses: Tensor) -> Tensor:
            nonlocal lowest, idle_steps
            idle_steps, lowest = torch.where(losses < lowest, 0, idle_steps + 1), lowest.minimum(losses)
            return (losses == 0) | (idle_steps >= patience)

        return self.descend(objective, mask=mask, stop=stop, keep_best=True)

    def result(self, images: Tensor, **notes: list) -> Perturbed:
        """For an attack that does not end in the loop: its `images`, brought inside the budget and the mask.

        Args:
            images: any images of the batch's shape.
            notes: figures for `per_image.json`, each with one entry for each image.
        """
        return Perturbed(budgets.confine(images.detach(), self.clean, self.budget, self.mask), notes)


def noise(job: Job) -> Perturbed:
    """The control: random signs that spend the whole budget."""
    return Perturbed(budgets.noise(job.clean, job.budget, job.rng, job.mask))


@dataclass(frozen=True, kw_only=True)
class Attack:
    """One row of a table of attacks.

    Args:
        summary: a line for `detattack list`.
        run: attacks a `Job`.
        recipe: its update rule, transforms and steps.
        combines: whether it follows its recipe, so that parts may be added with `+`.
        reads: the settings that it takes. Any other that the user gives is an error.
        bounded: False where it limits itself in another way, and has a budget only if the user gives one.
        goal: whose success rate is reported: `untargeted`, `vanishing`, `mislabel` or `fabrication`.
        fit: runs once before the images. It is given a function that draws jobs from the fitting data.
        needs: the capabilities that it needs of a detector.
        native_size: whether it must work on the original pixels, however large the picture.
        may_give_up: whether it leaves an image as it is when it finds no success. For others that is a fault.
        filter: for an attack that needs no model and no tensors: a function of a picture, the settings and a random
            stream, which is used in the place of `run` where there is no budget and no mask.
        revision: raised whenever its images change, so that no run folder mixes two versions of it.
    """

    summary: str
    run: Callable[[Any], Perturbed]
    recipe: Recipe = field(default_factory=Recipe)
    combines: bool = True
    reads: tuple[str, ...] = ("steps", "step_size")
    bounded: bool = True
    goal: str = "untargeted"
    fit: Callable[[Callable[[], Any]], Weights] | None = None
    needs: tuple[Capability, ...] = (Capability.GRADIENTS,)
    native_size: bool = False
    may_give_up: bool = False
    filter: Callable[[Picture, AttackSettings, np.random.Generator], Picture] | None = None
    revision: int = 1

    def budget(self, norm: str, eps: float | None, usual: float) -> Budget:
        """The budget for the user's `norm` and `eps`. `usual` is the task's L∞ default."""
        if eps is not None:
            return NORMS[norm](eps)
        if norm != "linf":
            raise InputError(f"--norm {norm} needs --eps: a useful budget depends on the model and the image size")
        return Linf(usual if self.bounded else 1.0)


def resolve(table: Mapping[str, Attack], name: str) -> Attack:
    """The row of `table` that is called `name`, which may be followed by parts: `bsr+tim+dim`."""
    first, *parts = (part.strip() for part in name.split("+"))
    if first not in table:
        raise unknown("attack", first, table)
    attack = table[first]
    if parts and not attack.combines:
        raise InputError(f"{first} does not use the gradient loop's parts, so it cannot be combined with {parts[0]}")
    return replace(attack, recipe=attack.recipe.combined(parts))


def refuse_unread(settings: AttackSettings, names: Sequence[str], attacks: Iterable[Attack], **more: Any) -> None:
    """Refuse a setting that none of the chosen attacks reads: it is a mistake, and is not passed over.

    Args:
        settings: what the user set.
        names: the attacks as the user named them.
        attacks: their rows.
        more: other settings that only some attacks read.
    """
    optional = ("steps", "step_size", "target", "loss", "ground_truth", "queries", "energy", "pixels", "severity")
    read = {setting for attack in attacks for setting in attack.reads}
    for name, value in ({name: getattr(settings, name) for name in optional} | more).items():
        if name not in read and value is not None and value is not False and value != ():
            raise InputError(f"{flag(name)} has no effect on {', '.join(names)}")


def nothing_left(images: Tensor, losses: Tensor) -> Tensor:
    """The stop rule for a loss that sums over whatever still resists."""
    return losses == 0


def _done_for(passes: int) -> Stop:
    """The stop rule that waits for so many `passes` in a row with nothing left."""
    streak: Tensor | int = 0

    def stop(images: Tensor, losses: Tensor) -> Tensor:
        nonlocal streak
        streak = nothing_left(images, losses) * (streak + 1)
        return streak >= passes

    return stop


@dataclass(frozen=True, eq=False)
class Plan:
    """One attack at one budget, with all its settings resolved.

    Args:
        name: as the user gave it.
        attack: its row.
        budget: how far an image may move.
        settings: what the user set about it.
        defence: the defence that the attack knows of, if any.
    """

    name: str
    attack: Attack
    budget: Budget
    settings: AttackSettings
    defence: Defence | None = None

    @property
    def recipe(self) -> Recipe:
        """The attack's recipe with the user's steps, ending in the defence."""
        recipe = self.attack.recipe
        if "steps" in self.attack.reads:
            recipe = recipe.overridden(self.settings.steps, self.settings.step_size)
        return recipe.then(*self.defence.for_attack()) if self.defence else recipe

    def job_fields(self, clean: Tensor, names: Iterable[object], values: int) -> dict[str, Any]:
        """What every `Job` of this plan holds.

        Args:
            clean: the batch, as the attack searches it.
            names: they decide each image's random stream.
            values: the pixels times the channels of a saved image.
        """
        rng = Randomness.for_purpose("attack", self.settings.seed, names)
        budget = self.budget.on(values)
        return {"clean": clean, "budget": budget, "recipe": self.recipe, "rng": rng, "settings": self.settings}

    def run(self, job: Job, names: Sequence[object]) -> Perturbed:
        """The exit that every attack passes: its result is refused unless it keeps to the budget and the mask.

        The result's note `idle` says which images the attack had no effect on.
        """
        before, mask, budget = (
            to_levels(job.clean),
            job.mask,
            job.budget,
        )  # taken first, since an attack could change the job
        # A user's attack may draw from the global generators, and must give the same images again when resumed.
        with global_seed(Randomness.seeded(self.settings.seed, names[:1]).seeds()[0], before.device):
            result = self.attack.run(job)
        if not isinstance(result, Perturbed) or getattr(result.images, "shape", None) != before.shape:
            raise InputError(
                f"attack {self.name} must return job.descend(...) or job.result(images), in the same shape"
            )
        if not (result.images.amin() + result.images.amax()).isfinite():
            raise InputError(f"attack {self.name} returned pixels that are not finite")
        change = to_levels(result.images).short().sub_(before)
        if mask is not None and (change * ~mask).any():
            raise InputError(f"attack {self.name} changed pixels outside the mask; end it with job.result(images)")
        if excess := budget.excess(change):
            raise InputError(f"attack {self.name} broke its budget: {excess}; end it with job.result(images)")
        unchanged = (~change.flatten(1).any(1)).tolist()
        stalled = result.stalled or [False] * len(unchanged)
        return replace(result, notes={**result.notes, "idle": [a or b for a, b in zip(unchanged, stalled)]})

    def filtered(self, pictures: Sequence[Picture], names: Sequence[object]) -> list[Picture] | None:
        """The pictures after the attack's `filter`, or None if it has none or has a budget to keep to."""
        if self.attack.filter is None or self.budget != Linf(1.0):
            return None
        streams = Randomness.for_purpose("attack", self.settings.seed, names).streams
        return [self.attack.filter(picture, self.settings, stream) for picture, stream in zip(pictures, streams)]

    def require_effect(self, idle: Sequence[bool]) -> None:
        """Refuse to take an attack that could not work for a model that resists. `idle` is each image's note."""
        if idle and all(idle) and self.budget.eps > 0 and not self.attack.may_give_up:
            raise InputError(
                f"attack {self.name} had no effect on any of {len(idle)} images, so its figures would say nothing of "
                "the model: its gradient was zero, or it had nothing to aim at (see --conf, --classes, --loss and "
                "--masks). Give a step that hides the gradient, such as rounding, as --defence"
            )
