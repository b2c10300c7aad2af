"""A recipe holds the parts of a gradient attack that depend on neither the model nor the goal."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from detattack.core import rules, transforms
from detattack.core.rules import Rule
from detattack.core.transforms import Transform
from detattack.errors import unknown

type Schedule = Callable[[int, int, float], float]
"""The step length, from the step's number (0 first), the number of steps and eps."""


def even(step: int, steps: int, eps: float) -> float:
    """Steps that just reach the edge of the budget."""
    return eps / steps


def quarter(step: int, steps: int, eps: float) -> float:
    """PGD's usual eps/4."""
    return eps / 4


def shrinking(first: float, last: float) -> Schedule:
    """A straight line between two multiples of eps. It ends at half a grey level or more: less would round away."""

    def length(step: int, steps: int, eps: float) -> float:
        return first * eps + (max(last * eps, 0.5 / 255) - first * eps) * step / max(steps - 1, 1)

    return length


def constant(length: float) -> Schedule:
    """Steps of one `length`."""
    return lambda step, steps, eps: length


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a gradient attack moves.

    Args:
        rule: turns gradients into directions.
        transforms: the gradient is averaged over their copies of the image.
        smoothing: is applied to each gradient before the rule sees it.
        schedule: gives each step's length.
        l2_schedule: takes its place under an L2 or RMS budget, where that needs another.
        steps: their number.
        random_start: start anywhere within the budget, and not at the clean image.
        start_radius: keeps that start this close to the clean image.
        rounded: under L∞, show the model whole grey levels at every step. The fractions stay as the search's memory.
        normalise: turns a direction into a step of unit length. By default it is the budget's own norm.
    """

    rule: Rule = rules.plain
    transforms: tuple[Transform, ...] = ()
    smoothing: Callable[[Tensor], Tensor] | None = None
    schedule: Schedule = even
    l2_schedule: Schedule | None = None
    steps: int = 10
    random_start: bool = False
    start_radius: float = math.inf
    rounded: bool = False
    normalise: Callable[[Tensor], Tensor] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the model sees the image itself, and the rule each gradient as it is."""
        return not self.transforms and self.smoothing is None

    def then(self, *more: Transform) -> Recipe:
        """This recipe with `more` transforms after its own."""
        return replace(self, transforms=self.transforms + more)

    def combined(self, names: Iterable[str]) -> Recipe:
        """This recipe with the named `PARTS`."""
        recipe = self
        for name in names:
            if name not in PARTS:
                raise unknown("attack part", name, PARTS)
            recipe = PARTS[name](recipe)
        return recipe

    def overridden(self, steps: int | None, step_size: float | None) -> Recipe:
        """This recipe with the user's settings, where there are any."""
        recipe = self if step_size is None else replace(self, schedule=constant(step_size), l2_schedule=None)
        return recipe if steps is None else replace(recipe, steps=steps)


def _rule(rule: Rule) -> Callable[[Recipe], Recipe]:
    return lambda recipe: replace(recipe, rule=rule)


def _adds(*more: Transform) -> Callable[[Recipe], Recipe]:
    return lambda recipe: recipe.then(*more)


_TWENTY = partial(transforms.repeat, times=20)

PARTS: dict[str, Callable[[Recipe], Recipe]] = {
    "momentum": _rule(rules.momentum),
    "mi-fgsm": _rule(rules.momentum),
    "ni-fgsm": _rule(partial(rules.momentum, look_ahead=True)),
    "vmi-fgsm": _rule(rules.variance_tuned),
    "nam": _rule(partial(rules.adam, nesterov=True)),
    "dim": _adds(transforms.resize_and_pad),
    "tim": lambda recipe: replace(recipe, smoothing=transforms.gaussian_smoothing),
    "sim": _adds(transforms.scales),
    "admix": _adds(transforms.admix, transforms.scales),
    "pam": _adds(transforms.paths),
    "bsr": _adds(_TWENTY, transforms.shuffle_and_rotate),
    "bsr-shuffle": _adds(_TWENTY, partial(transforms.shuffle_and_rotate, degrees=0)),
    "bsr-rotate": _adds(_TWENTY, partial(transforms.shuffle_and_rotate, shuffle=False)),
    "tbaa": lambda recipe: replace(recipe, rule=rules.tbaa).then(transforms.speckle),
    "tbaa-no-abn": lambda recipe: replace(recipe, rule=partial(rules.tbaa, abn=False)).then(transforms.speckle),
    "tbaa-no-qhm": lambda recipe: replace(recipe, rule=partial(rules.tbaa, qhm=False)).then(transforms.speckle),
    "tbaa-no-st": _rule(rules.tbaa),
    "abn": _rule(partial(rules.tbaa, qhm=False)),
    "qhm": _rule(partial(rules.tbaa, abn=False)),
    "st": _adds(transforms.speckle),
    "jitter": _adds(transforms.jitter),
}
"""What may follow a `+` in an attack's name, for detectors and classifiers alike."""
