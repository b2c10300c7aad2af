"""RoIAlign over a feature pyramid as one weighted table look-up, for the attack's passes on a CPU.

The compiled CPU kernels run on one thread and channel by channel, and would be most of a step. Bilinear samples are
weighted sums of rows of a (position, channel) table, which `embedding_bag` does on every core.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MORE_THAN_ANY_SAMPLES = 4096
"""Makes one number of a bin's samples down and across."""


def _taps(start: Tensor, end: Tensor, length: Tensor, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis: (roi, bin, tap) cell numbers, and their weights."""
    steps = (torch.arange(bins * samples, device=start.device) + 0.5) / (bins * samples)
    at, length = start[:, None] + (end - start)[:, None] * steps, length[:, None]
    inside = (at >= -1) & (at <= length)
    at = at.clamp(min=0).minimum(length - 1)
    low = at.floor()
    cells = torch.stack([low, (low + 1).minimum(length - 1)], 2)
    weights = torch.stack([1 - (at - low), at - low], 2) * inside[..., None] / samples
    return cells.long().view(len(at), bins, -1), weights.view(len(at), bins, -1)


def _aligned(table: Tensor, shapes: Tensor, extractor: Any, rois: Tensor) -> tuple[Tensor, Tensor]:
    layer, levels = extractor.roi_layers[0], extractor.map_roi_levels(rois, extractor.num_inputs)
    height, width, first_row = shapes[levels].T
    first_row = first_row + rois[:, 0].long() * height * width
    scales = rois.new_tensor([each.spatial_scale for each in extractor.roi_layers])
    x1, y1, x2, y2 = (rois[:, 1:] * scales[levels, None] - 0.5).T
    down, across = layer.output_size
    samples = torch.stack([(y2 - y1) / down, (x2 - x1) / across], 1).ceil().long().clamp(min=1)
    if layer.sampling_ratio > 0:
        samples.fill_(layer.sampling_ratio)
    # Boxes with the same number of samples are laid out together; one look-up then serves them all.
    kinds = samples[:, 0] * _MORE_THAN_ANY_SAMPLES + samples[:, 1]
    groups = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
    cells, weights, sizes = [], [], []
    for group in groups:
        per_row, per_column = samples[group[0]].tolist()
        rows, row_weights = _taps(y1[group], y2[group], height[group], down, per_row)
        columns, column_weights = _taps(x1[group], x2[group], width[group], across, per_column)
        rows = rows * width[group, None, None] + first_row[group, None, None]
        cells.append((rows[:, :, None, :, None] + columns[:, None, :, None]).flatten())
        weights.append((row_weights[:, :, None, :, None] * column_weights[:, None, :, None]).flatten())
        sizes.append(group.new_full((len(group) * down * across,), 4 * per_row * per_column))
    size, taps = torch.cat(sizes), torch.cat(weights).to(table.dtype)
    pooled = F.embedding_bag(torch.cat(cells), table, size.cumsum(0) - size, mode="sum", per_sample_weights=taps)
    return pooled.view(len(rois), down, across, -1).permute(0, 3, 1, 2), torch.cat(groups).argsort()


def pool(features: Sequence[Tensor]) -> Callable[[Any, Tensor], tuple[Tensor, Tensor]]:
    """A function that gives `extractor(features, rois)` in an order of its own, and the index that undoes that order.

    Reordering is far cheaper after the box head than before it.

    Args:
        features: the pyramid, the finest level first.
    """

    @cache
    def tabled(count: int) -> tuple[Tensor, Tensor]:
        levels = [level.permute(0, 2, 3, 1).flatten(0, 2) for level in features[:count]]
        starts = [sum(len(level) for level in levels[:i]) for i in range(count)]
        return torch.cat(levels), torch.tensor([[*level.shape[2:], start] for level, start in zip(features, starts)])

    def pooled(extractor: Any, rois: Tensor) -> tuple[Tensor, Tensor]:
        layer, count = extractor.roi_layers[0], extractor.num_inputs
        usual = (type(extractor).__name__, type(layer).__name__) == ("SingleRoIExtractor", "RoIAlign")
        if usual and layer.aligned and layer.pool_mode == "avg" and rois.device.type == "cpu":
            return _aligned(*tabled(count), extractor, rois)
        result = type(extractor).forward(extractor, [level.float() for level in features[:count]], rois)
        return result.to(features[0].dtype), torch.arange(len(rois), device=rois.device)

    return pooled
