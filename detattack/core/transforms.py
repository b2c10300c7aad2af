"""Input transforms: the loop averages the gradient over their copies. One that moves pixels moves boxes too."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.devices import constant, sent
from detattack.core.pixels import per_image
from detattack.core.randomness import Randomness
from detattack.errors import InputError

type Warp = Callable[[Tensor], Tensor]
"""Where (row, box, 4) boxes went. They are corners, as fractions of the image."""

type Partners = Callable[[int, np.random.Generator], Tensor]
"""Draws another image, of another class where there are classes, for the image at a position of the batch."""


@dataclass(frozen=True)
class View:
    """One transformed copy of those images of the batch that are still being attacked.

    Args:
        images: (row, channel, height, width).
        index: each row's position in the whole batch.
        rng: a random stream for each row.
        warps: how the transforms so far have moved the pixels.
        partners: draws other images of the data set, where there is one.
        clean: whether these are the clean images themselves, as in an attack's first pass.
    """

    images: Tensor
    index: list[int]
    rng: Randomness
    warps: tuple[Warp, ...] = ()
    partners: Partners | None = field(default=None, repr=False)
    clean: bool = False

    def showing(self, images: Tensor, warp: Warp | None = None) -> View:
        """This view with other `images`. A transform that moved pixels gives the `warp` that moves boxes alike."""
        return replace(self, images=images, warps=(*self.warps, warp) if warp else self.warps, clean=False)

    def move(self, boxes: Tensor) -> Tensor:
        """Where the fractional (row, box, 4) `boxes` are in this view."""
        for warp in self.warps:
            boxes = warp(boxes)
        return boxes

    def rows(self, whole: Any) -> Any:
        """This view's rows of a tensor, or of padded objects, that has a row for each image of the `whole` batch."""
        return whole if len(whole) == len(self.index) else whole[constant(tuple(self.index), self.images, torch.long)]


type Transform = Callable[[View], Iterator[View]]


def copies(view: View, transforms: Sequence[Transform]) -> Iterator[View]:
    """Every combination of the transforms' copies, made one at a time to bound memory."""
    if not transforms:
        yield view
        return
    for copy in transforms[0](view):
        yield from copies(copy, transforms[1:])


def repeat(view: View, *, times: int) -> Iterator[View]:
    """Put before a random transform, to average over several of its draws."""
    for _ in range(times):
        yield view


def scales(view: View, *, count: int = 5) -> Iterator[View]:
    """SIM (Lin et al. 2020)."""
    for i in range(count):
        yield view.showing(view.images / 2**i)


def admix(view: View, *, count: int = 3, strength: float = 0.2) -> Iterator[View]:
    """The mixing half of Admix (Wang et al. 2021); `scales` follows it."""
    if view.partners is None:
        raise InputError("admix mixes in other images of a data set, so it needs a run over one")
    for _ in range(count):
        others = torch.stack([view.partners(i, stream) for i, stream in zip(view.index, view.rng.streams)])
        yield view.showing(view.images + strength * others)


def paths(view: View) -> Iterator[View]:
    """PAM (Zhang et al. 2023), with its learned path length taken as 1."""
    yield view
    for grey in (0.0, 0.5, 1.0):
        for i in range(1, 5):
            yield view.showing(view.images / 2**i + (1 - 2**-i) * grey)


def resize_and_pad(view: View, *, chance: float = 0.5, growth: float = 1.1) -> Iterator[View]:
    """DIM (Xie et al. 2019): enlarge, pad with zeros at random, and shrink back."""
    size = np.array(view.images.shape[2:])
    outer = np.maximum((size * growth).astype(int), size + 1)
    images, placements = [], []
    for image, stream in zip(view.images.split(1), view.rng.streams):
        scale, shift = np.ones(2), np.zeros(2)
        if stream.random() < chance:
            inner = size + (stream.random() * (outer - size)).astype(int)
            before = stream.integers(outer - inner + 1)
            (top, left), (bottom, right) = before.tolist(), (outer - inner - before).tolist()
            image = F.pad(F.interpolate(image, inner.tolist(), mode="bilinear"), (left, right, top, bottom))
            image = F.interpolate(image, size.tolist(), mode="bilinear")
            scale, shift = inner / outer, before / outer
        images.append(image)
        placements.append([np.tile(values[::-1], 2).tolist() for values in (scale, shift)])

    def warp(boxes: Tensor) -> Tensor:
        scale, shift = sent(placements, boxes).split(1, 1)
        return boxes * scale + shift

    yield view.showing(torch.cat(images), warp)


def _cut(length: int, blocks: int, shuffle: bool, stream: np.random.Generator) -> np.ndarray:
    """Random strips along one axis, in their new order: rows of new start, old start and length."""
    cuts = np.sort(stream.choice(np.arange(1, length), blocks - 1, replace=False))
    starts, lengths = np.r_[0, cuts], np.diff(np.r_[0, cuts, length])
    order = stream.permutation(blocks) if shuffle else np.arange(blocks)
    return np.stack([np.cumsum(lengths[order]) - lengths[order], starts[order], lengths[order]])


def shuffle_and_rotate(view: View, *, blocks: int = 2, degrees: float = 24, shuffle: bool = True) -> Iterator[View]:
    """One copy for BSR (Wang et al. 2024), as a single resampling of the whole batch."""
    images, streams = view.images, view.rng.streams
    batch, _, height, width = images.shape
    rows, columns = (
        sent(np.stack([_cut(length, blocks, shuffle, stream) for stream in streams]), images)
        for length in (height, width)
    )
    angles = sent((2 * view.rng.numbers(blocks, blocks) - 1) * math.radians(degrees), images)

    def along(strips: Tensor, length: int, shape: tuple[int, ...]) -> list[Tensor]:
        """For each output pixel: its strip, its offset from the strip's middle, the old middle, half the length."""
        at = torch.arange(length, device=images.device) + 0.5
        strip = (at[None, :, None] > strips[:, :1]).sum(2) - 1
        new, old, extent = strips.gather(2, strip[:, None].expand(-1, 3, -1)).unbind(1)
        return [part.reshape(shape) for part in (strip, at - new - extent / 2, old + extent / 2, extent / 2)]

    row, dy, middle_y, half_y = along(rows, height, (batch, height, 1))
    column, dx, middle_x, half_x = along(columns, width, (batch, 1, width))
    cos, sin = (
        values.gather(1, row.expand(-1, -1, blocks)).gather(2, column.expand(-1, height, -1))
        for values in (angles.cos(), angles.sin())
    )
    x, y = cos * dx - sin * dy, sin * dx + cos * dy
    inside = (x.abs() <= half_x) & (y.abs() <= half_y)
    grid = torch.stack([(x + middle_x) * (2 / width) - 1, (y + middle_y) * (2 / height) - 1], -1)

    def warp(boxes: Tensor) -> Tensor:
        """A box follows the block that holds its centre, and keeps its size."""
        extent = constant((width, height), boxes)
        centres = (boxes[..., :2] + boxes[..., 2:]) / 2 * extent
        strip, offset, middle = [], [], []
        for at, (new, old, length) in zip(centres.unbind(2), (columns.unbind(1), rows.unbind(1))):
            half = length / 2
            strip.append(((at[..., None] - (old + half)[:, None]).abs() - half[:, None]).argmin(2))
            offset.append(at - (old + half).gather(1, strip[-1]))
            middle.append((new + half).gather(1, strip[-1]))
        turned = torch.complex(*offset) * torch.exp(-1j * angles.flatten(1).gather(1, strip[1] * blocks + strip[0]))
        moved = torch.view_as_real(turned) + torch.stack(middle, 2)
        return boxes + ((moved - centres) / extent).repeat(1, 1, 2)

    yield view.showing(F.grid_sample(images, grid, align_corners=False) * inside[:, None], warp)


def _separable(images: Tensor, taps: Tensor) -> Tensor:
    """A zero-padded convolution with `taps` along both axes. On chips, two banded matrix products are far faster."""

    def band(length: int) -> Tensor:
        at = torch.arange(length, device=images.device)
        return F.pad(taps, (1, 1))[(at[:, None] - at + len(taps) // 2 + 1).clamp(0, len(taps) + 1)]

    taps = sent(taps, images)
    if max(images.shape[2:]) <= 512:
        return band(images.shape[2]) @ images @ band(images.shape[3])
    kernel = torch.outer(taps, taps).expand(images.shape[1], 1, -1, -1)
    return F.conv2d(images, kernel, padding=len(taps) // 2, groups=images.shape[1])


def gaussian_smoothing(gradient: Tensor, *, side: int = 7) -> Tensor:
    """TIM (Dong et al. 2019): a Gaussian that reaches three standard deviations at the kernel's edge."""
    taps = torch.exp(-0.5 * torch.linspace(-3, 3, side) ** 2)
    return _separable(gradient, taps / taps.sum())


def lee_filter(images: Tensor, *, side: int = 7) -> Tensor:
    """Lee's speckle filter, as TBAA writes it."""
    taps = torch.ones(side)
    area = _separable(torch.ones_like(images[:1, :1]), taps)
    mean = _separable(images, taps) / area
    variance = (_separable(images.square(), taps) / area - mean.square()).clamp(min=0)
    return mean + variance / (variance + mean.square() + 1e-12) * (images - mean)


def speckle(view: View, *, chance: float = 0.5, limit: float = 1.5) -> Iterator[View]:
    """TBAA's speckle transform: filter the speckle out, and multiply fresh speckle in."""
    chosen = per_image(sent(view.rng.numbers() < chance, view.images, torch.bool))
    fresh = -torch.log1p(view.rng.uniform(view.images) * math.expm1(-limit))
    yield view.showing(torch.where(chosen, lee_filter(view.images) * fresh, view.images))


def jitter(
    view: View, *, stretch: float = 0.2, degrees: float = 20, shift: float = 0.025, gain: float = 0.5
) -> Iterator[View]:
    """A random turn, a shift by a share of the side, and a stretch of each axis and a gain of up to exp(±setting)."""
    images, draws = view.images, 2 * view.rng.numbers(6) - 1
    cos, sin = (function(draws[:, 0] * math.radians(degrees)) for function in (torch.cos, torch.sin))
    turn = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2) * torch.exp(draws[:, 1:3, None] * stretch)
    offset = draws[:, 3:5, None] * 2 * shift
    grid = F.affine_grid(sent(torch.cat([turn, offset], 2), images), list(images.shape), align_corners=False)

    def warp(boxes: Tensor) -> Tensor:
        """The box around the moved corners."""
        back, (low, high) = sent(turn.inverse().mT, boxes), (2 * boxes - 1).chunk(2, 2)
        centres, reach = ((low + high) / 2 - sent(offset.mT, boxes)) @ back, (high - low) / 2 @ back.abs()
        return (torch.cat([centres - reach, centres + reach], 2) + 1) / 2

    gains = per_image(sent(torch.exp(draws[:, 5] * gain), images))
    yield view.showing(F.grid_sample(images, grid, align_corners=False) * gains, warp)
