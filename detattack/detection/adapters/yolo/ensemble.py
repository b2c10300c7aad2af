"""YOLOv5's and ultralytics' `Ensemble`: several models whose candidates go through one NMS."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from detattack.core.boxes import Objects
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.yolo.base import Decoded, YoloDetector
from detattack.detection.adapters.yolo.sources import Source
from detattack.errors import InputError
from detattack.settings import Model


class EnsembleDetector(YoloDetector):
    """The members' candidates side by side, and the sum of their losses.

    Args:
        source: its first model, and what is recorded about it.
        settings: the user's.
        members: the adapters of its models.
    """

    def __init__(self, source: Source, settings: Model, members: Sequence[YoloDetector]) -> None:
        first, strides = members[0], [stride for member in members for stride in member.strides]
        if any(
            one.head_classes != first.head_classes or one.oriented != first.oriented or not one.suppresses
            for one in members
        ):
            raise InputError("the models of an ensemble must use NMS, and have the same classes and kind of box")
        super().__init__(source, settings, first.head_classes, strides, yolov5=first.predicting.yolov5)
        self._members, self.oriented, self.device = members, first.oriented, first.device
        self.digest = hashlib.sha256("".join(member.digest for member in members).encode()).hexdigest()
        self.loss_parts = tuple(part for part in first.loss_parts if all(part in one.loss_parts for one in members))

    def decode(self, inputs: Tensor) -> Decoded:
        parts = [member.decode(inputs) for member in self._members]
        return Decoded(torch.cat([part.shapes for part in parts], 1), torch.cat([part.scores for part in parts], 1))

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        heads = [member.candidates(inputs, layout)[0] for member in self._members]
        objectness = [head.objectness for head in heads if head.objectness is not None]
        joined = Candidates(
            torch.cat([head.logits for head in heads], 1),
            lambda: torch.cat([head.shapes for head in heads], 1),
            torch.cat(objectness, 1) if len(objectness) == len(heads) else None,
            oriented=self.oriented,
        )
        return [joined]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        parts = [member.losses(inputs, layout, targets, rng) for member in self._members]
        return {name: torch.stack([part[name] for part in parts]).sum(0) for name in self.loss_parts}
