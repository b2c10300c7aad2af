"""One attacked detector, with what the objectives need to know about a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from detattack.core.boxes import Detections, Objects, covering, outlines, overlaps, sides
from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.detection.adapters import nms
from detattack.detection.adapters.base import Candidates, Detector, Layout, Window
from detattack.detection.nearby import Comparison, compared
from detattack.detection.targets import LEAST_LIKELY, attacked_labels, target_label
from detattack.settings import AttackSettings

_SCORE_TIE_BREAK = 0.1
"""Among the candidates on a detection's box, this much of the score tells which one became the detection."""
_LEAST_VISIBLE = 0.3
"""The share of an object that a tile must show for the object to count there."""
_SUREST_THRESHOLD = 1e-3
"""A confidence threshold is kept this far from 0 and 1, so that its logit is finite."""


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
        sees_itself: whether `find` gives the detector's plain prediction, which its first pass can stand in for.
    """

    detector: Detector
    layout: Layout
    size: Size
    clean: Tensor
    find: Callable[[], Sequence[Detections]]
    settings: AttackSettings
    rng: Randomness
    shown: Callable[[Tensor], Tensor] = lambda images: images
    sees_itself: bool = False
    _matches: dict[tuple[str, bool], tuple[Tensor, ...]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def found(self) -> list[Objects]:
        """Each image's objects at every score, best first, as fractions of the picture."""
        return [Objects.as_fractions(found, self.size, self.detector.device) for found in self.find()]

    @cached_property
    def tiles(self) -> list[Tile]:
        """For a tiled detector, a surrogate for each tile. This one then stands for the pass on the whole frame."""
        return [Tile(self, window) for window in self.detector.tiles(self.size)]

    @cached_property
    def _attacked_labels(self) -> tuple[int, ...]:
        return tuple(sorted(set(attacked_labels(self.settings.classes, self.detector.names))))

    @cached_property
    def wanted(self) -> Tensor:
        """For each class, whether it is under attack."""
        labels = range(len(self.detector.names))
        return torch.tensor([label in self._attacked_labels for label in labels], device=self.detector.device)

    def attacked_classes(self, values: Tensor) -> Tensor:
        """The last axis of `values`, cut down to the classes under attack."""
        return values[..., constant(self._attacked_labels, values, torch.long)] if self.settings.classes else values

    @cached_property
    def threshold(self) -> float:
        """The logit of the confidence threshold."""
        return torch.logit(torch.tensor(self.settings.conf), _SUREST_THRESHOLD).item()

    def likely_objects(self, head: Candidates, view: View, least: int) -> Objects:
        """Padded: each image's confident objects of the attacked classes, and then its next best, to make up `least`.

        Args:
            head: the final head, in the attack's first pass. Where that is on the clean images, its candidates give
                the objects, which saves a prediction.
            view: of that pass.
            least: AP counts detections down to low scores, so the doubtful ones matter too.
        """
        found = self._detected(head) if self.sees_itself and view.clean else self.found
        wanted = (objects[self.wanted[objects.labels]] for objects in found)
        return Objects.padded([each[: max(least, int((each.scores >= self.settings.conf).sum()))] for each in wanted])

    def _detected(self, head: Candidates) -> list[Objects]:
        found, most = [], self.detector.settings.get("max_det") or nms.USUAL_MAX_DET
        for scores, boxes, shapes in zip(head.logits.detach().sigmoid(), head.boxes.detach(), head.shapes.detach()):
            index, labels = nms.ranked(scores, multi_label=False)
            kept = nms.survivors(boxes[index], scores[index, labels], labels, nms.USUAL_IOU, most)
            index, labels = index[kept], labels[kept]
            points = outlines(shapes[index]) if head.oriented else None
            found.append(Objects(boxes[index], scores[index, labels], labels, points).mapped(self.layout.to_fractions))
        return found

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

    def features(self, view: View) -> list[Tensor]:
        """The feature maps of the detector's backbone for a view."""
        return self.detector.features(self.inputs(view))

    def place(self, view: View, objects: Objects) -> Objects:
        """From the whole batch's padded `objects`: those of a view, where it shows them, in the network's pixels."""
        return view.rows(objects).mapped(lambda boxes: self.layout.to_network(view.move(boxes)))

    def placed(self, view: View, objects: Sequence[Objects]) -> list[Objects]:
        """The same from a list with each image's `objects`, and as such a list."""
        padded = self.place(view, Objects.padded(objects))
        return [padded[row, : len(objects[i])] for row, i in enumerate(view.index)]

    def matched(
        self, purpose: str, conclude: Comparison, head: Candidates, view: View, placed: Objects
    ) -> tuple[Tensor, ...]:
        """What `conclude` makes of the overlap between the candidates of `head` and the `placed` objects.

        Where neither the candidates nor the `view`'s pixels move, the first result is kept under `purpose` and reused.
        """
        if not head.fixed or view.warps or isinstance(self, Tile):  # memory must not grow with the tiles
            return compared(head, placed, conclude)
        if (key := (purpose, head.proposals)) not in self._matches:
            self._matches[key] = compared(head, placed, conclude)
        return tuple(view.rows(each) for each in self._matches[key])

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
