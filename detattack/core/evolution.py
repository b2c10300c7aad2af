"""Differential evolution (Storn and Price 1997) for a whole batch of images at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detattack.core.randomness import Randomness

type Fitness = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]
"""From genes (image, member, gene) in [0, 1] and those images' positions: each member's cost, and if it succeeds."""


@dataclass
class Evolved:
    """For each image: its best `genes`, their `cost`, whether they `solved` it, and the `queries` spent."""

    genes: Tensor
    cost: Tensor
    solved: Tensor
    queries: Tensor


def evolve(
    fitness: Fitness,
    rng: Randomness,
    *,
    genes: int,
    population: int,
    queries: int,
    crossover: float = 0.7,
    start: Callable[[Tensor], Tensor] | None = None,
    random_search: bool = False,
) -> Evolved:
    """Strategy best/1/bin. An image leaves at its first success; none costs more than `queries` evaluations.

    `start` reshapes the uniform first generation. `random_search` draws every generation afresh, as a control.
    """
    count = len(rng.streams)
    members = torch.zeros(count, population, genes)
    costs = torch.full((count, population), torch.inf)
    spent = torch.zeros(count, dtype=torch.long)
    active = list(range(count))
    winning_costs = torch.zeros(count)
    for used in range(0, queries, population):
        draws = rng[active]
        if used and not random_search:
            trials = _offspring(members[active], costs[active], draws, crossover)
        else:
            trials = draws.numbers(population, genes)
            trials = start(trials) if start else trials
        size = min(population, queries - used)
        trials = trials[:, :size]
        cost, solved = (values.cpu() for values in fitness(trials, active))
        spent[active] += size
        lowest, winner = cost.masked_fill(~solved, torch.inf).min(1)
        winning_costs[active] = lowest
        cost = cost.scatter(1, winner[:, None], torch.where(solved.any(1), -torch.inf, cost[:, 0])[:, None])
        better = cost <= costs[active, :size]
        members[active, :size] = torch.where(better[..., None], trials, members[active, :size])
        costs[active, :size] = torch.where(better, cost, costs[active, :size])
        active = [i for i, done in zip(active, solved.any(1).tolist()) if not done]
        if not active:
            break
    lowest, best = costs.min(1)
    solved = lowest == -torch.inf
    return Evolved(members[range(count), best], torch.where(solved, winning_costs, lowest), solved, spent)


def _offspring(members: Tensor, costs: Tensor, rng: Randomness, crossover: float) -> Tensor:
    count, population, genes = members.shape
    rows = torch.arange(count)[:, None]
    first, second = rng.numbers(population, population).topk(2).indices.unbind(2)
    scale = 0.5 + 0.5 * rng.numbers(population, 1)
    mutants = members[rows, costs.argmin(1, keepdim=True)] + scale * (members[rows, first] - members[rows, second])
    draws = rng.numbers(population, genes)
    crossed = (draws < crossover) | (draws == draws.amin(2, keepdim=True))  # at least one gene changes
    return torch.where(crossed, mutants.clamp(0, 1), members)
