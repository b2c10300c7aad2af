"""Attacks that change few pixels: JSMA, DE-JSMA and OnePixel."""

from collections.abc import Callable

import torch
from torch import Tensor

from detattack.classification.job import ChipJob
from detattack.classification.search import USUAL_QUERIES, search
from detattack.core.budgets import confine
from detattack.core.loop import Perturbed

type Round = Callable[[Tensor, list[int], Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor | int]]
"""From images, their positions, two gradients, the free pixels and how many may be taken: new images, the pixels
that were taken, and the queries spent."""


def _greedy(job: ChipJob, play: Round, per_round: int) -> Perturbed:
    """Take pixels until the chip is fooled or its budget is spent.

    `helps` is the gradient of the pivot class's logit and `rest` that of all the others', both signed so that
    a useful change goes along the first and against the second. No feature-by-feature matrix is built.
    """
    images, active = job.clean.clone(), job.everyone
    free = torch.ones_like(images[:, 0], dtype=torch.bool).flatten(1)
    queries = torch.zeros(len(images), dtype=torch.long)
    budget = min(job.pixel_budget, free.shape[1])
    for taken in range(0, budget, per_round):
        leaf = images[active].requires_grad_()
        logits = job.query(leaf, active)
        queries[active] += 1
        going = ~job.fooled(logits, active)
        if not going.any():
            break
        pivot = logits.gather(1, job.pivots(active)[:, None]).sum()
        sign = -1 if job.target is None else 1
        helps, rest = (
            sign * torch.autograd.grad(total, leaf, retain_graph=True)[0][going].flatten(2)
            for total in (pivot, logits.sum() - pivot)
        )
        active = [i for i, goes in zip(active, going.tolist()) if goes]
        images[active], pixels, spent = play(
            images[active], active, helps, rest, free[active], min(per_round, budget - taken)
        )
        free[active] = free[active].scatter(1, pixels, False)
        queries[active] += spent
    return job.result(images, queries=queries.tolist())


def _with_values(images: Tensor, pixels: Tensor, values: Tensor) -> Tensor:
    """`images` with (image, channel, k) `values` at the (image, k) flat positions `pixels`."""
    return images.flatten(2).scatter(2, pixels[:, None].expand_as(values), values).view(images.shape)


def jsma(job: ChipJob) -> Perturbed:
    """Papernot et al. 2016: raise one pixel at a time to full scale."""

    def play(images: Tensor, owners: list[int], helps: Tensor, rest: Tensor, free: Tensor, count: int) -> tuple:
        a, b = helps.sum(1), rest.sum(1)
        usable = free & (images.flatten(2).amin(1) < 1)
        pixels = ((a * -b) * ((a > 0) & (b < 0))).masked_fill(~usable, -1).topk(count).indices
        raised = _with_values(images, pixels, images.new_ones(len(images), images.shape[1], count))
        return confine(raised, job.clean[owners], job.budget), pixels, 0

    return _greedy(job, play, 1)


def de_jsma(job: ChipJob) -> Perturbed:
    """Jin, Li and Pan 2023: saliency picks five pixels at a time, and three generations of DE choose their values."""

    def play(images: Tensor, owners: list[int], helps: Tensor, rest: Tensor, free: Tensor, count: int) -> tuple:
        # A pixel is worth only as much as it has room to move the useful way.
        room = torch.where(helps > 0, 1 - images.flatten(2), images.flatten(2))
        pixels = ((-helps * rest).relu() * room.square()).sum(1).masked_fill(~free, -1).topk(count).indices
        rows = {chip: row for row, chip in enumerate(owners)}
        suggested = (helps.gather(2, pixels[:, None].expand(-1, helps.shape[1], -1)) > 0).flatten(1).cpu()

        def paint(genes: Tensor, chip: int) -> Tensor:
            row, members = rows[chip], len(genes)
            return _with_values(
                images[row].expand(members, -1, -1, -1), pixels[row].expand(members, -1), genes.view(members, -1, count)
            )

        def start(genes: Tensor) -> Tensor:
            genes[:, 0] = suggested
            return genes

        best, evolved = search(job, paint, owners, genes=suggested.shape[1], population=8, queries=4 * 8, start=start)
        return best, pixels, evolved.queries

    return _greedy(job, play, 5)


def one_pixel(job: ChipJob) -> Perturbed:
    """Su et al. 2019: DE over the places and values of `pixels` pixels, one by default."""
    _, channels, height, width = job.clean.shape
    count = job.settings.pixels or 1

    def paint(genes: Tensor, chip: int) -> Tensor:
        genes = genes.view(len(genes), 2 + channels, count)
        row, column = ((genes[:, axis] * (length - 1)).round().long() for axis, length in enumerate((height, width)))
        return _with_values(job.clean[chip].expand(len(genes), -1, -1, -1), row * width + column, genes[:, 2:])

    queries = job.settings.queries or USUAL_QUERIES
    best, evolved = search(job, paint, job.everyone, genes=(2 + channels) * count, population=50, queries=queries)
    return job.result(best, queries=evolved.queries.tolist())
