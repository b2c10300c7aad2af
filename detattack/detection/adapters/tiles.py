"""Tiled inference round any model, as SAHI does it: a grid of tiles, a pass on the whole frame, and greedy merging."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from detattack.core.attack import Capability
from detattack.core.boxes import Detections, Objects, areas, cells_of, iou, union
from detattack.core.pixels import Picture, Size
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Detector, Layout, Predictor, Window, predictions
from detattack.errors import InputError
from detattack.settings import USUAL_CONFIDENCE, Model

USUAL_OVERLAP = 0.2
_LARGEST_OVERLAP = 0.9
_SAME_OBJECT = 0.5
"""Two detections of a class are merged where they share this much of the smaller box."""
_CELL = 128
"""In pixels. Only boxes that touch one cell of a grid are compared, which keeps merging linear in the tiles."""


def grid(size: Size, side: int, overlap: float) -> list[Window]:
    """The tiles of a picture of `size`, row by row. The last of a row or column is moved back to fit."""

    def along(length: int) -> list[slice]:
        last = max(length - side, 0)
        return [
            slice(start, min(start + side, length)) for start in (*range(0, last, side - int(overlap * side)), last)
        ]

    return [(rows, columns) for rows in along(size[0]) for columns in along(size[1])]


def merged(found: Detections) -> Detections:
    """Each detection, best first, takes in the worse ones of its class that overlap it, and grows to hold their boxes.

    AP needs detections down to low scores, which a deployed tiler drops before it merges. So these never enlarge a box:
    from a confidence of 0.25 the result is SAHI's at that threshold. Oriented boxes are never enlarged.
    """
    found = found.best_first()
    boxes, taken, worse = found.boxes.copy(), np.zeros(len(found), bool), _overlapping(found)
    for leader in sorted(worse):
        for other in () if taken[leader] else sorted(worse[leader]):
            grows = not taken[other] and found.oriented is None and found.scores[other] >= USUAL_CONFIDENCE
            if grows and _shared(np.stack([boxes[leader], boxes[other]]))[0, 1] >= _SAME_OBJECT:  # as it now is
                boxes[leader] = union(boxes[leader], boxes[other])
            taken[other] = True
    return Detections(boxes, found.scores, found.labels, found.oriented)[~taken]


def _shared(shapes: np.ndarray) -> np.ndarray:
    """For each pair of boxes, their intersection over the smaller one's area."""
    over_own_area = iou(shapes, shapes, np.ones(len(shapes), bool))
    return np.maximum(over_own_area, over_own_area.T)


def _overlapping(found: Detections) -> dict[int, set[int]]:
    """For each detection, the later ones of its class that are of the same object."""
    groups, worse = defaultdict(list), defaultdict(set)
    for position, (label, cells) in enumerate(zip(found.labels.tolist(), cells_of(found.boxes, _CELL))):
        for cell in cells:
            groups[label, cell].append(position)
    for group in (np.array(group) for group in groups.values() if len(group) > 1):
        same = np.triu(_shared(found.shapes[group]) >= _SAME_OBJECT, 1)
        for first, second in zip(*(group[index].tolist() for index in same.nonzero())):
            worse[first].add(second)
    return worse


class TiledPredictor(Predictor):
    """A `model` that sees tiles of `side` pixels, which overlap by the share `overlap`, and the whole frame."""

    def __init__(self, model: Predictor, side: int, overlap: float) -> None:
        self.model, self._side, self._overlap = model, side, overlap
        self.names, self.device, self.digest = model.names, model.device, model.digest
        # The model's cap applies to each pass, and the merged detections have none.
        own = {"max_det_per_tile" if key == "max_det" else key: value for key, value in model.settings.items()}
        self.settings = {**own, "tile": side, "tile_overlap": overlap}

    def tiles(self, size: Size) -> list[Window]:
        """None where one tile would be the whole picture."""
        return windows if len(windows := grid(size, self._side, self._overlap)) > 1 else []

    def usual_batch(self, size: Size) -> int:
        return 1 if self.tiles(size) else self.model.usual_batch(size)

    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        return [self._predict(picture) for picture in pictures]

    def _predict(self, picture: Picture) -> Detections:
        windows, parts = self.tiles((picture.shape[0], picture.shape[1])), []
        length = self.model.usual_batch((self._side, self._side))
        for batch in (windows[start : start + length] for start in range(0, len(windows), length)):
            found = predictions(self.model, [np.ascontiguousarray(picture[window]) for window in batch])
            parts += [each.moved(shift=(columns.start, rows.start)) for each, (rows, columns) in zip(found, batch)]
        parts += predictions(self.model, [picture])
        found_in_all = Detections.joined([part for part in parts if len(part)] or parts)
        return merged(found_in_all[areas(found_in_all.shapes) > 0])


class TiledDetector(TiledPredictor, Detector):
    """The same for a model with gradients. An attack sums its objective over `tiles` and `whole_frame`."""

    model: Detector

    def __init__(self, model: Detector, side: int, overlap: float) -> None:
        super().__init__(model, side, overlap)
        self.loss_parts = model.loss_parts

    @property
    def whole_frame(self) -> Detector:
        return self.model

    @property
    def capabilities(self) -> frozenset[Capability]:
        return self.model.capabilities - {Capability.PROPOSALS}

    def layout(self, size: Size) -> Layout:
        return self.model.layout(size)

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        return self.model.candidates(inputs, layout)

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        return self.model.losses(inputs, layout, targets, rng)


def tiled(adapter: Predictor, model: Model) -> Predictor:
    """`adapter` behind tiles, if the settings of `model` ask for them."""
    overlap = USUAL_OVERLAP if model.tile_overlap is None else model.tile_overlap
    if model.tile is None:
        if model.tile_overlap is not None:
            raise InputError("--tile-overlap has no effect without --tile")
        return adapter
    if overlap > _LARGEST_OVERLAP:
        raise InputError(f"--tile-overlap {overlap:g} is over the limit of {_LARGEST_OVERLAP}")
    if isinstance(adapter, Detector):
        return TiledDetector(adapter, model.tile, overlap)
    return TiledPredictor(adapter, model.tile, overlap)
