"""A network's first convolution, which reads the image: a faster gradient on a CPU, and the way into bfloat16.

torch's kernels work on 16 channels at a time, so the gradient of an image keeps only one or three lanes busy. Here the
pixels of a block are the channels of one ordinary convolution, which gives the same sums.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCKS = {1: 4, 3: 2}
"""For a grey and a colour image, the side of a block whose values about fill the lanes."""


def speed_up(conv: nn.Conv2d) -> None:
    """Give a frozen `conv` the faster gradient, in place, if it is a plain, square convolution of an image."""
    if (
        type(conv) is nn.Conv2d
        and conv.weight.is_cpu
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
        and conv.in_channels in _BLOCKS
        and _BLOCKS[conv.in_channels] % conv.stride[0] == 0
    ):
        conv.__class__ = _Stem


def to_bfloat16(network: nn.Module, first: nn.Conv2d) -> None:
    """Convert a `network` in place, but for its `first` convolution: bfloat16 cannot tell close grey levels apart."""
    kept = {name: weight.data for name, weight in first.named_parameters()}
    network.bfloat16()
    for name, weight in first.named_parameters():
        weight.data = kept[name]
    if isinstance(first, _Stem):
        first.gives = torch.bfloat16
    else:
        first.register_forward_hook(lambda conv, inputs, output: output.bfloat16())


class _Stem(nn.Conv2d):
    gives = torch.float32

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.ndim != 4 or weight.requires_grad:
            return super()._conv_forward(input, weight, bias).to(self.gives)
        return _Convolution.apply(input, weight, bias, self)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, conv: _Stem) -> Tensor:
        context.settings = weight, conv.stride[0], conv.padding[0], images.shape[2:]
        return F.conv2d(images, weight, bias, conv.stride, conv.padding).to(conv.gives)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple:
        return _gradient_in_blocks(gradient, *context.settings).float(), None, None, None


def _gradient_in_blocks(gradient: Tensor, weight: Tensor, stride: int, padding: int, size: torch.Size) -> Tensor:
    """The gradient of a convolution's input of `size`, from the `gradient` of its output."""
    side, block = weight.shape[2], _BLOCKS[weight.shape[1]]
    step = block // stride
    # Pixel p of a block is read by the outputs q around it, through the tap p + padding - stride * q.
    first, last = -((side - 1 - padding) // stride), (block - 1 + padding) // stride
    taps = torch.arange(block)[:, None] + padding - stride * torch.arange(first, last + 1)
    taps = taps.masked_fill((taps < 0) | (taps >= side), side)
    kernel = F.pad(weight.to(gradient), (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[None, :, None, :]]
    kernel = kernel.flatten(1, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    below, right = (
        (-(-length // block) - 1) * step + last + 1 - found for length, found in zip(size, gradient.shape[2:])
    )
    blocks = F.conv2d(F.pad(gradient, (-first, right, -first, below)), kernel, stride=step)
    return F.pixel_shuffle(blocks, block)[:, :, : size[0], : size[1]]
