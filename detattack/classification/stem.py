"""A faster gradient through the convolution that reads a grey image, on a CPU.

torch's kernels work on 16 channels at a time, so the gradient of a grey image keeps one lane in 16 busy. Here the
pixels of a block are the channels of one ordinary convolution, which gives the same sums.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK = 4
"""The side of a block. Its 16 pixels fill the lanes."""


def _gradient_in_blocks(gradient: Tensor, weight: Tensor, stride: int, padding: int, size: torch.Size) -> Tensor:
    """The gradient of a convolution's input of `size`, from the `gradient` of its output."""
    side, step = weight.shape[2], _BLOCK // stride
    # Pixel p of a block is read by the outputs q around it, through the tap p + padding - stride * q.
    first, last = -((side - 1 - padding) // stride), (_BLOCK - 1 + padding) // stride
    taps = torch.arange(_BLOCK)[:, None] + padding - stride * torch.arange(first, last + 1)
    taps = taps.masked_fill((taps < 0) | (taps >= side), side)
    kernel = F.pad(weight.to(gradient), (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[None, :, None, :]]
    kernel = kernel.flatten(1, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    below, right = (
        (-(-length // _BLOCK) - 1) * step + last + 1 - found for length, found in zip(size, gradient.shape[2:])
    )
    blocks = F.conv2d(F.pad(gradient, (-first, right, -first, below)), kernel, stride=step)
    return F.pixel_shuffle(blocks, _BLOCK)[:, :, : size[0], : size[1]]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        ctx.settings = weight, stride, padding, images.shape[2:]
        return F.conv2d(images, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return _gradient_in_blocks(gradient, *ctx.settings), None, None, None, None


class _Stem(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.ndim != 4:
            return super()._conv_forward(input, weight, bias)
        return _Convolution.apply(input, weight, bias, self.stride[0], self.padding[0])


def speed_up_stem(network: nn.Module) -> None:
    """Give the faster gradient to each plain, square convolution of one channel in a frozen `network`, in place.

    On colour images it gains nothing in most networks.
    """
    for conv in network.modules():
        if (
            type(conv) is nn.Conv2d
            and conv.weight.is_cpu
            and conv.in_channels == 1
            and (conv.dilation, conv.padding_mode) == ((1, 1), "zeros")
            and all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
            and _BLOCK % conv.stride[0] == 0
        ):
            conv.__class__ = _Stem
