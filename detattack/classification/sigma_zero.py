"""σ-zero (Cinà et al. 2025): gradient descent on the margin and on a smooth count of the changed pixels."""

import math

import torch
from torch import Tensor

from detattack.classification.job import ChipJob
from detattack.core.budgets import L2, confine, unit_max
from detattack.core.loop import Perturbed, gradients_on, input_gradient
from detattack.core.pixels import per_image, straight_through

_SIGMA = 1e-3
"""The squared change at which a pixel counts as half changed."""
_FIRST_THRESHOLD = 0.3
"""Smaller changes are undone after each step."""
_THRESHOLD_RATE = 0.01
"""Times the step length: how far the threshold rises while a chip is fooled, and falls while it is not."""
_LAST_RATE = 0.1
"""The step length falls on a cosine from 1 to this."""


def _sizes(change: Tensor) -> Tensor:
    """How far each pixel moves. A pixel counts once, however many of its channels do."""
    return change.abs().amax(1, keepdim=True)


def _largest(change: Tensor, count: int) -> Tensor:
    """Each image's `change` on its `count` most changed pixels alone."""
    sizes = _sizes(change)
    chosen = sizes.flatten(1).topk(count, sorted=False).indices
    return change * torch.zeros_like(sizes).flatten(1).scatter(1, chosen, 1).view(sizes.shape)


@gradients_on()
def sigma_zero(job: ChipJob) -> Perturbed:
    """Keep the sparsest 8-bit image that succeeds or, where none does, the last. Then cut it to the pixel budget.

    Changes are in units of the furthest that a pixel may move, so that the constants hold under `--eps` too.
    """
    clean, everyone, steps = job.clean, job.everyone, job.recipe.steps
    reach, area = min(job.budget.eps, 1), clean[0, 0].numel()
    if reach == 0:
        return job.result(clean)
    low, high = (-clean / reach).clamp(min=-1), ((1 - clean) / reach).clamp(max=1)
    change = torch.zeros_like(clean)
    optimiser = torch.optim.Adam([change])
    threshold = clean.new_full((len(clean),), _FIRST_THRESHOLD)
    best, fewest = clean, clean.new_full((len(clean),), torch.inf)
    for step in range(steps):
        leaf = change.detach().requires_grad_()
        energy, scale = leaf.square().sum(1), clean.new_full((), reach)
        if isinstance(job.budget, L2):  # the pixels compete for it, which the gradient must see
            scale = job.budget.eps * per_image(energy.sum((1, 2))).clamp(min=(job.budget.eps / reach) ** 2).rsqrt()
        images = clean + scale * leaf
        saved = confine(images.detach(), clean, job.budget)
        logits = job.query(straight_through(images, saved), everyone)
        margin, fooled = job.resistance(logits, everyone, hard=True), job.fooled(logits, everyone)
        pixels = torch.where(fooled, (saved != clean).any(1).sum((1, 2)), torch.inf)
        best, fewest = torch.where(per_image(pixels <= fewest), saved, best), torch.minimum(pixels, fewest)

        loss = margin * ~fooled + (energy / (energy + _SIGMA)).mean((1, 2))
        change.grad = unit_max(input_gradient(loss, leaf).nan_to_num(0, 0, 0))
        rate = _LAST_RATE + (1 - _LAST_RATE) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        threshold = (threshold + _THRESHOLD_RATE * rate * (2 * fooled - 1)).clamp(0, 1)
        change.clamp_(low, high).mul_(_sizes(change) >= per_image(threshold))
    return job.result(clean + _largest(best - clean, min(job.pixel_budget, area)), gradients=[steps] * len(clean))
