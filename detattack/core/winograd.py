"""Wide 3×3 convolutions in float32 on a CPU, with a quarter of the multiplications (Lavin and Gray 2016).

This is Winograd's F(4×4, 3×3). A 6×6 tile of the input and the kernel are each carried to 36 points, where the
convolution is one matrix product for each point. The 36 results then give a 4×4 block of the output. It
rounds otherwise than torch's kernel, so only passes that give a gradient use it, and no prediction does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK, _TILE, _POINTS = 4, 6, 36
_NODES = 0, 1, -1, 2, -2
"""Where the polynomials are evaluated along one axis, besides infinity."""

_LEAST_CHANNELS, _LEAST_TRAINED_CHANNELS = 256, 64
"""With fewer, the transforms cost what they save. torch's gradient of a kernel is slow, so training gains sooner."""
_LEAST_SIDE, _LEAST_TRAINED_SIDE = 8, 6
"""Of a feature map. On a smaller one, too much of the blocks lies outside."""
_LEAST_PIXELS = 1000
"""Of a batch. Fewer do not pay for transforming the kernel."""
_CACHED_PIXELS = 2**13
"""A batch is taken in parts of about this many pixels, whose tiles stay in the processor's cache."""


def _evaluation(terms: int) -> Tensor:
    """(6, `terms`): from a polynomial's coefficients to its values. That at infinity is the last coefficient."""
    finite = torch.tensor(_NODES, dtype=torch.float64, device="cpu")[:, None] ** torch.arange(terms, device="cpu")
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]])


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


with torch.inference_mode(False):
    _FROM_KERNEL, _FROM_BLOCK = _on_both_axes(_evaluation(3)), _on_both_axes(_evaluation(_BLOCK))
    _FROM_TILE = _on_both_axes(_evaluation(_TILE).inverse().T)


def pays_here() -> bool:
    """Whether this processor is of the kind on which the gain was measured. With AVX-512 it is unmeasured."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def speed_up(conv: nn.Conv2d) -> None:
    """Make `conv` use this algorithm where it is faster, in place, if it is a plain 3×3 convolution on a CPU."""
    least = _LEAST_TRAINED_CHANNELS if conv.weight.requires_grad else _LEAST_CHANNELS
    if (
        type(conv) is nn.Conv2d
        and conv.weight.is_cpu
        and pays_here()
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, "zeros")
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and min(conv.in_channels, conv.out_channels) >= least
    ):
        conv.__class__ = _Winograd


class _Winograd(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        side = _LEAST_TRAINED_SIDE if weight.requires_grad else _LEAST_SIDE
        large = input.ndim == 4 and min(input.shape[2:]) >= side and input[:, 0].numel() >= _LEAST_PIXELS
        precise = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")  # bfloat16 would be noise
        if not (large and precise and input.requires_grad and torch.is_grad_enabled()):
            return super()._conv_forward(input, weight, bias)
        output = _Convolution.apply(input, weight)
        return output if bias is None else output.add_(bias[:, None, None])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps if weight.requires_grad else None, weight)
        kernel, output = _at_points(weight).mT, _empty_maps(maps, len(weight))
        for part, target in zip(_parts(maps), _parts(output)):
            _fill(target, _tiles(part) @ kernel)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """Both gradients are convolutions of the output's, so they share its tiles. Their kernels are flipped."""
        maps, weight = context.saved_tensors
        kernel, of_maps = _at_points(weight.flip(2, 3)), _empty_maps(gradient, weight.shape[1])
        of_kernel = None if maps is None else torch.zeros_like(kernel)
        for number, (part, target) in enumerate(zip(_parts(gradient), _parts(of_maps))):
            tiles = _tiles(part)
            _fill(target, tiles @ kernel)
            if of_kernel is not None:
                of_kernel.baddbmm_(tiles.mT, _blocks(_parts(maps)[number]))
        if of_kernel is None:
            return of_maps, None
        taps = (_FROM_KERNEL.T @ of_kernel.flatten(1)).flip(0)
        return of_maps, taps.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)


def _empty_maps(like: Tensor, channels: int) -> Tensor:
    shape = len(like), channels, *like.shape[2:]
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _parts(maps: Tensor) -> tuple[Tensor, ...]:
    """(image, row, column, channel) views of a batch."""
    return maps.permute(0, 2, 3, 1).split(max(_CACHED_PIXELS // maps[0, 0].numel(), 1))


def _at_points(weight: Tensor) -> Tensor:
    """(point, output channel, input channel)."""
    return (_FROM_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(_POINTS, *weight.shape[:2])


def _windows(part: Tensor, margin: int, transform: Tensor) -> Tensor:
    """(point, block, channel): the `transform` of each block of the output's grid, with a `margin` around it."""
    _, height, width, channels = part.shape
    padding, side = (0, 0, margin, margin + -width % _BLOCK, margin, margin + -height % _BLOCK), _BLOCK + 2 * margin
    windows = (F.pad(part, padding) if any(padding) else part).unfold(1, side, _BLOCK).unfold(2, side, _BLOCK)
    return (transform @ windows.permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1)).view(_POINTS, -1, channels)


def _tiles(part: Tensor) -> Tensor:
    return _windows(part, 1, _FROM_TILE)


def _blocks(part: Tensor) -> Tensor:
    return _windows(part, 0, _FROM_BLOCK)


def _fill(target: Tensor, products: Tensor) -> None:
    """Write a part of the output, from the (point, block, channel) `products`."""
    count, height, _, channels = target.shape
    blocks = (_FROM_BLOCK.T @ products.flatten(1)).view(_BLOCK, _BLOCK, count, -(-height // _BLOCK), -1, channels)
    for row in range(_BLOCK):
        for column in range(_BLOCK):
            pixels = target[:, row::_BLOCK, column::_BLOCK]
            pixels.copy_(blocks[row, column, :, : pixels.shape[1], : pixels.shape[2]])
