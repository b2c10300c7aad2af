"""Models whose every output can be worked out by hand."""

import cv2
import torch
from torch import nn

CELL = 16


class BrightCells(nn.Module):
    """A candidate for each 16 px cell. Class c scores sigmoid(gain (the cell's mean in channel c - 0.5)).

    Only the columns in `sees` count; elsewhere the cells score nothing.
    """

    def __init__(self, gain=40.0, sees=slice(None)):
        super().__init__()
        self.gain, self.sees = gain, sees

    def forward(self, images):
        seen = torch.zeros(images.shape[3])
        seen[self.sees] = 1
        means = nn.functional.avg_pool2d(images[:, :2] * seen, CELL)
        ys, xs = torch.meshgrid(*(CELL * torch.arange(length) for length in means.shape[2:]), indexing="ij")
        boxes = torch.stack([xs, ys, xs + CELL, ys + CELL], 2).flatten(0, 1).float().expand(len(images), -1, -1)
        return boxes, torch.sigmoid(self.gain * (means.flatten(2).transpose(1, 2) - 0.5))


def cells_picture(*cells, size=(32, 64), level=133):
    """Dark grey, with each (row, column, class) cell just bright enough in its channel to score 0.70."""
    picture = torch.full((*size, 3), 100, dtype=torch.uint8).numpy()
    for row, column, label in cells:
        picture[row * CELL : (row + 1) * CELL, column * CELL : (column + 1) * CELL, label] = level
    return picture


class Brightness(nn.Module):
    """Two logits: plus and minus `gain` times how far the mean of the columns `sees` lies above mid-grey."""

    def __init__(self, gain=20.0, sees=slice(None)):
        super().__init__()
        self.gain, self.sees = gain, sees

    def forward(self, images):
        lead = self.gain * (images[..., self.sees].mean((1, 2, 3)) - 0.5)
        return torch.stack([lead, -lead], 1)


def write_greys(folder, levels):
    """Flat 16 px chips in the classes `bright` and `dark`."""
    for number, level in enumerate(levels):
        path = folder / ("bright" if level > 127 else "dark") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), torch.full((16, 16), level, dtype=torch.uint8).numpy())
    return folder
