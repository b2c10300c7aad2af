"""Input defences. Each is a transform, so the same code defends a model and lets an attack see through it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from detattack.core import filters, transforms
from detattack.core.pixels import straight_through, whole_levels
from detattack.core.randomness import Randomness
from detattack.core.transforms import Transform, View, copies

GRADIENT_DRAWS = 8
"""How many draws of a random defence each gradient is averaged over."""

_BIT_DEPTH_LEVELS = 2**4 - 1
_SMOOTHING_DEVIATION, _SMOOTHING_VOTES = 0.25, 100


@dataclass(frozen=True)
class Defence:
    """What an image passes through before the model sees it.

    Args:
        name: what reports call it.
        stages: its steps, in order. Each gives one copy, whose gradient is the step's own or a model of it.
        random: whether it draws random numbers.
        votes: how many draws a prediction is a vote over.
        notes: what the reader of a report should know about it.
    """

    name: str
    stages: tuple[Transform, ...]
    random: bool = False
    votes: int = 1
    notes: tuple[str, ...] = ()

    def views(self, images: Tensor, rng: Randomness) -> Iterator[View]:
        """What the defended model is shown: one view for each vote, in whole grey levels."""
        for _ in range(self.votes):
            yield self.once(images, rng)

    @torch.no_grad()
    def once(self, images: Tensor, rng: Randomness) -> View:
        """One draw of the defended `images`, in whole grey levels."""
        (view,) = copies(View(images, list(range(len(images))), rng), self.stages)
        return view.showing(whole_levels(view.images.clamp(0, 1)))

    def for_attack(self) -> tuple[Transform, ...]:
        """The transforms with which an attack follows the defence's gradient."""
        return partial(transforms.repeat, times=GRADIENT_DRAWS if self.random else 1), *self.stages


def _stage(function: Callable[[Tensor], Tensor], model: Callable[[Tensor], Tensor] | None = None) -> Transform:
    """A stage that applies `function`. With a `model`, the gradient is that model's (BPDA, Athalye et al. 2018)."""

    def stage(view: View) -> Iterator[View]:
        if model and view.images.requires_grad:
            yield view.showing(straight_through(model(view.images), function(view.images.detach())))
        else:
            yield view.showing(function(view.images))

    return stage


def _bit_depth(images: Tensor) -> Tensor:
    return straight_through(images, (images.detach().clamp(0, 1) * _BIT_DEPTH_LEVELS).round() / _BIT_DEPTH_LEVELS)


def _gaussian_noise(view: View) -> Iterator[View]:
    yield view.showing((view.images + _SMOOTHING_DEVIATION * view.rng.normal(view.images)).clamp(0, 1))


DEFENCES = {
    defence.name: defence
    for defence in (
        Defence("jpeg", (_stage(filters.jpeg, filters.smooth_jpeg),)),
        Defence("bit-depth", (_stage(_bit_depth),)),
        Defence("feature-distillation", (_stage(filters.feature_distillation),)),
        Defence("resize-pad", (partial(transforms.resize_and_pad, chance=1),), random=True),
        Defence("median", (_stage(filters.median, filters.smooth_median),)),
        Defence("lee", (_stage(transforms.lee_filter),)),
        Defence("smoothing", (_gaussian_noise,), random=True, votes=_SMOOTHING_VOTES),
    )
}
"""The built-in defences, by name."""
