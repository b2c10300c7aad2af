"""Differential evolution over whatever an attack draws on a chip."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detattack.classification.classifier import BATCH_PIXELS
from detattack.classification.job import ChipJob
from detattack.core.budgets import confine
from detattack.core.evolution import Evolved, evolve

type Painter = Callable[[Tensor, int], Tensor]
"""From (member, gene) values and a chip's position, the members' images."""

USUAL_QUERIES = 2000


def search(job: ChipJob, paint: Painter, owners: list[int], **settings: Any) -> tuple[Tensor, Evolved]:
    """The best image for each of the chips at `owners`. Every member is judged as its 8-bit file would be."""

    def images(genes: Tensor, chips: list[int]) -> Tensor:
        painted = (paint(members.to(job.clean.device), i) for members, i in zip(genes, chips))
        return torch.stack([confine(members, job.clean[i : i + 1], job.budget) for members, i in zip(painted, chips)])

    def fitness(genes: Tensor, active: list[int]) -> tuple[Tensor, Tensor]:
        step = max(BATCH_PIXELS // (genes.shape[1] * job.clean[0, 0].numel()), 1)
        groups = ([owners[i] for i in active[start : start + step]] for start in range(0, len(active), step))
        costs, solved = zip(*(job.judge(images(part, chips), chips) for part, chips in zip(genes.split(step), groups)))
        return torch.cat(costs), torch.cat(solved)

    evolved = evolve(fitness, job.rng[owners], **settings)
    return images(evolved.genes[:, None], owners)[:, 0], evolved
