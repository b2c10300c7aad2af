"""One attacked detector, with what the objectives need to know about a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from detattack.core.boxes import Detections, Objects, covering, overlaps, sides
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates, Detector, Layout, Window
from detattack.detection.targets import LEAST_LIKELY, attacked_labels, target_label
from detattack.settings import AttackSettings

T = TypeVar("T")

_SCORE_TIE_BREAK = 0.1
"""Among the candidates on a detection's box, this much of the score tells which one became the detection."""
_LEAST_VISIBLE = 0.3
"""The share of an object that a tile must show for the object to count there."""


@dataclass(kw_only=True)
class Surrogate:
    """A detector whose gradient the attack follows, and its view of one batch.

    Args:
        detector: the adapter.
        layout: how it resizes and pads the pictures.
        size: the pictures' height and width.
        clean: the batch on the attack's canvas.
        find: returns each image's clean detections at every score, or its labels. It is called only if needed.
        settings: what the user set about the attack.
        rng: a random stream for each image.
        shown: turns images on the canvas into what `layout` resizes.
    """

    detector: Detector
    layout: Layout
    size: Size
    clean: Tensor
    find: Callable[[], Sequence[Detections]]
    settings: AttackSettings
    rng: Randomness
    shown: Callable[[Tensor], Tensor] = lambda images: images
    _matches: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def found(self) -> list[Objects]:
        """Each image's objects at every score, best first, as fractions of the picture."""
        return [Objects.as_fractions(found, self.size, self.detector.device) for found in self.find()]

    @cached_property
    def tiles(self) -> list["Tile"]:
        """For a tiled detector, a surrogate for each tile. This one then stands for the pass on the whole frame."""
        return [Tile(self, window) for window in self.detector.tiles(self.size)]

    @cached_property
    def wanted(self) -> Tensor:
        """For each class, whether it is under attack."""
        labels = attacked_labels(self.settings.classes, self.detector.names)
        return torch.tensor([label in labels for label in range(len(self.detector.names))], device=self.detector.device)

    def _confident(self, wanted: Tensor) -> list[Objects]:
        return [objects[(objects.scores >= self.settings.conf) & wanted[objects.labels]] for objects in self.found]

    @cached_property
    def targets(self) -> list[Objects]:
        """The objects to attack."""
        return self._confident(self.wanted)

    @cached_property
    def bystanders(self) -> list[Objects]:
        """The confident objects of the classes that are not under attack."""
        if not self.settings.classes:  # which needs no clean pass
            return [Objects.as_fractions(Detections.of([]), self.size, self.detector.device)] * len(self.clean)
        return self._confident(~self.wanted)

    @cached_property
    def relabelled(self) -> list[Objects]:
        """The targets with the labels that the `target` setting gives them."""
        if (label := target_label(self.settings.target, self.detector.names)) is not None:
            return [replace(objects, labels=torch.full_like(objects.labels, label)) for objects in self.targets]
        labels = self._ranked_labels(self.targets)
        for tile in self.tiles:  # which sees a small object better than the whole frame does
            for chosen, objects, seen in zip(labels, self.targets, tile._ranked_labels(tile.targets)):
                chosen[tile.shows(objects)] = seen
        return [replace(objects, labels=chosen) for objects, chosen in zip(self.targets, labels)]

    @torch.no_grad()
    def _ranked_labels(self, targets: Sequence[Objects]) -> list[Tensor]:
        """For each object, the class after its own in the ranking of the candidate that became its detection."""
        head, labels = self.heads(self.clean_view)[0], []
        for logits, shapes, objects in zip(head.logits, head.shapes, self.placed(self.clean_view, targets)):
            overlap = overlaps(head.shapes_of(objects)[:, None], shapes)
            source = (overlap + _SCORE_TIE_BREAK * logits.T[objects.labels].sigmoid()).argmax(1)
            ranking = logits[source] * (-1 if self.settings.target == LEAST_LIKELY else 1)
            labels.append(ranking.scatter(1, objects.labels[:, None], -torch.inf).argmax(1))
        return labels

    @cached_property
    def desired(self) -> list[Objects]:
        """What a mislabel attack wants the detector to see."""
        return [Objects.joined(both) for both in zip(self.relabelled, self.bystanders)]

    def assigned(self) -> list[list]:
        """For each image's record: the fractional corners, old class and new class of each relabelled object."""
        names = self.detector.names
        return [
            [
                [*(round(value, 6) for value in box), names[old], names[new]]
                for box, old, new in zip(before.boxes.tolist(), before.labels.tolist(), after.labels.tolist())
            ]
            for before, after in zip(self.targets, self.relabelled)
        ]

    @property
    def clean_view(self) -> View:
        """The whole batch, unchanged."""
        return View(self.clean, list(range(len(self.clean))), self.rng)

    def inputs(self, view: View) -> Tensor:
        """The network's input for a view: resized and padded, in float32."""
        return self.layout.place(self.shown(view.images)).float()

    def heads(self, view: View) -> list[Candidates]:
        """The detector's candidates for a view: those of its final head, and then of its proposal head if any."""
        return self.detector.candidates(self.inputs(view), self.layout)

    def place(self, view: View, row: int, objects: Objects) -> Objects:
        """The `objects` of one `row` of a view, where the view shows them, in the network's pixels."""
        return objects.mapped(lambda boxes: self.layout.to_network(view.move(row, boxes)))

    def placed(self, view: View, objects: Sequence[Objects]) -> list[Objects]:
        """The same for every row of a view, from the `objects` of the whole batch."""
        return [self.place(view, row, objects[i]) for row, i in enumerate(view.index)]

    def matched(self, purpose: str, head: Candidates, view: View, match: Callable[[int], T]) -> list[T]:
        """`match(row)` for each row of the view, without gradients.

        Where neither the head's candidates nor the view's pixels move, the result is kept under `purpose` and reused.
        """
        keys = [(purpose, head.proposals, i) for i in view.index]
        _ = head.shapes  # computed here, where its gradient is still recorded
        with torch.no_grad():
            if not head.fixed or view.warps or isinstance(self, Tile):  # memory must not grow with the tiles
                return [match(row) for row in range(len(keys))]
            self._matches.update({key: match(row) for row, key in enumerate(keys) if key not in self._matches})
        return [self._matches[key] for key in keys]

    def covering(self, objects: Sequence[Objects]) -> Tensor:
        """(batch, 1, height, width) on the canvas: the summed scores of the `objects` that cover each pixel."""
        return torch.stack([covering(each, (self.clean.shape[2], self.clean.shape[3])) for each in objects])[:, None]


class Tile(Surrogate):
    """The part of a `parent`'s pictures that lies in `window`. Its objects are the parent's, so all tiles agree."""

    def __init__(self, parent: Surrogate, window: Window) -> None:
        (rows, columns), (height, width) = window, parent.size
        size, detector = (rows.stop - rows.start, columns.stop - columns.start), parent.detector.whole_frame
        super().__init__(
            detector=detector,
            layout=detector.layout(size),
            size=size,
            clean=parent.clean[:, :, rows, columns],
            find=parent.find,
            settings=parent.settings,
            rng=parent.rng,
        )
        self._parent, self.window = parent, window
        self._origin = torch.tensor([columns.start / width, rows.start / height] * 2, device=detector.device)
        self._extent = torch.tensor([size[1] / width, size[0] / height] * 2, device=detector.device)

    def from_picture(self, boxes: Tensor) -> Tensor:
        """Corners as fractions of the whole picture, to fractions of the tile."""
        return (boxes - self._origin) / self._extent

    def to_picture(self, boxes: Tensor) -> Tensor:
        """The reverse of `from_picture`."""
        return boxes * self._extent + self._origin

    def shows(self, objects: Objects) -> Tensor:
        """Which of the parent's `objects` are visible enough in this tile."""
        boxes = self.from_picture(objects.boxes)
        return sides(boxes.clamp(0, 1)).prod(1) > _LEAST_VISIBLE * sides(boxes).prod(1)

    def _visible(self, objects: Sequence[Objects]) -> list[Objects]:
        moved = (each[self.shows(each)].mapped(self.from_picture) for each in objects)
        return [replace(each, boxes=each.boxes.clamp(0, 1)) for each in moved]

    @cached_property
    def found(self) -> list[Objects]:
        return self._visible(self._parent.found)

    @cached_property
    def relabelled(self) -> list[Objects]:
        return self._visible(self._parent.relabelled)
