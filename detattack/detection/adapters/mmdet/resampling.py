"""A pipeline's resizes with a gradient, whatever their filter, library or number."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
import torch
from mmcv.image.geometric import cv2_interp_codes, pillow_interp_codes
from PIL import Image
from torch import Tensor

from detattack.core.pixels import Size
from detattack.detection.adapters.base import Layout

_IN_TORCH = {
    ("cv2", "bilinear"): ("bilinear", False),
    ("cv2", "bicubic"): ("bicubic", False),
    ("pillow", "bilinear"): ("bilinear", True),
    ("pillow", "bicubic"): ("bicubic", True),
}
"""For each library's filter that torch has too: its mode there, and whether it antialiases."""


@dataclass(frozen=True)
class Resize:
    """One resize of a pipeline.

    Args:
        size: the height and width of its result.
        backend: `cv2` or `pillow`.
        interpolation: mmcv's name for its filter.
    """

    size: Size
    backend: str
    interpolation: str


@dataclass(frozen=True)
class ResampledLayout(Layout):
    """A layout whose resizing torch does not have. Any resizes are one sparse matrix for each axis.

    Args:
        weights: for the rows and then the columns: how much of each original line goes into each resized one.
    """

    weights: tuple[Tensor, ...] = field(default=(), compare=False, repr=False)

    def place(self, images: Tensor) -> Tensor:
        for axis, matrix in zip((2, 3), self.weights):
            lines = images.movedim(axis, 0)
            resized = torch.sparse.mm(matrix.to(images), lines.reshape(len(lines), -1))
            images = resized.unflatten(1, lines.shape[1:]).movedim(0, axis)
        return super().place(images.clamp(0, 1))


def _weights(length: int, resizes: Sequence[Resize], axis: int) -> Tensor:
    """The libraries' own weights, read by resizing the rows of an identity matrix."""
    matrix = np.eye(length, dtype=np.float32)
    for each in resizes:
        shape = length, each.size[axis]
        if each.backend == "pillow":
            matrix = np.array(Image.fromarray(matrix).resize(shape, pillow_interp_codes[each.interpolation]))
        else:
            matrix = cv2.resize(matrix, shape, interpolation=cv2_interp_codes[each.interpolation])
    return torch.from_numpy(matrix).to_sparse()


def resampled(layout: Layout, size: Size, resizes: Sequence[Resize]) -> Layout:
    """A layout that resizes as a pipeline does.

    Args:
        layout: where the picture ends up.
        size: the picture's height and width.
        resizes: in their order.
    """
    placement = layout.size, layout.padded, layout.top, layout.left, layout.fill
    if not resizes:
        return layout
    if len(resizes) == 1 and (known := _IN_TORCH.get((resizes[0].backend, resizes[0].interpolation))):
        return Layout(*placement, *known)
    weights = tuple(_weights(length, resizes, axis) for axis, length in enumerate(size))
    # `antialias` says that this is no plain bilinear reduction, so the attack keeps every original pixel.
    return ResampledLayout(*placement, antialias=True, weights=weights)
