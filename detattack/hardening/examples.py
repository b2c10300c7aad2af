"""The pictures that a detector is hardened on: random views of the training images, at the network's scale."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from detattack.core.boxes import Detections, areas, sides
from detattack.core.pixels import Picture, Size
from detattack.core.randomness import Randomness
from detattack.data.annotations import DetectionSet
from detattack.detection.adapters.base import YOLO_GREY, Detector
from detattack.runs.ranks import Ranks
from detattack.runtime import usable_processors

_ZOOM = 0.8, 1.3
"""The range of a view's scale, round the one at which the detector predicts."""
_BRIGHTNESS, _TINT = 0.2, 0.05
"""The largest logarithms of the gain of all channels, and of each alone."""
_LEAST_VISIBLE = 0.3
"""The share of an object that a view must show for the object to keep its label."""
_STRIDE = 64
"""The coarsest of any detector's usual feature maps. A view's sides are multiples of it."""
_LARGE_OBJECT, _CONTEXT = 0.99, 2
"""A view is at least this many times as long as the object at this quantile of length."""
_GREY = round(YOLO_GREY * 255)
_MOST_READERS = 8
"""Threads that make the views. Worker processes would import the user's script again, and so run it again."""


@dataclass(frozen=True)
class Example:
    """One view.

    Args:
        picture: the network's input, as an 8-bit RGB picture.
        objects: the labels, in its pixels and in the detector's classes.
    """

    picture: Picture
    objects: Detections


class Examples(Dataset[Example]):
    """Views of the training images, enough to cover each about once. The seed, the epoch and its name decide them.

    Where the objects are small, a view is a part of the detector's input. Two parts of different images teach more
    than one whole image does, for the same work.

    Args:
        data: the labelled images.
        objects: for the position in `data` of each image to train on, its labels in the detector's classes.
        detector: it says how each image is resized.
        seed: draws the views.

    Attributes:
        size: the views' height and width.
        images: the number of images that they are drawn from.
    """

    def __init__(self, data: DetectionSet, objects: dict[int, Detections], detector: Detector, seed: int) -> None:
        self._data, self._objects, self._seed = data, objects, seed
        sizes = [data.items[position].size for position in objects]
        layouts = {size: detector.layout(size) for size in set(sizes)}
        self._scales = {size: np.divide(layout.size, size)[::-1] for size, layout in layouts.items()}
        ((whole, _),) = Counter(layouts[size].padded for size in sizes).most_common(1)
        lengths = [(sides(found.boxes) * self._scales[size]).max(1) for found, size in zip(objects.values(), sizes)]
        wanted = max(max(whole) / 2, _CONTEXT * np.quantile(np.concatenate(lengths), _LARGE_OBJECT))
        side = math.ceil(wanted / _STRIDE) * _STRIDE if _takes_any_shape(detector, whole) else max(whole)
        self.size, self.images = (min(side, whole[0]), min(side, whole[1])), len(objects)
        self._positions = list(objects) * round(math.prod(whole) / math.prod(self.size))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        """The view for a `key`, which is the epoch and the view's number."""
        position = self._positions[key[1]]
        item, window = self._data.items[position], np.array(self.size[::-1])
        (rng,) = Randomness.for_purpose("view", self._seed, [(*key, item.name)]).streams
        scale = self._scales[item.size] * math.exp(rng.uniform(*np.log(_ZOOM)))
        shift = rng.random(2) * (window - scale * item.size[::-1])
        gains = np.exp(rng.uniform(-_BRIGHTNESS, _BRIGHTNESS) + rng.uniform(-_TINT, _TINT, 3))
        # Boxes count from a pixel's edge, and OpenCV from its centre.
        warp = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
        picture = cv2.warpAffine(self._data.picture(position), warp, window.tolist(), borderValue=(_GREY,) * 3)
        picture = cv2.transform(picture, np.diag(gains))
        picture[self._unlabelled(position).moved(scale, shift).painted(self.size)] = _GREY
        whole = self._objects[position].moved(scale, shift)
        objects = whole.clipped(self.size)
        objects = objects[areas(objects.boxes) > _LEAST_VISIBLE * areas(whole.boxes)]
        return _mirrored(picture, objects) if rng.random() < 0.5 else Example(picture, objects)

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> list[Example]:
        """The views for a batch of `keys`, made side by side."""
        with ThreadPoolExecutor(min(usable_processors(), _MOST_READERS)) as readers:
            return list(readers.map(self.__getitem__, keys))

    def _unlabelled(self, position: int) -> Detections:
        """Ignored regions and crowds. They hold objects without labels, which must not be taught as background."""
        assert self._data.truths is not None
        truth = self._data.truths[position]
        boxes = np.concatenate([truth.regions, truth.boxes[truth.crowd]])
        return Detections(boxes, np.ones(len(boxes)), np.zeros(len(boxes)))

    def loader(self, batch: int, ranks: Ranks, collate: Callable[[Sequence[Example]], object]) -> DataLoader:
        """One rank's share of the views. Call its `sampler.set_epoch` before each epoch.

        Args:
            batch: the views in each of this rank's steps.
            ranks: the processes that train together.
            collate: turns views into what the trainer takes.
        """
        order = _Order(self, ranks.count, ranks.rank, seed=self._seed)
        return DataLoader(self, batch, sampler=order, collate_fn=collate)


class _Order(DistributedSampler):
    """Tells the data set the epoch with each index."""

    def __iter__(self) -> Iterator[Any]:
        return ((self.epoch, index) for index in super().__iter__())


def _takes_any_shape(detector: Detector, size: Size) -> bool:
    """A network whose every input is given one shape, as SSD's is, may not run on another."""
    side = max(size)
    return detector.layout((side, 2 * side)).padded != detector.layout((2 * side, side)).padded


def _mirrored(picture: Picture, objects: Detections) -> Example:
    turned = objects.moved((-1, 1), (picture.shape[1], 0))
    corners = np.sort(turned.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    return Example(cv2.flip(picture, 1), Detections(corners, objects.scores, objects.labels))
