"""Input defences. Each is a transform, so the same code defends a model and lets an attack see through it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from detattack.core import filters, transforms
from detattack.core.pixels import straight_through, whole_levels
from detattack.core.randomness import Randomness
from detattack.core.transforms import Transform, View, copies
from detattack.errors import InputError

GRADIENT_DRAWS = 8
"""How many draws of a random defence each gradient is averaged over."""

_SMOOTHING_VOTES = 100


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


def _jpeg(quality: float = filters.JPEG_QUALITY) -> Transform:
    return _stage(partial(filters.jpeg, quality=int(quality)), partial(filters.smooth_jpeg, quality=int(quality)))


def _bit_depth(bits: float = 4) -> Transform:
    top = 2**bits - 1
    return _stage(lambda images: straight_through(images, (images.detach().clamp(0, 1) * top).round() / top))


def _resize_pad(growth: float = 0.1) -> Transform:
    return partial(transforms.resize_and_pad, chance=1, growth=1 + growth)


def _median(side: float = 3) -> Transform:
    return _stage(partial(filters.median, side=int(side)), partial(filters.smooth_median, side=int(side)))


def _lee(side: float = 7) -> Transform:
    return _stage(partial(transforms.lee_filter, side=int(side)))


def _smoothing(deviation: float = 0.25) -> Transform:
    def stage(view: View) -> Iterator[View]:
        yield view.showing((view.images + deviation * view.rng.normal(view.images)).clamp(0, 1))

    return stage


DEFENCES = {
    defence.name: defence
    for defence in (
        Defence("jpeg", (_jpeg(),)),
        Defence("bit-depth", (_bit_depth(),)),
        Defence("feature-distillation", (_stage(filters.feature_distillation),)),
        Defence("resize-pad", (_resize_pad(),), random=True),
        Defence("median", (_median(),)),
        Defence("lee", (_lee(),)),
        Defence("smoothing", (_smoothing(),), random=True, votes=_SMOOTHING_VOTES),
    )
}
"""The built-in defences, by name."""

_SETTINGS: dict[str, tuple[Callable[[float], Transform], Callable[[float], bool], str]] = {
    "jpeg": (_jpeg, lambda value: value in range(1, 101), "a quality from 1 to 100"),
    "bit-depth": (_bit_depth, lambda value: value in range(1, 8), "a number of bits from 1 to 7"),
    "resize-pad": (_resize_pad, lambda value: 0 < value <= 1, "the largest growth, above 0 and up to 1"),
    "median": (_median, lambda value: value in (3, 5, 7), "a side of 3, 5 or 7"),
    "lee": (_lee, lambda value: value in range(3, 32, 2), "an odd side from 3 to 31"),
    "smoothing": (_smoothing, lambda value: 0 < value <= 1, "the noise's deviation, above 0 and up to 1"),
}
"""For each defence that has a setting: its stage for a value, which values it takes, and those in words."""


def with_setting(name: str, setting: str) -> Defence:
    """The built-in defence `name` with its one `setting` changed, as in `jpeg:50`."""
    if name not in _SETTINGS:
        raise InputError(f"defence {name} has no setting")
    make, allowed, expected = _SETTINGS[name]
    if not re.fullmatch(r"\d*\.?\d+", setting) or not allowed(float(setting)):
        raise InputError(f"defence {name}:{setting}: expected {expected}")
    return replace(DEFENCES[name], name=f"{name}:{setting}", stages=(make(float(setting)),))
