"""YOLOv5's anchor-based head, and the decoding of its raw output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

BOX, OBJECTNESS, FIRST_CLASS = slice(4), 4, 5
"""An anchor's channels: four for its box, its objectness, its classes, and in a segmentation model its mask."""


def cell_boxes(raw: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
    """Centres and sizes, in cells.

    Args:
        raw: (..., channel) outputs of anchors.
        cells: (..., 2) the column and row of each.
        anchors: (..., 2) their widths and heights.
    """
    centres, sizes = (2 * raw[..., BOX].sigmoid()).chunk(2, -1)
    return torch.cat([centres - 0.5 + cells, sizes.square() * anchors], -1)


def pixel_boxes(levels: Sequence[Tensor], anchors: Tensor, strides: Sequence[float]) -> Tensor:
    """(batch, candidate, 4) centres and sizes, in pixels.

    Args:
        levels: for each level, (batch, anchor, row, column, channel).
        anchors: (level, anchor, 2) widths and heights in cells.
        strides: the side of each level's cells.
    """
    boxes = []
    for raw, sizes, stride in zip(levels, anchors, strides):
        rows, columns = (torch.arange(length, device=raw.device) for length in raw.shape[2:4])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        boxes.append((cell_boxes(raw, cells, sizes[:, None, None]) * stride).flatten(1, 3))
    return torch.cat(boxes, 1)


class AnchorHead(nn.Module):
    """Takes the place of a checkpoint's `Detect` or `Segment`, and answers as `Detect` does."""

    m: nn.ModuleList
    anchors: Tensor
    stride: Tensor

    def maps(self, features: list[Tensor]) -> list[Tensor]:
        """For each level, (batch, anchor × channel, row, column).

        Args:
            features: the maps that feed the head, the finest first.
        """
        return [conv(level) for conv, level in zip(self.m, features)]

    def forward(self, features: list[Tensor]) -> Any:
        raw = [level.unflatten(1, (self.anchors.shape[1], -1)).permute(0, 1, 3, 4, 2) for level in self.maps(features)]
        if self.training:
            return raw
        scores = torch.cat([level[..., OBJECTNESS:].flatten(1, 3) for level in raw], 1).sigmoid()
        return torch.cat([pixel_boxes(raw, self.anchors, self.stride.tolist()), scores], 2), raw
