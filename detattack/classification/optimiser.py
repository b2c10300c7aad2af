"""How a classifier's weights are updated in training: Muon for its hidden matrices, and AdamW for the rest.

On a few thousand chips, Muon (Jordan et al. 2024) needs about half of AdamW's epochs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detattack.core.devices import exact_float32

_WEIGHT_DECAY = 0.05
_LARGEST_GRADIENT = 2.0
_WARM_UP = 0.15
"""The share of the steps in which the rates rise."""
_FEWEST_STEPS = 20
"""A one-cycle schedule needs room for both of its phases."""
_NARROWEST_MATRIX = 16
_LARGEST_MATRIX = 1_000_000
"""In weights. To orthogonalise a larger one would take a CPU longer than the layer's own passes."""
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
"""Muon's odd polynomial. So many rounds of it take all but the least singular values from under 1 to about 1."""
_STEP_RMS = 0.2
"""In learning rates. That is about the size of AdamW's steps, so both rates are on one scale."""


class _Muon(torch.optim.Optimizer):
    """torch's own takes no kernels, and insists on bfloat16, which is many times slower where a CPU lacks it."""

    def __init__(self, weights: Sequence[Tensor], rate: float) -> None:
        super().__init__(weights, {"lr": rate, "momentum": 0.95})
        self._velocities = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Move each weight along its Nesterov momentum, made orthogonal."""
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        for weight, velocity in zip(group["params"], self._velocities):
            ahead = weight.grad.lerp(velocity.lerp_(weight.grad, 1 - momentum), momentum).movedim(1, -1)
            with exact_float32(weight.device):
                matrix = _orthogonal(ahead.flatten(1))
            length = rate * _STEP_RMS * math.sqrt(max(matrix.shape))
            weight.mul_(1 - rate * _WEIGHT_DECAY).sub_(matrix.reshape(ahead.shape).movedim(-1, 1), alpha=length)


def _orthogonal(matrix: Tensor) -> Tensor:
    """The `matrix` with its singular values brought near 1.

    Each round multiplies it by a polynomial in its Gram matrix. The rounds are made on that smaller matrix alone,
    which needs float32.
    """
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = nn.functional.normalize(matrix, dim=(0, 1), eps=1e-7)
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(gram.addmm(gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return torch.linalg.multi_dot([*reversed(factors), matrix])


class Optimiser:
    """Both optimisers, on a one-cycle schedule.

    Args:
        network: the model, on its device.
        rate: AdamW's peak learning rate.
        matrix_rate: Muon's.
        steps: of the whole training.
    """

    def __init__(self, network: nn.Module, rate: float, matrix_rate: float, steps: int) -> None:
        self._network = network
        *hidden, _last = (weight for weight in network.parameters() if weight.ndim > 1)
        matrices = [weight for weight in hidden if _suits_muon(weight)]
        taken = set(matrices)
        others = [weight for weight in network.parameters() if weight not in taken]
        self._optimisers = [
            torch.optim.AdamW(others, rate, weight_decay=_WEIGHT_DECAY, fused=True),
            _Muon(matrices, matrix_rate),
        ]
        self._schedules = [
            torch.optim.lr_scheduler.OneCycleLR(each, peak, max(steps, _FEWEST_STEPS), pct_start=_WARM_UP)
            for each, peak in zip(self._optimisers, (rate, matrix_rate))
        ]

    def lower(self, loss: Tensor) -> None:
        """Take one step against the gradient of a batch's `loss`."""
        self._network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), _LARGEST_GRADIENT)
        for optimiser, schedule in zip(self._optimisers, self._schedules):
            optimiser.step()
            schedule.step()


def _suits_muon(weight: Tensor) -> bool:
    """The first layer and depthwise kernels read too few channels to mix them."""
    return weight.ndim in (2, 4) and min(weight.shape[:2]) >= _NARROWEST_MATRIX and weight.numel() <= _LARGEST_MATRIX
