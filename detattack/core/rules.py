"""Update rules. Each is a generator that yields the direction of rising loss for one step after another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from detattack.core.budgets import Budget, unit_mean
from detattack.core.randomness import Randomness


@dataclass
class State:
    """What a rule may read. The loop updates `x` and `alpha` before it asks for the next direction.

    Args:
        x: the present images.
        alpha: the length of the coming step.
        gradient: gives the objective's gradient at any images.
        budget: how far the images may move.
        rng: a random stream for each image.
    """

    x: Tensor
    alpha: float
    gradient: Callable[[Tensor], Tensor]
    budget: Budget
    rng: Randomness


type Rule = Callable[[State], Iterator[Tensor]]


def plain(state: State) -> Iterator[Tensor]:
    """The gradient itself, as in PGD."""
    while True:
        yield state.gradient(state.x)


def momentum(state: State, *, decay: float = 1.0, look_ahead: bool = False) -> Iterator[Tensor]:
    """MI-FGSM (Dong et al. 2018), or NI-FGSM (Lin et al. 2020) with `look_ahead`."""
    velocity = torch.zeros_like(state.x)
    while True:
        point = state.x - state.alpha * decay * velocity if look_ahead else state.x
        velocity = unit_mean(state.gradient(point)).add_(velocity, alpha=decay)
        yield velocity


def variance_tuned(state: State, *, draws: int = 20, reach: float = 1.5) -> Iterator[Tensor]:
    """VMI-FGSM (Wang and He 2021)."""
    velocity = variance = torch.zeros_like(state.x)
    while True:
        point = state.x
        gradient = state.gradient(point)
        velocity = velocity + unit_mean(gradient + variance)
        yield velocity
        nearby = (state.gradient(point + reach * state.budget.sample(point, state.rng)) for _ in range(draws))
        variance = sum(nearby) / draws - gradient


def adam(state: State, *, nesterov: bool = False) -> Iterator[Tensor]:
    """Adam. With `nesterov` it is Nadam on the normalised gradient, our reconstruction of NAM."""
    first = second = torch.zeros_like(state.x)
    for t in count(1):
        gradient = state.gradient(state.x)
        if nesterov:
            gradient = unit_mean(gradient)
        first = first.lerp(gradient, 0.1)
        second = second.lerp(gradient.square(), 0.001)
        numerator = first.lerp(gradient, 0.1) if nesterov else first
        yield numerator / (1 - 0.9**t) / ((second / (1 - 0.999**t)).sqrt() + 1e-8)


def tbaa(state: State, *, abn: bool = True, qhm: bool = True) -> Iterator[Tensor]:
    """TBAA (Wan et al. 2024): an AdaBelief-Nesterov look-ahead and quasi-hyperbolic momentum, as its equation 12.

    Without `qhm` the history is MI-FGSM's plain sum, as in the paper's ablation.
    """
    beta, beta1, beta2, nu, zeta = 0.999, 0.99, 0.999, 0.7, 1e-8
    history = mean = belief = torch.zeros_like(state.x)
    for t in count(1):
        point = state.x
        if abn:
            mean = mean.lerp(history, 1 - beta1)
            belief = belief.lerp((history - mean).square(), 1 - beta2)
            point = point - state.alpha * mean / (1 - beta1**t) / ((belief + zeta) / (1 - beta2**t) + zeta).sqrt()
        gradient = unit_mean(state.gradient(point))
        history = history.lerp(gradient, 1 - beta) if qhm else history + gradient
        yield gradient.lerp(history, nu) if qhm else history
