"""The optimiser and its schedule, which are the same for every framework."""

import torch
from torch import nn

_BETAS = 0.9, 0.99
_WARM_UP = 20
"""In steps. Adam's first ones are of full length in every weight, before it knows which gradients are noise."""
_LARGEST_GRADIENT = 1.0
"""Its norm. A crowded picture would otherwise count for many."""
_EARLY_LAYERS, _EARLY_RATE = 7, 8
"""The first convolutions decide how much of a faint pattern gets in at all, and learn this many times faster."""


def optimiser_for(network: nn.Module) -> torch.optim.Optimizer:
    """Adam on the weights that learn. There is no weight decay, which would pull them away from the original's.

    Args:
        network: the detector, on its device.
    """
    learning = [weight for weight in network.parameters() if weight.requires_grad]
    kernels = [position for position, weight in enumerate(learning) if weight.ndim == 4]
    first_late = kernels[_EARLY_LAYERS] if len(kernels) > 2 * _EARLY_LAYERS else 0
    groups = [{"params": learning[:first_late], "pace": _EARLY_RATE}, {"params": learning[first_late:], "pace": 1}]
    return torch.optim.Adam([group for group in groups if group["params"]], betas=_BETAS)


def set_rate(optimiser: torch.optim.Optimizer, rate: float, step: int, progress: float) -> None:
    """Get ready for a step: clip the gradient, and set the learning rate, which falls in a straight line to zero.

    Args:
        optimiser: from `optimiser_for`.
        rate: at the start.
        step: how many have been taken.
        progress: the share of the training that is done.
    """
    nn.utils.clip_grad_norm_(
        [weight for group in optimiser.param_groups for weight in group["params"]], _LARGEST_GRADIENT
    )
    for group in optimiser.param_groups:
        group["lr"] = rate * group["pace"] * min((step + 1) / _WARM_UP, 1) * (1 - progress)


def keep_statistics(network: nn.Module) -> None:
    """Hold every BatchNorm in evaluation mode, whoever asks the `network` to train.

    A few pictures give poor statistics, and the attack that is trained against would meet another network than the
    one that learns from it.
    """
    for norm in network.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            vars(norm.eval())["train"] = lambda mode=True, norm=norm: norm
