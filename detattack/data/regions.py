"""Which boxes lie in ignored regions."""

from itertools import pairwise

import numpy as np

_PAIRS_AT_ONCE = 2**18
"""Of a box and a region; this keeps the memory to a few megabytes."""


def covered(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Which boxes the union of the regions covers by half or more.

    Args:
        boxes: (n, 4) corners.
        regions: (m, 4) corners.
    """
    if not len(regions) or not len(boxes):
        return np.zeros(len(boxes), bool)
    half = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) / 2
    # The union's share of a box lies between the largest region's and the sum of all, which settles most boxes.
    shared, unsettled, needed = np.zeros(len(boxes)), np.zeros(len(boxes), bool), np.zeros(len(regions), bool)
    step = max(_PAIRS_AT_ONCE // len(regions), 1)
    for part in (slice(start, start + step) for start in range(0, len(boxes), step)):
        sides = np.minimum(boxes[part, None, 2:], regions[:, 2:]) - np.maximum(boxes[part, None, :2], regions[:, :2])
        overlaps = sides[..., 0].clip(0) * sides[..., 1].clip(0)
        shared[part] = overlaps.max(1)
        unsettled[part] = (shared[part] < half[part]) & (overlaps.sum(1) >= half[part])
        needed |= overlaps[unsettled[part]].any(0)
    if unsettled.any():
        shared[unsettled] = _shared_areas(boxes[unsettled], regions[needed])
    return (shared > 0) & (shared >= half)


def _shared_areas(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Each box's area inside the union, by a sweep from left to right. Between two edges the union does not change."""
    edges = np.unique(regions[:, [1, 3]])
    heights, rows = np.diff(edges), np.searchsorted(edges, regions[:, [1, 3]])
    ends = boxes[:, [1, 3]].astype(float).clip(edges[0], edges[-1])
    end_rows = np.searchsorted(edges, ends).clip(1) - 1
    beyond = edges[end_rows + 1] - ends
    layers, areas = np.zeros(len(heights), np.int32), np.zeros(len(boxes))
    sides = regions[:, [0, 2]].ravel()
    order = np.argsort(sides)
    for side, following in pairwise(order):
        region, closes = divmod(side, 2)
        layers[slice(*rows[region])] += -1 if closes else 1
        inside = layers > 0
        above = np.cumsum(heights * inside)[end_rows] - beyond * inside[end_rows]
        widths = np.minimum(boxes[:, 2], sides[following]) - np.maximum(boxes[:, 0], sides[side])
        areas += widths.clip(0) * (above[:, 1] - above[:, 0])
    return areas
