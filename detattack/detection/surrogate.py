"""One attacked detector, with what the objectives need to know about a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.data.class_names import find_class
from detattack.detection.adapters.base import Candidates, Detections, Detector, Layout
from detattack.options import Options

T = TypeVar("T")

RANKED_TARGETS = ("most-likely", "least-likely")


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of corner boxes, broadcast against each other. One coordinate at a time is fastest on a CPU."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = (boxes.movedim(-1, 0).contiguous() for boxes in (first, second))
    shared = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    return shared / ((ax2 - ax1) * (ay2 - ay1) + 1e-6 + (bx2 - bx1) * (by2 - by1) - shared)


def as_fractions(rows: Detections | Tensor, size: Size, device: torch.device) -> Tensor:
    rows = torch.as_tensor(rows, dtype=torch.float32, device=device)
    return rows / rows.new_tensor([*size[::-1] * 2, 1, 1])


@dataclass
class Surrogate:
    detector: Detector
    layout: Layout
    clean: Tensor
    """The batch on the attack's canvas."""
    find: Callable[[], Sequence[Tensor]]
    """For each image, its clean detections at every score (or its ground truth), with corners as fractions."""
    options: Options
    rng: Randomness
    _memory: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def found(self) -> Sequence[Tensor]:
        return [rows.clone() for rows in self.find()]  # a caller's inference tensors could not enter a graph

    @cached_property
    def wanted(self) -> Tensor:
        """Which classes are under attack."""
        names = self.detector.names
        chosen = [find_class(name, names) for name in self.options.classes] or range(len(names))
        return torch.tensor([label in chosen for label in range(len(names))], device=self.detector.device)

    def _confident(self, wanted: Tensor) -> list[Tensor]:
        return [rows[(rows[:, 4] >= self.options.conf) & wanted[rows[:, 5].long()]] for rows in self.found]

    @cached_property
    def targets(self) -> list[Tensor]:
        """The objects to attack."""
        return self._confident(self.wanted)

    @cached_property
    def bystanders(self) -> list[Tensor]:
        """The objects that `classes` leaves out."""
        if not self.options.classes:
            return [self.clean.new_zeros(0, 6)] * len(self.clean)
        return self._confident(~self.wanted)

    @cached_property
    def relabelled(self) -> list[Tensor]:
        """The targets with the labels that `target` assigns them. One that has its label already must keep it."""
        target = self.options.target or "most-likely"
        if target not in RANKED_TARGETS:
            label = find_class(target, self.detector.names)
            return [_labelled(rows, label) for rows in self.targets]
        with torch.no_grad():
            head = self.heads(self.clean_view)[0]
            logits, boxes = head.logits, head.boxes
        relabelled = []
        for i, rows in enumerate(self.placed(self.clean_view, self.targets)):
            own = rows[:, 5].long()
            # The candidate that became the detection: on its box, and the surest of its class.
            source = (overlaps(rows[:, None, :4], boxes[i]) + 0.1 * logits[i].T[own].sigmoid()).argmax(1)
            ranking = logits[i, source] * (1 if target == "most-likely" else -1)
            relabelled.append(_labelled(self.targets[i], ranking.scatter(1, own[:, None], -torch.inf).argmax(1)))
        return relabelled

    @cached_property
    def desired(self) -> list[Tensor]:
        """What a mislabel attack wants the detector to see."""
        return [torch.cat([rows[:, :6], spared]) for rows, spared in zip(self.relabelled, self.bystanders)]

    def assigned(self) -> list[list]:
        """For the record of each image: the fractional box, old class and new class of each relabelled object."""
        names = self.detector.names
        return [
            [[*(round(value, 6) for value in row[:4]), names[int(row[6])], names[int(row[5])]] for row in rows.tolist()]
            for rows in self.relabelled
        ]

    @property
    def clean_view(self) -> View:
        return View(self.clean, list(range(len(self.clean))), self.rng)

    def inputs(self, view: View) -> Tensor:
        return self.layout.place(view.images)

    def heads(self, view: View) -> list[Candidates]:
        return self.detector.candidates(self.inputs(view), self.layout)

    def place(self, view: View, row: int, objects: Tensor) -> Tensor:
        """One image's objects where the view shows them, in the network's pixels."""
        return torch.cat([self.layout.to_network(view.move(row, objects[:, :4])), objects[:, 4:]], 1)

    def placed(self, view: View, objects: Sequence[Tensor]) -> list[Tensor]:
        return [self.place(view, row, objects[i]) for row, i in enumerate(view.index)]

    def matched(self, purpose: str, head: Candidates, view: View, match: Callable[[int], T]) -> list[T]:
        """`match(row)` for each row of the view. It runs once only where neither candidates nor pixels move."""
        keys = [(purpose, head.proposals, i) for i in view.index]
        _ = head.boxes  # computed here, where its gradient is still recorded
        with torch.no_grad():
            for row, key in enumerate(keys):
                if key not in self._memory or not head.fixed or view.warps:
                    self._memory[key] = match(row)
        return [self._memory[key] for key in keys]

    def covering(self, boxes: Sequence[Tensor]) -> Tensor:
        """On the canvas, the summed weight of the boxes that cover each pixel. Rows: fractional corners, weight."""
        maps = []
        for rows in boxes:
            xs, ys = ((torch.arange(n, device=rows.device) + 0.5) / n for n in self.clean.shape[:1:-1])
            across, down = ((at >= rows[:, [a]]) & (at <= rows[:, [a + 2]]) for a, at in enumerate((xs, ys)))
            maps.append((down * rows[:, 4:5]).T @ across.float())
        return torch.stack(maps)[:, None]


def _labelled(rows: Tensor, labels: Tensor | int) -> Tensor:
    """The old class moves to a seventh column."""
    rows = torch.cat([rows, rows[:, 5:]], 1)
    rows[:, 5] = labels
    return rows
