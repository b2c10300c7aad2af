"""The one gradient loop: objective × input transform × update rule × budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from detattack.core.budgets import Budget, Linf
from detattack.core.devices import constant
from detattack.core.pixels import per_image
from detattack.core.randomness import Randomness
from detattack.core.recipes import Recipe
from detattack.core.rules import State
from detattack.core.transforms import Partners, View, copies

type Objective = Callable[[View], Tensor]
"""One loss for each image of the view. The loop lowers it."""

type Stop = Callable[[Tensor, Tensor], Tensor]
"""Which images are finished, from the current images and their losses."""

_STEPS_BETWEEN_WAITS = 8
"""On a GPU, the host asks only this often which images are finished. Until then they are held still."""


@dataclass
class Perturbed:
    """An attack's result.

    Args:
        images: the attacked batch, in whole grey levels.
        notes: figures for `per_image.json`, each with one entry for each image.
        stalled: for each image, whether the loop found no gradient to follow.
    """

    images: Tensor
    notes: dict[str, list] = field(default_factory=dict)
    stalled: list[bool] | None = None

    def records(self) -> list[dict[str, Any]]:
        """The notes, image by image."""
        return [{key: values[row] for key, values in self.notes.items()} for row in range(len(self.images))]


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
    keep_best: bool = False,
    partners: Partners | None = None,
    start: Tensor | None = None,
) -> Perturbed:
    """Lower an objective by projected gradient steps.

    Args:
        clean: the batch, in [0, 1] and whole grey levels.
        objective: gives one loss for each image of a view.
        recipe: the update rule, transforms and steps.
        budget: how far an image may move from `clean`.
        rng: a random stream for each image.
        mask: true where pixels may change.
        stop: says which images are finished. They stay as they are, and cost no more passes.
        keep_best: return each image as it was when its loss was lowest, and not as the last step left it.
        partners: draws other images, for transforms that mix them in.
        start: images to go on from. Their change is stretched to the budget, and the first step is left out of the
            schedule, since it would undo it.
    """
    clean = clean.clone() if clean.is_inference() else clean.detach()
    active = list(range(len(clean)))
    losses = clean.new_zeros(len(clean), dtype=torch.float32)
    passes = [0] * len(clean)
    has_gradient = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
    finished = torch.zeros_like(has_gradient)

    def rows() -> Tensor | slice:
        return slice(None) if len(active) == len(clean) else constant(tuple(active), clean, torch.long)

    def views(images: Tensor, *, is_clean: bool = False) -> Iterator[View]:
        return copies(View(images, active, rng[active], partners=partners, clean=is_clean), recipe.transforms)

    def gradient(point: Tensor) -> Tensor:
        leaf = point[rows()].detach().requires_grad_()
        total, values = None, []
        for view in views(leaf, is_clean=point is clean):
            loss = objective(view)
            part = input_gradient(loss, leaf, shared=len(recipe.transforms) > 1)
            total = part if total is None else total + part
            values.append(loss.detach())
            del loss, view  # frees this copy's graph before the next one is built
        assert total is not None
        losses[rows()] = torch.stack(values).mean(0)
        for i in active:
            passes[i] += len(values)
        del part
        total = total.nan_to_num(0, 0, 0)
        if isinstance(index := rows(), Tensor):
            total = torch.zeros_like(point).index_copy_(0, index, total)
        if recipe.smoothing:
            total = recipe.smoothing(total)
        return total if mask is None else total * mask

    project = budget.around(clean)
    x = clean
    if start is not None:
        x = project(clean + budget.stretched(start - clean))
    elif recipe.random_start:
        noise = budget.sample(clean, rng) * min(recipe.start_radius / (budget.eps or 1), 1)
        x = project(clean + (noise if mask is None else noise * mask))
    state = State(x, 0.0, gradient, budget, rng)
    directions = recipe.rule(state)
    rounded = recipe.rounded and isinstance(budget, Linf)  # L2 rounding is too slow for each step
    schedule = recipe.schedule if isinstance(budget, Linf) else recipe.l2_schedule or recipe.schedule
    steps = recipe.steps if budget.eps > 0 else 0
    best, lowest = x, torch.full_like(losses, torch.inf)
    for step in range(steps):
        state.x = budget.rounded(x, clean) if rounded and x is not clean else x
        state.alpha = schedule(step + (start is not None), steps + (start is not None), budget.eps)
        move = (recipe.normalise or budget.steepest)(next(directions))
        if step == 0:
            has_gradient = (move.amax((1, 2, 3)) > 0) | (move.amin((1, 2, 3)) < 0)
        elif keep_best:  # the start does not count: an attack that gains nothing must not pass for one not made
            best, lowest = torch.where(per_image(losses <= lowest), x, best), losses.minimum(lowest)
        if stop:
            finished = finished | stop(state.x, losses)
            if clean.device.type == "cpu" or (step + 1) % _STEPS_BETWEEN_WAITS == 0:
                active = [i for i, done in enumerate(finished.tolist()) if not done]
            if not active:
                break
            move = move * per_image(~finished)
        x = torch.add(x, move, alpha=-state.alpha)
        del move  # each copy of a large frame counts
        x = project(x)
    if keep_best and steps > 1:
        if active:  # whose last step no pass has seen
            with torch.no_grad():
                last = [objective(view) for view in views((budget.rounded(x, clean) if rounded else x)[rows()])]
            losses[rows()] = torch.stack(last).mean(0)
        x = torch.where(per_image(losses <= lowest), x, best)
    # With no loss there was nothing to attack. A loss without a gradient is the sign of a masked one.
    notes: dict[str, list] = {"gradients": passes, "zero_gradient": (~has_gradient & (losses != 0)).tolist()}
    return Perturbed(budget.rounded(x, clean), notes, (~has_gradient).tolist())


def input_gradient(loss: Tensor, leaf: Tensor, *, shared: bool = False) -> Tensor:
    """The gradient of the summed `loss` with respect to `leaf`, or zeros where it has none.

    With `shared` the graph outlives this call, since the copies of a later transform hang on that of an earlier one.
    """
    found = None
    if loss.requires_grad:
        (found,) = torch.autograd.grad(loss.sum(), leaf, retain_graph=shared, allow_unused=True)
    return torch.zeros_like(leaf) if found is None else found
