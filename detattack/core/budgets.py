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

_SLACK = 1e-3
"""In grey levels: a float32 value this close to a whole level is that level."""
_STRIP_ROWS = 64
_BINS = 4096
_CHUNK = 2**22


def l2_norm(values: Tensor) -> Tensor:
    # torch's own vector norm sums serially in single precision, and is off by 0.1% on a large image.
    """Each image's Euclidean norm, shaped to broadcast over the batch."""
    return values.square().sum((1, 2, 3), keepdim=True).sqrt()


def _divided(values: Tensor, size: Tensor) -> Tensor:
    return values / torch.where(size > 0, size, 1)


def unit_mean(values: Tensor) -> Tensor:
    """Each image scaled to a mean absolute value of 1; zero stays zero."""
    if values.element_size() < 4:  # torch would make a float32 copy of the whole, or overflow
        total = sum(part.float().abs().sum((1, 2, 3), keepdim=True) for part in values.split(_STRIP_ROWS, 2))
        return _divided(values, (torch.as_tensor(total) / values[0].numel()).to(values))
    return _divided(values, values.abs().mean((1, 2, 3), keepdim=True))


def unit_max(values: Tensor) -> Tensor:
    """Each image scaled to a largest absolute value of 1; zero stays zero."""
    return _divided(values, values.abs().amax((1, 2, 3), keepdim=True))


def unit_length(values: Tensor) -> Tensor:
    """Each image scaled to a Euclidean norm of 1; zero stays zero."""
    values = unit_max(values)  # the squares of a tiny gradient would underflow
    return _divided(values, l2_norm(values))


class Budget(Protocol):
    """How far an image may move."""

    @property
    def eps(self) -> float:
        """The radius really used."""

    def scaled(self, factor: float) -> "Budget":
        """The budget of the same norm with `factor` times the radius."""

    def on(self, values: int) -> "Budget":
        """The budget for a saved image of so many `values`: its pixels times its channels."""

    def around(self, clean: Tensor) -> Projection:
        """The projection onto the valid images within the budget of `clean`."""

    def steepest(self, direction: Tensor) -> Tensor:
        """The step of unit norm that goes furthest along `direction`."""

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        """A perturbation drawn uniformly from the budget."""

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        """Projected `images` in whole grey levels, still within the budget."""

    def excess(self, change: Tensor) -> str | None:
        """How a batch's `change`, in whole grey levels, breaks the budget, or None if it keeps to it."""


@dataclass(frozen=True)
class Linf:
    """No pixel moves by more than `radius`, floored to whole grey levels."""

    radius: float

    @property
    def eps(self) -> float:
        return math.floor(self.radius * 255 + 1e-4) / 255  # the slack keeps a float32 8/255 at 8 levels

    def scaled(self, factor: float) -> "Linf":
        return Linf(factor * self.eps)

    def on(self, values: int) -> "Linf":
        return self

    def around(self, clean: Tensor) -> Projection:
        if clean.dtype == torch.float16:  # a frame so large that two more copies matter, and a few more passes do not
            return lambda images: (images - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)
        low, high = (clean - self.eps).clamp_(min=0), (clean + self.eps).clamp_(max=1)
        return lambda images: images.clamp(low, high)

    def steepest(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        return (2 * rng.uniform(like) - 1) * self.eps

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        return whole_levels(images)

    def excess(self, change: Tensor) -> str | None:
        largest, allowed = max(int(change.max()), -int(change.min())), round(self.eps * 255)
        return f"a pixel moved by {largest} grey levels, where {allowed} are allowed" if largest > allowed else None


@dataclass(frozen=True)
class L2:
    """The perturbation's Euclidean norm over [0, 1] pixels is at most `eps`."""

    eps: float

    def scaled(self, factor: float) -> "L2":
        return type(self)(factor * self.eps)

    def on(self, values: int) -> "L2":
        return self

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
        limit = (self.eps * 255) ** 2
        levels = torch.stack([_rounded_within((image - start) * 255, limit) for image, start in zip(images, clean)])
        return levels.div_(255).add_(clean).mul_(255).round_().div_(255)

    def excess(self, change: Tensor) -> str | None:
        largest = max(_energy(image) for image in change) ** 0.5 / 255
        return f"the change has an L2 norm of {largest:.4g}, not {self.eps:g}" if largest > self.eps + 1e-9 else None


@dataclass(frozen=True)
class Rms(L2):
    """The root mean square change over all values of the saved image is at most `eps`. See `on`."""

    def on(self, values: int) -> L2:
        return L2(self.eps * values**0.5)


def _energy(values: Tensor) -> float:
    """The sum of the squares, exact for whole numbers, with no double-precision copy of a large image."""
    return sum(float(part.double().square().sum()) for part in values.flatten().split(_CHUNK))


def _rounded_within(change: Tensor, limit: float) -> Tensor:
    """One image's change in whole levels, with as much energy as it had, and no more than `limit`.

    Every value is rounded towards zero, and then those that lost the most for their cost are raised while they fit.
    """
    size = change.abs().flatten()
    levels = (size + _SLACK).floor_()
    room = min(_energy(size) + 0.5, limit) - (spent := _energy(levels))
    if spent > limit:
        return size.sub_(_SLACK).clamp_(min=0).floor_().view(change.shape).copysign_(change)
    lost = size.sub_(levels)
    raisable = lost > _SLACK
    cost = (2 * levels + 1).mul_(raisable)
    # A histogram of the priorities finds where the room runs out, so that only one bin of them is sorted.
    priority = lost.div_(cost.clamp(min=1)).mul_(raisable)
    bins = (priority * _BINS).short()
    costs = sum(
        torch.bincount(part.long(), weights.double(), _BINS + 1)
        for part, weights in zip(bins.split(_CHUNK), cost.split(_CHUNK))
    )
    from_top = torch.as_tensor(costs).flip(0).cumsum(0)
    whole_bins = int((from_top <= room).sum())
    room -= float(from_top[whole_bins - 1]) if whole_bins else 0
    undecided = ((bins == _BINS - whole_bins) & raisable).nonzero()[:, 0]
    undecided = undecided[priority[undecided].argsort(descending=True, stable=True)]
    levels += (bins > _BINS - whole_bins) & raisable
    levels[undecided[cost[undecided].double().cumsum(0) <= room]] += 1
    return levels.view(change.shape).copysign_(change)


@dataclass(frozen=True)
class Unbounded(Linf):
    """For variables that are not pixels, such as C&W's tanh space: nothing is clipped or rounded."""

    radius: float = 1.0

    def around(self, clean: Tensor) -> Projection:
        return lambda values: values

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        return images


NORMS: dict[str, Callable[[float], Budget]] = {"linf": Linf, "l2": L2, "rms": Rms}


def confine(images: Tensor, clean: Tensor, budget: Budget, mask: Tensor | None = None) -> Tensor:
    """Any images, brought inside the mask and the budget, in whole grey levels."""
    if mask is not None:
        images = torch.where(mask, images, clean)
    return budget.rounded(budget.around(clean)(images), clean)


def noise(clean: Tensor, budget: Budget, rng: Randomness, mask: Tensor | None = None) -> Tensor:
    """The control: random signs that spend the whole budget."""
    signs = torch.where(rng.uniform(clean) < 0.5, -1.0, 1.0) * (1 if mask is None else mask)
    # Without the jitter, L2 rounding would break its ties in favour of the top rows.
    return confine(clean + budget.eps * budget.steepest(signs * (1 + 0.01 * rng.uniform(clean))), clean, budget, mask)
