"""Anchor-free models whose own forward pass has to run: forks such as YOLOv9, and YOLO-World and YOLOE."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.yolo.anchor_free import CellDetector, Cells, by_cell
from detattack.detection.adapters.yolo.base import Decoded
from detattack.detection.adapters.yolo.compat import tasks
from detattack.detection.adapters.yolo.layers import as_in_training
from detattack.detection.adapters.yolo.sources import Source
from detattack.errors import InputError, out_of_memory
from detattack.settings import Model

_SAME_BOX, _SAME_SCORE = 0.05, 1e-3
"""In pixels, and as a share of the score: how closely our decoding must agree with the model's own."""
_TINY = torch.finfo(torch.float32).tiny


def find_head(model: Any) -> Any:
    """The last module of `model` that has classes and distance bins, or None.

    Args:
        model: a whole network.
    """
    heads = [module for module in model.modules() if hasattr(module, "nc") and hasattr(module, "reg_max")]
    return heads[-1] if heads else None


def _main(output: Any) -> Any:
    """The part of a head's answer that makes the detections, as a tensor, a list of levels or a dictionary.

    A tuple has it first, before raw levels or masks. YOLOv9 lists its heads with the auxiliary ones first.
    """
    if isinstance(output, Mapping) and "one2many" in output:
        return _main(output["one2many"])
    if isinstance(output, tuple):
        return _main(output[0])
    if isinstance(output, list) and getattr(output[-1], "ndim", None) != 4:
        return _main(output[-1])
    return output


def _as_plain_head(head: Any, *, one_to_one: bool) -> None:
    """Make a head that has an NMS-free twin answer with all its cells, from the branches of the one or the other."""
    if one_to_one:
        for name, branch in list(head.named_children()):
            setattr(head, name.removeprefix("one2one_"), branch)
    head.end2end = False


class ForkDetector(CellDetector):
    """Predicts with the model's own decoding.

    Where YOLOv8's decoding of its raw levels gives the same, they are the candidates, and the model has a native loss.
    Otherwise the candidates are its decoded output, and it has none.

    Args:
        source: a frozen model, and what is recorded about it.
        settings: the user's.
    """

    def __init__(self, source: Source, settings: Model) -> None:
        head = find_head(source.network)
        if hasattr(head, "lrpc"):
            raise InputError("a prompt-free YOLOE, whose candidates change from image to image, is not supported")
        if isinstance(source.network, tasks.YOLOEModel) and not head.is_fused and source.about.get("pe") is None:
            raise InputError("a YOLOE with no prompts, which detects nothing; call its `set_classes` first")
        super().__init__(source, settings, head)
        self._choose_head(source, settings, head, nms_free_first=bool(getattr(head, "end2end", False)))
        if getattr(head, "one2one_cv2", None) is not None:
            _as_plain_head(head, one_to_one=not self.suppresses)
        self._usual = self._decodes_as_usual(source.network)
        if not self._usual:
            self.loss_parts = ()
        # In bfloat16 a decoded box would be pixels off.
        self._adopt(source.network, settings.precision if self._usual else "float32")

    def _decoded(self, network: Any, inputs: Tensor) -> Decoded:
        output, classes = _main(network(inputs)), self.head_classes
        if not isinstance(output, Tensor) or output.ndim != 3 or output.shape[1] < 4 + classes:
            given = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(f"its head gives {given}, not (batch, 4 + {classes} classes, candidate)")
        boxes, scores, rest = output.float().transpose(1, 2).tensor_split((4, 4 + classes), 2)
        return Decoded(torch.cat([boxes, rest], 2) if self.oriented else box_convert(boxes, "cxcywh", "xyxy"), scores)

    def _cells(self, network: Any, inputs: Tensor) -> Cells:
        with as_in_training(find_head(network)):
            output = network(inputs)
        raw = _main(output)
        if isinstance(raw, Mapping):
            logits, distances = (raw[name].transpose(1, 2).float() for name in ("scores", "boxes"))
            angles = (lambda: raw["angle"].transpose(1, 2).float()) if self.oriented else None
            return Cells(raw["feats"], logits, lambda: distances, angles)
        distances, logits = by_cell(raw).split((4 * self._bins, self.head_classes), 2)
        angles = (lambda: output[1].transpose(1, 2).float()) if self.oriented else None  # they follow the levels
        return Cells(raw, logits, lambda: distances, angles)

    @torch.no_grad()
    def _decodes_as_usual(self, network: Any) -> bool:
        own = self._decoded(network, self._probe())
        try:
            cells = self._cells(network, self._probe())
            same_boxes = torch.allclose(self._shapes(cells), own.shapes, atol=_SAME_BOX)
            return same_boxes and torch.allclose(cells.logits.sigmoid(), own.scores, rtol=_SAME_SCORE)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if out_of_memory(error):
                raise
            return False  # its raw output has another form

    def _checked(self, network: Any, inputs: Tensor) -> Any:
        if not self._usual:
            return super()._checked(network, inputs)
        cells = self._cells(network, inputs)
        return self._shapes(cells), cells.logits.sigmoid()

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        if self._usual:
            return super().candidates(inputs, layout)
        decoded = self._decoded(self.fast, self._fed(inputs))
        logits = decoded.scores.clamp(min=_TINY).log() - (1 - decoded.scores + torch.finfo().eps).log()
        return [Candidates(self._reported(logits), lambda: decoded.shapes, oriented=self.oriented)]
