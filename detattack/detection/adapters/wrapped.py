"""Adapters for a model of any framework: a function that predicts, or a module that gives candidates."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detattack.core.boxes import Detections
from detattack.core.modules import frozen_copy, weights_digest
from detattack.core.pixels import Picture, to_tensor
from detattack.detection.adapters import nms
from detattack.detection.adapters.base import Candidates, Detector, Layout, Predictor
from detattack.errors import InputError
from detattack.settings import Model

Names = Sequence[str] | Mapping[int, str]


def _listed(names: Names) -> list[str]:
    if isinstance(names, str) or not len(names):
        raise InputError("names must list the model's classes, in the order of its labels")
    if isinstance(names, Mapping):  # a label that has no name keeps its place
        return [str(names.get(label, label)) for label in range(max(names) + 1)]
    return [str(name) for name in names]


class FunctionPredictor(Predictor):
    """What `wrap_predictor` returns."""

    def __init__(self, function: Callable[[Picture], Any], names: Names) -> None:
        self.function, self.names = function, _listed(names)

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        # A copy, since functions often draw on the picture that they are given.
        return [Detections.of(self.function(picture.copy())).best_first() for picture in pictures]


class ModuleDetector(Detector):
    """What `wrap_module` returns."""

    def __init__(self, module: nn.Module, names: Names, device: torch.device) -> None:
        self.names, self.device = _listed(names), device
        self.module = frozen_copy(module, device)
        self.digest = weights_digest(self.module)
        self.settings = {"iou": nms.USUAL_IOU, "max_det": nms.USUAL_MAX_DET}

    def _outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.module(inputs.clone(memory_format=torch.contiguous_format))
        parts = outputs if isinstance(outputs, tuple | list) else [outputs]
        shapes = [tuple(getattr(part, "shape", ())) for part in parts]
        count = shapes[0][1:2] if shapes else ()
        if shapes != [(len(inputs), *count, 4), (len(inputs), *count, len(self.names))]:
            raise InputError(
                f"the module must return corners (batch, n, 4) and scores (batch, n, {len(self.names)}), "
                f"but for a batch of {len(inputs)} it returned {', '.join(map(str, shapes))}"
            )
        return parts[0].float(), parts[1].float()

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        boxes, scores = self._outputs(inputs)
        # The small terms keep a gradient where a score has rounded to 0 or 1.
        logits = torch.log(scores + 1e-30) - torch.log(1 - scores + 1e-7)
        return [Candidates(logits, lambda: boxes, fixed=False)]  # nothing says that the module's candidates are anchors

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        found = []
        for boxes, scores in zip(*self._outputs(to_tensor(pictures, self.device))):
            if not ((scores >= 0) & (scores <= 1)).all():
                raise InputError("the module's scores must lie in [0, 1]; apply its sigmoid or softmax to the logits")
            index, labels = nms.ranked(scores, multi_label=False)
            boxes, scores = boxes[index], scores[index, labels]
            kept = nms.survivors(boxes, scores, labels, self.settings["iou"], self.settings["max_det"])
            found.append(Detections.of(torch.column_stack([boxes, scores, labels])[kept]))
        return [each.clipped(pictures[0].shape[:2]) for each in found]


def wrap_predictor(function: Callable[[Picture], Any], names: Names) -> Predictor:
    """Make a victim of any function. It can be scored, but has no gradient to attack.

    Args:
        function: takes one (height, width, 3) uint8 RGB array, and returns `Detections`, or rows of x1, y1, x2, y2,
            score and class in that picture's pixels. Include low scores, since AP counts them.
        names: the classes, in the order of the labels.
    """
    return FunctionPredictor(function, names)


def wrap_module(module: nn.Module, names: Names) -> Detector:
    """Make a detector of a module that gives candidates before NMS. The module is copied, and stays on its device.

    Its detections are each candidate's best class from a score of 0.001, after class-wise NMS.

    Args:
        module: maps an RGB batch in [0, 1], of any size, to a pair: corners in its input's pixels (batch, n, 4), and
            scores in [0, 1] (batch, n, class). Any resizing and normalising is its own work.
        names: the classes, in the order of the scores.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"wrap_module takes an nn.Module, not a {type(module).__name__}")
    return ModuleDetector(module, names, next(module.parameters(), torch.empty(0)).device)


def load(model: Model, device: torch.device) -> Predictor:
    """A `Predictor` that the user made, with the settings of `model`. The user's own object is not changed."""
    given: Predictor = model.source
    changes = {name: value for name in ("iou", "max_det") if (value := getattr(model, name)) is not None}
    if isinstance(given, ModuleDetector) and given.device != device:
        given = ModuleDetector(given.module, given.names, device)
    if changes:
        given = copy.copy(given)
        given.settings = {**given.settings, **changes}
    return given
