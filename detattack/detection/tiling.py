"""An objective over the tiles of a picture. One perturbation serves them all, and one tile's graph exists at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from detattack.core.budgets import unit_mean
from detattack.core.loop import Objective, input_gradient
from detattack.core.transforms import View
from detattack.detection.surrogate import Surrogate, Tile

_LARGEST_HALF_GRADIENT = 1e4
"""In units of its mean. Momentum adds up several, and float16 ends at 65,504."""


class _WithGradient(torch.autograd.Function):
    """Losses whose gradient with respect to `images` has been worked out already."""

    @staticmethod
    def forward(context: Any, images: Tensor, losses: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return losses.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient = vars(context).pop("gradient")  # so that no second copy of a whole frame is held
        return gradient.mul_(upstream.view(-1, 1, 1, 1).to(gradient)), None, None


def over_tiles(surrogate: Surrogate, factory: Callable[[Surrogate], Objective]) -> Objective:
    """The sum of an objective, which `factory` makes, over the surrogate's whole frame and each of its tiles."""
    whole, tiles = factory(surrogate), [(tile, factory(tile)) for tile in surrogate.tiles]

    def measured(objective: Objective, view: View, images: Tensor) -> tuple[Tensor, Tensor]:
        leaf = images.detach().requires_grad_()
        losses = objective(view.showing(leaf))
        return losses.detach(), input_gradient(losses, leaf)

    def loss(view: View) -> Tensor:
        images = view.images.detach()
        half = images.dtype == torch.float16  # whose range is too small for a raw gradient, where bfloat16's is not
        total, gradient = measured(whole, view, images.bfloat16() if half else images)
        if 0 in gradient.stride():  # a sum's gradient is one expanded value, which cannot be added to
            gradient = gradient.clone()
        for tile, objective in tiles:
            losses, part = measured(objective, _inside(view, tile), images[(..., *tile.window)].float())
            total = total + losses
            gradient[(..., *tile.window)] += part
        if half:
            gradient = unit_mean(gradient.nan_to_num_(0, 0, 0))
            gradient = gradient.clamp_(-_LARGEST_HALF_GRADIENT, _LARGEST_HALF_GRADIENT).half()
        return _WithGradient.apply(view.images, total, gradient)

    return loss


def _inside(view: View, tile: Tile) -> View:
    """The view for boxes that are fractions of a tile. Its warps move fractions of the whole picture."""
    if not view.warps:
        return view
    return replace(view, warps=(lambda boxes: tile.from_picture(view.move(tile.to_picture(boxes))),))
