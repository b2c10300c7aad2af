"""How far an image may move, and how the result becomes whole grey levels without leaving that budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.devices import sent
from detattack.core.pixels import per_image, whole_levels
from detattack.core.randomness import Randomness

type Projection = Callable[[Tensor], Tensor]

_SLACK = 1e-3
"""In grey levels: a float32 value this close to a whole level is that level."""
_STRIP_ROWS = 64
_BINS = 4096
_CHUNK = 2**22
_EXACT_RUN = 256
"""So many squares of grey levels have a sum that float32 holds exactly."""
_SAMPLE_STRIDE, _SAMPLE_MARGIN = 61, 1.25
"""Rounding judges from every 61st value which ones might be raised, and takes a quarter more than that suggests."""


def l2_norm(values: Tensor) -> Tensor:
    """Each image's Euclidean norm, shaped to broadcast over the batch."""
    # torch's own vector norm sums serially in single precision, and is off by 0.1% on a large image.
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

    def scaled(self, factor: float) -> Budget:
        """The budget of the same norm with `factor` times the radius."""

    def on(self, values: int) -> Budget:
        """The budget for a saved image of so many `values`: its pixels times its channels."""

    def around(self, clean: Tensor) -> Projection:
        """The projection onto the valid images within the budget of `clean`."""

    def steepest(self, direction: Tensor) -> Tensor:
        """The step of unit norm that goes furthest along `direction`."""

    def stretched(self, change: Tensor) -> Tensor:
        """A `change` within a smaller budget, enlarged to fill this one."""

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

    def scaled(self, factor: float) -> Linf:
        return Linf(factor * self.eps)

    def on(self, values: int) -> Linf:
        return self

    def around(self, clean: Tensor) -> Projection:
        if clean.dtype == torch.float16:  # a frame so large that two more copies matter, and a few more passes do not
            return lambda images: (images - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)
        low, high = (clean - self.eps).clamp_(min=0), (clean + self.eps).clamp_(max=1)
        return lambda images: images.clamp(low, high)

    def steepest(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def stretched(self, change: Tensor) -> Tensor:
        return self.eps * change.sign()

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

    def scaled(self, factor: float) -> L2:
        return type(self)(factor * self.eps)

    def on(self, values: int) -> L2:
        return self

    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's `change`."""
        return l2_norm(change)

    def around(self, clean: Tensor) -> Projection:
        def project(images: Tensor) -> Tensor:
            change = images.clamp(0, 1) - clean
            return clean.addcmul(change, (self.eps / self.size(change).clamp(min=1e-12)).clamp(max=1))

        return project

    def steepest(self, direction: Tensor) -> Tensor:
        return unit_length(direction)

    def stretched(self, change: Tensor) -> Tensor:
        return _divided(change, self.size(change) / (self.eps or 1))

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        radius = self.eps * sent(rng.numbers(), like) ** (1 / like[0].numel())
        return unit_length(rng.normal(like)) * per_image(radius)

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        """Plain rounding could erase a thin perturbation or overspend, so round up only as many pixels as fit."""
        limit = (self.eps * 255) ** 2
        changes = (images - clean).mul_(255).permute(0, 2, 3, 1)  # the order in which pictures lie in memory
        for change in changes:
            change.copy_(_rounded_within(change, limit))
        return changes.permute(0, 3, 1, 2).add_(clean, alpha=255).round_().div_(255)

    def excess(self, change: Tensor) -> str | None:
        largest = max(_energy(image) for image in change.permute(0, 2, 3, 1)) ** 0.5 / 255
        return f"the change has an L2 norm of {largest:.4g}, not {self.eps:g}" if largest > self.eps + 1e-9 else None


@dataclass(frozen=True)
class Rms(L2):
    """The root mean square change over all values of the saved image is at most `eps`. See `on`."""

    def on(self, values: int) -> L2:
        return L2(self.eps * values**0.5)


@dataclass(frozen=True, eq=False)
class ReducedL2(L2):
    """An L2 budget as a network sees it, through a reduction in which each pixel has original pixels of its own.

    Args:
        gains: (height, width) for each reduced pixel, the most that a change of norm 1 to its originals moves it.
    """

    gains: Tensor

    def size(self, change: Tensor) -> Tensor:
        return l2_norm(change / self.gains)

    def steepest(self, direction: Tensor) -> Tensor:
        return unit_length(direction * self.gains).mul_(self.gains)

    def sample(self, like: Tensor, rng: Randomness) -> Tensor:
        return super().sample(like, rng) * self.gains

    def rounded(self, images: Tensor, clean: Tensor) -> Tensor:
        """Nothing is rounded here: it is the original pixels that hold whole grey levels."""
        return images


def _energy(values: Tensor) -> float:
    """The sum of the squares, exact for whole numbers, with no double-precision copy of a large image."""
    parts = (F.pad(part.float().square(), (0, -len(part) % _EXACT_RUN)) for part in values.flatten().split(_CHUNK))
    return sum(float(part.view(-1, _EXACT_RUN).sum(1).double().sum()) for part in parts)


def _rounded_within(change: Tensor, limit: float) -> Tensor:
    """One image's change in whole levels, with as much energy as it had, and no more than `limit`.

    Every value is rounded towards zero, and then those that lost the most for their cost are raised while they fit.
    """
    size = change.abs().flatten()
    levels = (size + _SLACK).floor_()
    room = min(_energy(size) + 0.5, limit) - (spent := _energy(levels))
    if spent > limit:
        return size.sub_(_SLACK).clamp_(min=0).floor_().view(change.shape).copysign_(change)
    cost = levels.mul(2).add_(1)
    priority = F.threshold(size.sub_(levels), _SLACK, 0, inplace=True).div_(cost)
    sampled = slice(None, None, _SAMPLE_STRIDE)
    likely = _raised(priority[sampled], cost[sampled], _SAMPLE_MARGIN * room / _SAMPLE_STRIDE)
    least = priority[sampled][likely].min() if likely.any() else 0
    if cost[index := (priority > least).nonzero()[:, 0]].sum() < room:  # the sample misled
        index = priority.nonzero()[:, 0]
    levels[index] += _raised(priority[index], cost[index], room)
    return levels.view(change.shape).copysign_(change)


def _raised(priority: Tensor, cost: Tensor, room: float) -> Tensor:
    """True at the values of the highest `priority`, below 1, whose total `cost` fits in `room`."""
    # A histogram of the priorities finds where the room runs out, so that only one bin of them is sorted.
    bins = (priority * _BINS).long()
    from_top = torch.bincount(bins, cost.double(), _BINS + 1).flip(0).cumsum(0)
    whole_bins = int((from_top <= room).sum())
    room -= float(from_top[whole_bins - 1]) if whole_bins else 0
    raised, undecided = bins > _BINS - whole_bins, (bins == _BINS - whole_bins).nonzero()[:, 0]
    undecided = undecided[priority[undecided].argsort(descending=True, stable=True)]
    raised[undecided[cost[undecided].double().cumsum(0) <= room]] = True
    return raised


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
