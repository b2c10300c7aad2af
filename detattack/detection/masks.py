"""Masks that the user drew: a folder with one image for each picture, not black where pixels may change."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detattack.data.counterparts import counterparts
from detattack.data.images import Item, read_picture


def read_mask(path: Path) -> np.ndarray:
    """(height, width), true wherever the image at `path` is not black."""
    return read_picture(path, colour=False, full_scale=1).max(2) > 0


class MaskFolder:
    """The masks of a data set, checked when it is made.

    Args:
        folder: holds an image of each picture's name and size.
        originals: the pictures.
    """

    def __init__(self, folder: Path, originals: Sequence[Item]) -> None:
        self.items = {item.name: item for item in counterparts(folder, originals)}

    def read(self, name: str) -> np.ndarray:
        """The mask of the picture called `name`."""
        return read_mask(self.items[name].path)
