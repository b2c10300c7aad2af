"""One attacked detector, with what the objectives need to know about a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from detattack.core.boxes import Detections, Objects, covering, overlaps
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates, Detector, Layout, Window
from detattack.detection.targets import LEAST_LIKELY, attacked_labels, target_label
from detattack.settings import AttackSettings

T = TypeVar("T")

_SCORE_TIE_BREAK = 0.1
"""Among the candidates on a detection's box, this much of the score tells which one became the detection."""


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
        tiles: for a tiled detector, each tile's window and a surrogate for it.
    """

    detector: Detector
    layout: Layout
    size: Size
    clean: Tensor
    find: Callable[[], Sequence[Detections]]
    settings: AttackSettings
    rng: Randomness
    shown: Callable[[Tensor], Tensor] = lambda images: images
    tiles: Sequence[tuple[Window, "Surrogate"]] = ()
    _matches: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def found(self) -> list[Objects]:
        """Each image's objects at every score, best first, as fractions of the picture."""
        return [Objects.as_fractions(found, self.size, self.detector.device) for found in self.find()]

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
        with torch.no_grad():
            head = self.heads(self.clean_view)[0]
            logits, shapes = head.logits, head.shapes
        relabelled = []
        for i, objects in enumerate(self.placed(self.clean_view, self.targets)):
            overlap = overlaps(head.shapes_of(objects)[:, None], shapes[i])
            source = (overlap + _SCORE_TIE_BREAK * logits[i].T[objects.labels].sigmoid()).argmax(1)
            ranking = logits[i, source] * (-1 if self.settings.target == LEAST_LIKELY else 1)
            labels = ranking.scatter(1, objects.labels[:, None], -torch.inf).argmax(1)
            relabelled.append(replace(self.targets[i], labels=labels))
        return relabelled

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
            if not head.fixed or view.warps:
                return [match(row) for row in range(len(keys))]
            self._matches.update({key: match(row) for row, key in enumerate(keys) if key not in self._matches})
        return [self._matches[key] for key in keys]

    def covering(self, objects: Sequence[Objects]) -> Tensor:
        """(batch, 1, height, width) on the canvas: the summed scores of the `objects` that cover each pixel."""
        return torch.stack([covering(each, (self.clean.shape[2], self.clean.shape[3])) for each in objects])[:, None]
