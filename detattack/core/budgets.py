"""How far an image may move, and how the result becomes whole grey levels without leaving that budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from detattack.core.pixels import per_image, whole_levels
from detattack.core.randomness import Randomness

Projection = Callable[[Tensor], Tensor]


def l2_norm(values: Tensor) -> Tensor:
    # torch's own vector norm sums serially in single precision, and is off by 0.1% on a large image.
    return values.square().sum((1, 2, 3), keepdim=True).sqrt()


def _divided(values: Tensor, size: Tensor) -> Tensor:
    return values / torch.where(size > 0, size, 1)


def unit_mean(values: Tensor) -> Tensor:
    """Each image scaled to a mean absolute value of 1; zero stays zero."""
    return _divided(values, values.abs().mean((1, 2, 3), keepdim=True))


def unit_max(values: Tensor) -> Tensor:
    return _divided(values, values.abs().amax((1, 2, 3), keepdim=True))


def unit_length(values: Tensor) -> Tensor:
    values = unit_max(values)  # the squares of a tiny gradient would underflow
    return _divided(values, l2_norm(values))


class Budget(Protocol):
    @property
    def eps(self) -> float:
        """The radius really used."""

    def around(self, clean: Tensor) -> Projection:
        """The projection onto the valid images within the budget of `clean`."""

    def steepest(self, direction: Tensor) -> Tensor:
        """The step of unit norm that goes furthest along `direction`."""

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        """A perturbation drawn uniformly from the budget."""

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        """Projected `images` in whole grey levels, still within the budget."""


@dataclass(frozen=True)
class Linf:
    """No pixel moves by more than `radius`, floored to whole grey levels."""

    radius: float

    @property
    def eps(self) -> float:
        return math.floor(self.radius * 255 + 1e-4) / 255  # the slack keeps a float32 8/255 at 8 levels

    def around(self, clean: Tensor) -> Projection:
        low, high = (clean - self.eps).clamp_(min=0), (clean + self.eps).clamp_(max=1)
        return lambda images: images.clamp(low, high)

    def steepest(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        return (2 * rng.uniform(like) - 1) * self.eps

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        return whole_levels(images)


@dataclass(frozen=True)
class L2:
    """The perturbation's Euclidean norm over [0, 1] pixels is at most `eps`."""

    eps: float

    def around(self, clean: Tensor) -> Projection:
        def project(images: Tensor) -> Tensor:
            change = images.clamp(0, 1) - clean
            return clean + change * (self.eps / l2_norm(change).clamp(min=1e-12)).clamp(max=1)

        return project

    def steepest(self, direction: Tensor) -> Tensor:
        return unit_length(direction)

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        radius = self.eps * rng.numbers().to(like) ** (1 / like[0].numel())
        return unit_length(rng.normal(like)) * per_image(radius)

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        """Plain rounding could erase a thin perturbation or overspend, so round up only as many pixels as fit."""
        change = (images - clean) * 255
        size = change.abs().flatten(1)
        floor = (size + 1e-3).floor()
        cost = 2 * floor + 1
        allowed = size.double().square().sum(1, keepdim=True).add(0.5).clamp(max=(self.eps * 255) ** 2)
        order = ((size - floor) / cost).argsort(dim=1, descending=True, stable=True)
        spent = floor.double().square().sum(1, keepdim=True) + cost.gather(1, order).double().cumsum(1)
        up = torch.zeros_like(size, dtype=torch.bool).scatter_(1, order, spent <= allowed) & (size - floor > 1e-3)
        levels = floor + up
        over = levels.double().square().sum(1, keepdim=True) > (self.eps * 255) ** 2
        levels = torch.where(over, (size - 1e-3).clamp(min=0).floor(), levels)
        return whole_levels(clean + change.sign() * levels.reshape(change.shape) / 255)


@dataclass(frozen=True)
class Unbounded(Linf):
    """For variables that are not pixels, such as C&W's tanh space: nothing is clipped or rounded."""

    radius: float = 1.0

    def around(self, clean: Tensor) -> Projection:
        return lambda values: values

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        return images


NORMS: dict[str, Callable[[float], Budget]] = {"linf": Linf, "l2": L2}


def fit(images: Tensor, clean: Tensor, budget: Budget, mask: Tensor | None = None) -> Tensor:
    """Any images, brought inside the mask and the budget, in whole grey levels."""
    if mask is not None:
        images = torch.where(mask, images, clean)
    return budget.rounded(budget.around(clean)(images), clean)


def noise(clean: Tensor, budget: Budget, rng: Randomness, mask: Tensor | None = None) -> Tensor:
    """The control: random signs that spend the whole budget."""
    signs = torch.where(rng.uniform(clean) < 0.5, -1.0, 1.0) * (1 if mask is None else mask)
    # Without the jitter, L2 rounding would break its ties in favour of the top rows.
    return fit(clean + budget.eps * budget.steepest(signs * (1 + 0.01 * rng.uniform(clean))), clean, budget, mask)
