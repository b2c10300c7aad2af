"""The one gradient loop: objective × input transform × update rule × budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from detattack.core.budgets import Budget, Linf
from detattack.core.pixels import per_image
from detattack.core.randomness import Randomness
from detattack.core.recipes import Recipe
from detattack.core.rules import State
from detattack.core.transforms import Partners, View, copies

Objective = Callable[[View], Tensor]
"""One loss for each image of the view. The loop lowers it."""

Stop = Callable[[Tensor, Tensor], Tensor]
"""Which images are finished, from the current images and their losses."""


@dataclass
class Perturbed:
    """Attacked images in whole grey levels, and figures with one entry for each image."""

    images: Tensor
    notes: dict[str, list] = field(default_factory=dict)


@contextmanager
def gradients_on() -> Iterator[None]:
    """Undo a caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@gradients_on()
def descend(
    clean: Tensor,
    objective: Objective,
    recipe: Recipe,
    budget: Budget,
    rng: Randomness,
    *,
    mask: Tensor | None = None,
    stop: Stop | None = None,
    partners: Partners | None = None,
) -> Perturbed:
    """Lower `objective` within `budget` of `clean`, changing pixels only where the boolean `mask` is set.

    An image that meets `stop` stays as it is and costs no more passes. Without `stop`, no step waits for the device.
    """
    clean = clean.clone() if clean.is_inference() else clean.detach()
    everyone = list(range(len(clean)))
    active = everyone
    losses = clean.new_zeros(len(clean))
    passes = [0] * len(clean)
    felt = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)

    def gradient(point: Tensor) -> Tensor:
        whole = len(active) == len(clean)
        leaf = (point if whole else point[active]).detach().requires_grad_()
        total, values = None, []
        for view in copies(View(leaf, active, rng[active], partners=partners), recipe.transforms):
            loss = objective(view)
            part = _input_gradient(loss, leaf, shared=len(recipe.transforms) > 1)
            total = part if total is None else total + part
            values.append(loss.detach())
            del loss, view  # frees this copy's graph before the next one is built
        assert total is not None
        losses[slice(None) if whole else active] = torch.stack(values).mean(0)
        for i in active:
            passes[i] += len(values)
        total = total.nan_to_num(0, 0, 0)
        if not whole:
            total = torch.zeros_like(point).index_copy_(0, torch.tensor(active, device=point.device), total)
        if recipe.smoothing:
            total = recipe.smoothing(total)
        return total if mask is None else total * mask

    project = budget.around(clean)
    x = clean
    if recipe.random_start:
        x = project(clean + budget.sample(clean, rng) * (1 if mask is None else mask))
    state = State(x, 0.0, gradient, budget, rng)
    directions = recipe.rule(state)
    rounded = recipe.rounded and isinstance(budget, Linf)  # L2 rounding sorts every pixel: too slow for each step
    steps = recipe.steps if budget.eps > 0 else 0
    for step in range(steps):
        state.x = budget.rounded(x, clean) if rounded else x
        state.alpha = recipe.schedule(step, steps, budget.eps)
        move = (recipe.normalise or budget.steepest)(next(directions))
        if step == 0:
            felt = move.abs().amax((1, 2, 3)) > 0
        if stop:
            finished = stop(state.x, losses).tolist()
            active = [i for i in active if not finished[i]]
            if not active:
                break
            move = move * per_image(move.new_tensor([i in active for i in everyone]))
        x = project(torch.add(x, move, alpha=-state.alpha))
    # With no loss there was nothing to attack. A loss without a gradient is the sign of a masked one.
    flat = ~felt & (losses != 0)
    return Perturbed(budget.rounded(x, clean), {"gradients": passes, "zero_gradient": flat.tolist()})


def _input_gradient(loss: Tensor, leaf: Tensor, *, shared: bool) -> Tensor:
    """`shared`: the copies of a later transform hang on the graph of an earlier one, which must outlive this call."""
    found = None
    if loss.requires_grad:
        (found,) = torch.autograd.grad(loss.sum(), leaf, retain_graph=shared, allow_unused=True)
    return torch.zeros_like(leaf) if found is None else found
