"""Attacks that seek the smallest change: DeepFool, SparseFool and C&W L2. Each stops on the 8-bit image."""

import torch
from torch import Tensor

from detattack.classification.job import ChipJob
from detattack.core import rules
from detattack.core.budgets import Unbounded, confine, l2_norm
from detattack.core.loop import Perturbed, descend
from detattack.core.pixels import per_image, straight_through
from detattack.core.recipes import Recipe, constant
from detattack.core.transforms import View


def _nearest_boundary(job: ChipJob, images: Tensor, owners: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Which images are fooled; and the normal and logit gap of the nearest linearised boundary, among ten classes."""
    leaf = images.detach().requires_grad_()
    logits = job.query(leaf, owners)
    if job.target is None:
        gaps = logits.gather(1, job.labels[owners, None]) - logits
        rivals = gaps.detach().scatter(1, job.labels[owners, None], torch.inf)
        gaps = gaps.gather(1, rivals.topk(min(9, logits.shape[1] - 1), largest=False).indices)
    else:
        gaps = job.resistance(logits, owners, hard=True)[:, None]
    normals = torch.stack([-torch.autograd.grad(gap.sum(), leaf, retain_graph=True)[0] for gap in gaps.T], 1)
    gaps = gaps.detach().abs() + 2e-3
    nearest = (gaps / normals.flatten(2).norm(dim=2)).argmin(1)
    rows = torch.arange(len(images))
    return job.fooled(logits, owners), normals[rows, nearest], gaps[rows, nearest]


def _cross(job: ChipJob, start: Tensor, owners: list[int], steps: int, *, saved: bool) -> tuple[Tensor, Tensor]:
    """DeepFool from `start`: the images just past the boundary, and the boundary's normal there."""
    images, change, normals = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    rows = torch.arange(len(start), device=start.device)
    for _ in range(steps):
        fooled, normal, gap = _nearest_boundary(job, images[rows], [owners[row] for row in rows.tolist()])
        rows, normal, gap = rows[~fooled], normal[~fooled], gap[~fooled]
        if not len(rows):
            break
        normals[rows] = normal
        change[rows] += per_image(gap) * normal / l2_norm(normal).square().clamp(min=1e-20)
        moved = start[rows] + 1.02 * change[rows]
        images[rows] = confine(moved, start[rows], job.budget) if saved else moved
    return images, normals


def deepfool(job: ChipJob) -> Perturbed:
    """Moosavi-Dezfooli et al. 2016, with an overshoot of 0.02."""
    return job.result(_cross(job, job.clean, job.everyone, job.recipe.steps, saved=True)[0])


def sparsefool(job: ChipJob) -> Perturbed:
    """Modas et al. 2019: saturate the values that weigh most in the normal, to three times the boundary's distance."""
    images, active = job.clean.clone(), job.everyone
    for _ in range(job.recipe.steps):
        going = ~job.fooled(job.query(images[active], active), active)
        if not (active := [i for i, goes in zip(active, going.tolist()) if goes]):
            break
        current = images[active]
        beyond, normal = _cross(job, current, active, 50, saved=False)
        needed = 3 * (normal * (beyond - current)).sum((1, 2, 3))
        room = (job.budget.around(job.clean[active])((normal > 0).float()) - current).flatten(1)
        order = normal.flatten(1).abs().argsort(1, descending=True)
        gains = (normal.flatten(1) * room).gather(1, order)
        shares = ((needed[:, None] - gains.cumsum(1) + gains) / gains.clamp(min=1e-20)).clamp(0, 1) * (gains > 0)
        change = torch.zeros_like(room).scatter_(1, order, shares) * room
        images[active] = confine(current + change.view(current.shape), job.clean[active], job.budget)
    return job.result(images)


def carlini_wagner(job: ChipJob) -> Perturbed:
    """Carlini and Wagner 2017: Adam in tanh space, in six rounds of a binary search on the weight c."""
    clean, everyone = job.clean, job.everyone
    best, shortest = clean.clone(), clean.new_full((len(clean),), torch.inf)
    weight, low, high = (clean.new_full((len(clean),), value) for value in (0.1, 0, torch.inf))
    succeeded = torch.zeros_like(weight, dtype=torch.bool)

    def loss(view: View) -> Tensor:
        images = (view.images.tanh() + 1) / 2
        saved = confine(images.detach(), clean, job.budget)
        logits = job.query(straight_through(images, saved), everyone)
        fooled, length = job.fooled(logits.detach(), everyone), l2_norm(saved - clean).flatten()
        better = fooled & (length < shortest)
        best.copy_(torch.where(per_image(better), saved, best))
        shortest.copy_(torch.where(better, length, shortest))
        succeeded.logical_or_(fooled)
        return (images - clean).square().sum((1, 2, 3)) + weight * job.resistance(logits, everyone, hard=True).clamp(
            min=-0.01
        )

    recipe = Recipe(rule=rules.adam, schedule=constant(0.01), steps=job.recipe.steps, normalise=lambda step: step)
    for _ in range(6):
        succeeded.zero_()
        descend(torch.atanh((2 * clean - 1) * 0.999), loss, recipe, Unbounded(), job.rng)
        low, high = torch.where(succeeded, low, weight), torch.where(succeeded, weight, high)
        weight = torch.where(high.isfinite(), (low + high) / 2, 10 * weight)
    return job.result(best, gradients=[6 * recipe.steps] * len(clean))
