"""The neck of ECascade-RCNN (Lin et al. 2021). No code is public, so this is a reconstruction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import detattack.detection.adapters.mmdet  # noqa: F401  (patches the framework before anything imports it)

# isort: split
from mmdet.models.necks import FPN
from mmdet.registry import MODELS

_SQUEEZE = 16
"""How much narrower the channel attention is than its input, as in squeeze-and-excitation networks."""


class TridentAttention(nn.Module):
    """One 3x3 kernel at three dilations, then channel and spatial attention, added to the input.

    Args:
        channels: of the input and the output.
        dilations: one for each branch.
    """

    def __init__(self, channels: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.dilations = dilations
        self.shared = nn.Conv2d(channels, channels, 3)
        self.channel = nn.Sequential(
            nn.Conv2d(channels, channels // _SQUEEZE, 1), nn.ReLU(), nn.Conv2d(channels // _SQUEEZE, channels, 1)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        branches = [
            F.conv2d(x, self.shared.weight, self.shared.bias, padding=d, dilation=d).relu() for d in self.dilations
        ]
        y = torch.stack(branches).mean(0)
        y = y * self.channel(y.mean((2, 3), keepdim=True)).sigmoid()
        return x + y * self.spatial(torch.stack([y.mean(1), y.amax(1)], 1)).sigmoid()


@MODELS.register_module()
class TridentAttentionFPN(FPN):
    """A feature pyramid with `TridentAttention` on each level.

    Args:
        args: those of mmdet's `FPN`.
        dilations: one for each branch.
        kwargs: those of mmdet's `FPN`.
    """

    def __init__(self, *args: Any, dilations: tuple[int, ...] = (1, 2, 3), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.enhance = nn.ModuleList(TridentAttention(self.out_channels, dilations) for _ in range(self.num_outs))

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(block(level) for block, level in zip(self.enhance, super().forward(inputs)))
