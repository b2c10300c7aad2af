"""The image filters behind the built-in defences, each with a smooth model of itself for the gradient.

Passing the gradient straight through such a filter is not enough. A detector that reduces its input reads isolated
pixels, so that gradient asks for isolated changes, which are exactly what the filters erase. A model tells the attack
which changes survive.
"""

import io
import math
from functools import cache, reduce

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from detattack.core.devices import sent
from detattack.core.pixels import straight_through, to_pictures, to_tensor

JPEG_QUALITY = 75
_BLOCK = 8
_REACH = 4.0
"""How far, in grey levels, a few steps move a DCT coefficient. It sets how far off a rounding edge is still felt."""
_MEDIAN_REACH = 8 / 255
"""The same for a neighbour that could become the median."""

_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def jpeg(images: Tensor, quality: int = JPEG_QUALITY) -> Tensor:
    """The batch after libjpeg has compressed it at `quality`."""
    results = []
    for picture in to_pictures(images):
        decoded = cv2.imdecode(_encoded(picture, quality), cv2.IMREAD_UNCHANGED)
        results.append(np.asarray(decoded).reshape(picture.shape)[..., ::-1])
    return to_tensor(results, images.device)


def _encoded(picture: np.ndarray, quality: int) -> np.ndarray:
    return cv2.imencode(".jpg", np.ascontiguousarray(picture[..., ::-1]), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]


@cache
def _jpeg_steps(quality: int) -> list[Tensor]:
    """The quantisation tables of brightness and of colour, read from a file that libjpeg wrote."""
    sample = io.BytesIO(_encoded(np.zeros((_BLOCK, _BLOCK, 3), np.uint8), quality).tobytes())
    tables = JpegImageFile(sample).quantization
    return [torch.tensor(tables[i], dtype=torch.float32).view(_BLOCK, _BLOCK) for i in range(2)]


def smooth_jpeg(images: Tensor, quality: int = JPEG_QUALITY) -> Tensor:
    """JPEG's colour transform, halved colour resolution and DCT, with a rounding that has a slope."""
    brightness_steps, colour_steps = (sent(steps, images) for steps in _jpeg_steps(quality))
    if images.shape[1] == 1:
        return _quantised(images, brightness_steps)
    mixing = sent(_TO_YCBCR, images)
    brightness, colour = torch.einsum("oc,bchw->bohw", mixing, images).split([1, 2], 1)
    colour = _quantised(F.avg_pool2d(colour, 2, ceil_mode=True) + 128 / 255, colour_steps) - 128 / 255
    colour = F.interpolate(colour, scale_factor=2, mode="bilinear")[:, :, : images.shape[2], : images.shape[3]]
    return torch.einsum(
        "co,bohw->bchw",
        sent(np.linalg.inv(_TO_YCBCR), images),
        torch.cat([_quantised(brightness, brightness_steps), colour], 1),
    )


def feature_distillation(images: Tensor) -> Tensor:
    """Liu et al. 2019: each 8x8 block's DCT, quantised by 25 in the lowest 4x4 frequencies and by 30 elsewhere."""
    at = torch.arange(_BLOCK, device=images.device)
    rounded = _quantised(images, torch.where((at < 4) & (at[:, None] < 4), 25.0, 30.0))
    return straight_through(rounded, rounded.clamp(0, 1))


def _quantised(images: Tensor, steps: Tensor) -> Tensor:
    """Each block's DCT coefficients rounded to multiples of `steps`, in grey levels."""
    height, width = images.shape[2:]
    at = torch.arange(float(_BLOCK), device=images.device)
    basis = F.normalize(torch.cos((at + 0.5) * at[:, None] * torch.pi / _BLOCK))
    padded = F.pad(images * 255 - 128, (0, -width % _BLOCK, 0, -height % _BLOCK), mode="replicate")
    blocks = padded.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK)).transpose(3, 4)
    blocks = basis.T @ (soft_round(basis @ blocks @ basis.T / steps, _REACH / steps) * steps) @ basis
    return (blocks.transpose(3, 4).reshape(padded.shape)[:, :, :height, :width] + 128) / 255


def soft_round(values: Tensor, reach: Tensor | float) -> Tensor:
    """`values` rounded, with a slope that is steep within `reach` of a rounding edge and has a mean of 1.

    It is the slope of the rounding's expectation under Cauchy noise of that scale, so it is nowhere zero.
    """
    rounded = values.detach().round()
    if not values.requires_grad:
        return rounded
    decay = torch.exp(-2 * math.pi * torch.as_tensor(reach))
    slope = (1 - decay**2) / (1 + decay**2 + 2 * decay * torch.cos(2 * math.pi * values.detach()))
    return rounded + slope * (values - values.detach())


def median(images: Tensor, side: int = 3) -> Tensor:
    """The median of the batch's grey levels, in a square window of `side`."""
    return to_tensor([cv2.medianBlur(each, side).reshape(each.shape) for each in to_pictures(images)], images.device)


def smooth_median(images: Tensor, side: int = 3) -> Tensor:
    """The mean of that window, with each pixel weighted by how near it is to the median."""
    height, width = images.shape[2:]
    middle, padded = median(images, side), F.pad(images, (side // 2,) * 4, mode="replicate")
    neighbours = [padded[:, :, y : y + height, x : x + width] for y in range(side) for x in range(side)]
    weights = [(each.detach() - middle).div_(_MEDIAN_REACH).square_().add_(1).reciprocal_() for each in neighbours]
    return reduce(torch.add, map(torch.mul, weights, neighbours)) / reduce(torch.add, weights)
