"""The grid on which a perturbation is searched, and the way back to the original pictures."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from detattack.core.budgets import Budget, Linf
from detattack.core.pixels import Picture, Size, resize, to_pictures, to_tensor
from detattack.detection.adapters.base import Layout


class Canvas:
    """The pictures' own pixels, which the loop resizes in each step. This is right for every model and budget."""

    def __init__(self, pictures: Sequence[Picture], device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.clean = to_tensor(pictures, device, dtype)

    def holding(self, pictures: Sequence[Picture]) -> Tensor:
        """Other `pictures` of the same size, on this canvas."""
        return to_tensor(pictures, self.clean.device, self.clean.dtype)

    def shown(self, images: Tensor) -> Tensor:
        """Images on this canvas, as `Layout.place` takes them."""
        return images

    def restored(self, images: Tensor) -> list[Picture]:
        """The original pictures with the change that turned `clean` into `images`."""
        return to_pictures(images)


class ReducedCanvas(Canvas):
    """The network's own size, for an L∞ budget.

    A bilinear reduction by two or more reads a separate 2x2 block for each of its pixels. A change made at the
    network's size, and copied to every pixel that it stands for, therefore survives the reduction but for its rounding.
    """

    def __init__(self, pictures: Sequence[Picture], size: Size, device: torch.device) -> None:
        self._pictures, self._small = pictures, [resize(picture, size) for picture in pictures]
        super().__init__(self._small, device)

    def holding(self, pictures: Sequence[Picture]) -> Tensor:
        return super().holding([resize(picture, self._small[0].shape[:2]) for picture in pictures])

    def restored(self, images: Tensor) -> list[Picture]:
        restored = []
        for picture, before, after in zip(self._pictures, self._small, to_pictures(images)):
            change = cv2.subtract(after, before, dtype=cv2.CV_16S)
            change = cv2.resize(change, picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            restored.append(cv2.add(picture, change, dtype=cv2.CV_8U))
        return restored


class SampledCanvas(Canvas):
    """Only the rows and columns that a bilinear reduction by two or more reads, for a budget of energy.

    The other pixels have no gradient, so the least-norm way to any change of the network's input leaves them alone.
    That way has a closed form, so a plain search runs at the network's size and is `lifted` once, at its end.
    """

    def __init__(self, pictures: Sequence[Picture], size: Size, device: torch.device) -> None:
        self._pictures = pictures
        (rows, row_weights), (columns, column_weights) = map(_taps, pictures[0].shape[:2], size)
        self._rows, self._columns = rows.ravel(), columns.ravel()
        self._weights = [
            torch.tensor(each, dtype=torch.float32, device=device) for each in (row_weights, column_weights)
        ]
        super().__init__([self._sampled(picture) for picture in pictures], device)

    def _sampled(self, picture: Picture) -> Picture:
        return picture.take(self._rows, 0).take(self._columns, 1)

    def holding(self, pictures: Sequence[Picture]) -> Tensor:
        return super().holding([self._sampled(picture) for picture in pictures])

    def shown(self, images: Tensor) -> Tensor:
        for axis, weights in zip((2, 3), self._weights):
            if images.shape[axis] > len(weights):
                first, second = images.unflatten(axis, (-1, 2)).unbind(axis + 1)
                images = first.lerp(second, weights[:, 1:] if axis == 2 else weights[:, 1])
        return images

    @property
    def gains(self) -> Tensor:
        """(height, width) at the network's size: the norm of the weights with which each pixel reads the originals."""
        return torch.outer(*(weights.norm(dim=1) for weights in self._weights))

    def lifted(self, change: Tensor) -> Tensor:
        """The change of least norm on this canvas that makes `change` at the network's size.

        No two reduced pixels read the same original, so each original takes a share in proportion to its weight.
        """
        down, across = (weights / weights.square().sum(1, keepdim=True) for weights in self._weights)
        wide = (change.permute(0, 2, 3, 1)[:, :, :, None] * across[..., None]).flatten(2, 3)
        return (wide[:, :, None] * down[..., None, None]).flatten(1, 2).permute(0, 3, 1, 2)

    def restored(self, images: Tensor) -> list[Picture]:
        restored = [picture.copy() for picture in self._pictures]
        for picture, attacked in zip(restored, to_pictures(images)):
            rows = picture[self._rows]
            _as_pixels(rows)[:, self._columns] = _as_pixels(attacked)
            picture[self._rows] = rows
        return restored


def _as_pixels(picture: Picture) -> np.ndarray:
    """A (height, width) view in which a pixel is one item, which NumPy moves several times faster."""
    return picture.view(f"V{picture.shape[2]}")[..., 0]


def _taps(length: int, reduced: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel along one reduced axis: the one or two original pixels that it reads, and their weights."""
    centres = (np.arange(reduced) + 0.5) * length / reduced - 0.5
    first = np.floor(centres + 1e-9).astype(int)
    share = centres - first
    if np.allclose(share, 0):  # an odd whole factor
        return first[:, None], np.ones((reduced, 1))
    return np.stack([first, first + 1], 1), np.stack([1 - share, share], 1)


def choose_canvas(
    pictures: Sequence[Picture], layouts: Sequence[Layout], budget: Budget, device: torch.device
) -> Canvas:
    """The smallest grid on which the search is exact.

    Args:
        pictures: of one size.
        layouts: how each attacked model resizes them.
        budget: the attack's.
        device: where the canvas lives.
    """
    sizes = {layout.size for layout in layouts}
    sparse = len(sizes) == 1 and all(layout.interpolation == "bilinear" and not layout.antialias for layout in layouts)
    if not sparse or any(full < 2 * small for full, small in zip(pictures[0].shape, layouts[0].size)):
        return Canvas(pictures, device)
    return (ReducedCanvas if isinstance(budget, Linf) else SampledCanvas)(pictures, layouts[0].size, device)
