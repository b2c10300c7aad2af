"""Anchor-based YOLOv5 and its forks, with any number of heads and anchors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from detattack.core.boxes import Objects
from detattack.core.devices import constant
from detattack.core.modules import watching
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout, joint_logit, picked
from detattack.detection.adapters.yolo.anchor_head import (
    BOX,
    FIRST_CLASS,
    OBJECTNESS,
    AnchorHead,
    cell_boxes,
    pixel_boxes,
)
from detattack.detection.adapters.yolo.base import Decoded, YoloDetector
from detattack.detection.adapters.yolo.checkpoints import attributes
from detattack.detection.adapters.yolo.compat import metrics
from detattack.detection.adapters.yolo.layers import as_in_training
from detattack.detection.adapters.yolo.predicting import ONE_TO_MANY, chosen_head
from detattack.detection.adapters.yolo.sources import Source
from detattack.errors import InputError
from detattack.settings import Model

_USUAL_HYP = {
    "box": 0.05,
    "obj": 1.0,
    "cls": 0.5,
    "anchor_t": 4.0,
    "obj_pw": 1.0,
    "cls_pw": 1.0,
    "fl_gamma": 0.0,
    "label_smoothing": 0.0,
}
"""YOLOv5's default hyperparameters of the loss, for a model that records none."""
_BALANCE_OF_THREE, _BALANCE = (4.0, 1.0, 0.4), (4.0, 1.0, 0.25, 0.06, 0.02)
"""YOLOv5's weights of the objectness loss at each level, the finest first."""
_FOCAL_ALPHA = 0.25
"""The weight of positives in YOLOv5's focal loss."""
_OWN_AND_NEIGHBOURS = (0, 0), (1, 0), (0, 1)


def find_head(model: nn.Module) -> Any:
    """The last module of `model` that has (level, anchor, 2) anchors, or None.

    Args:
        model: a whole network.
    """
    heads = (module for module in model.modules() if _has_anchors(module))
    return next(reversed(list(heads)), None)


def _has_anchors(module: nn.Module) -> bool:
    """RT-DETR's decoder keeps reference boxes of four columns under the same name."""
    return getattr(getattr(module, "anchors", None), "shape", ())[2:] == (2,)


class AnchorDetector(YoloDetector):
    """Runs the model's own forward pass, so a fork's changed layers count.

    Args:
        source: a frozen model, and what is recorded about it.
        settings: the user's.
    """

    def __init__(self, source: Source, settings: Model) -> None:
        head, hyp = find_head(source.network), attributes(source.about.get("hyp"))
        chosen_head(settings, source, (ONE_TO_MANY,))
        super().__init__(source, settings, head.nc, head.stride.tolist(), yolov5=True)
        self._anchors = head.anchors.float()
        self._hyp = {key: float(hyp.get(key, usual)) for key, usual in _USUAL_HYP.items()}
        self._used, self._mask_channels = FIRST_CLASS + head.nc, getattr(head, "nm", 0)
        if isinstance(head, AnchorHead):
            head._modules.pop("proto", None)  # a segmentation model's, which draws only masks
            _refuse_unused_weights(source.network, self._probe())
        self._adopt(source.network, settings.precision)
        self.decode(self._probe())  # refuses a head of another kind now, and not in the middle of a run

    def _decoded(self, network: Any, inputs: Tensor) -> Decoded:
        output = network(inputs)
        rows = (output if isinstance(output, Tensor) else output[0]).float()
        if rows.ndim != 3 or rows.shape[2] != self._used + self._mask_channels:
            raise InputError(
                f"its head gives {tuple(rows.shape)}, not a box, objectness and {self.head_classes} classes"
            )
        scores = rows[..., OBJECTNESS, None] * rows[..., FIRST_CLASS : self._used]
        return Decoded(box_convert(rows[..., BOX], "cxcywh", "xyxy"), scores)

    def _levels(self, network: Any, inputs: Tensor) -> list[Tensor]:
        """For each level, (batch, anchor, row, column, channel). YOLOv7's auxiliary levels, which follow, are cut."""
        with as_in_training(find_head(network)):
            output = network(inputs)
        levels = output[0] if self._mask_channels and not isinstance(output[0], Tensor) else output
        levels = [level.float() for level in levels[: len(self.strides)]]
        return [level[..., : self._used] for level in levels] if self._mask_channels else levels

    def _checked(self, network: Any, inputs: Tensor) -> Any:
        return self._levels(network, inputs)  # forks decode in place, which leaves no gradient

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        levels = self._levels(self.fast, self._fed(inputs))
        scores = torch.cat([level[..., OBJECTNESS:].flatten(1, 3) for level in levels], 1)

        def locate() -> Tensor:
            return box_convert(pixel_boxes(levels, self._anchors, self.strides), "cxcywh", "xyxy")

        objectness, classes = scores[..., :1].contiguous(), scores[..., 1:].contiguous()
        return [Candidates(self._reported(joint_logit(objectness, classes)), locate, objectness.squeeze(2))]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        levels = self._levels(self.fast, self._fed(inputs))
        balance = _BALANCE_OF_THREE if len(levels) == len(_BALANCE_OF_THREE) else _BALANCE + _BALANCE[-1:] * len(levels)
        objects = Objects.padded(targets)
        parts = [self._level_losses(*level, objects) for level in zip(levels, self._anchors, self.strides)]
        box, objectness, classes = (torch.stack(part, 1) for part in zip(*parts))
        return {
            "box": self._hyp["box"] * box.sum(1),
            "objectness": self._hyp["obj"] * (objectness * constant(balance[: len(levels)], objectness)).sum(1),
            "class": self._hyp["cls"] * classes.sum(1),
        }

    def _level_losses(self, raw: Tensor, anchors: Tensor, stride: float, objects: Objects) -> tuple[Tensor, ...]:
        """Each image's box, objectness and class loss at one level. Matches are (image, object, anchor, cell)."""
        height, width = raw.shape[2:4]
        boxes = objects.boxes[:, :, None, None] / stride
        centres, sizes = box_convert(boxes, "xyxy", "cxcywh").chunk(2, -1)
        fits = (sizes / anchors[:, None]).log().abs().amax(-1).exp() < self._hyp["anchor_t"]
        # An object belongs to its own cell and to the nearer neighbour along each axis.
        own, neighbours = centres.floor(), constant(_OWN_AND_NEIGHBOURS, raw)
        moves = (centres - own - 0.5).sign() * neighbours
        cells = own + moves
        usable = ((cells >= 0) & (cells < constant((width, height), raw)) & (moves.abs() == neighbours)).all(-1)
        matches = fits & usable & objects.present[..., None, None]
        column, row = cells.long().unbind(-1)
        index = ((torch.arange(len(anchors), device=raw.device)[:, None] * height + row) * width + column) * matches
        matched = picked(raw.flatten(1, 3), index)
        corners = box_convert(cell_boxes(matched, cells, anchors[:, None]), "cxcywh", "xyxy")
        errors = 1 - metrics.bbox_iou(corners, boxes, xywh=False, CIoU=True)[..., 0]

        def mean_of_matches(values: Tensor) -> Tensor:
            return torch.where(matches, values, 0).sum((1, 2, 3)) / matches.sum((1, 2, 3)).clamp(min=1)

        objectness = raw[..., OBJECTNESS].flatten(1)
        overlap = torch.where(matches, 1 - errors.detach(), 0)
        wanted = torch.zeros_like(objectness).scatter_reduce_(1, index.flatten(1), overlap.flatten(1), "amax")
        smoothing, logits = self._hyp["label_smoothing"], matched[..., FIRST_CLASS:]
        labels = objects.labels[..., None, None, None] == torch.arange(self.head_classes, device=raw.device)
        labels = (labels * (1 - smoothing) + smoothing / 2).expand_as(logits)
        return (
            mean_of_matches(errors),
            self._cross_entropy(objectness, wanted, self._hyp["obj_pw"]),
            mean_of_matches(self._cross_entropy(logits, labels, self._hyp["cls_pw"])) * (self.head_classes > 1),
        )

    def _cross_entropy(self, logits: Tensor, wanted: Tensor, positive_weight: float) -> Tensor:
        """The mean over the last axis."""
        weight = constant(positive_weight, logits)
        errors = F.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
        if gamma := self._hyp["fl_gamma"]:
            scores = logits.sigmoid()
            balance = 1 - _FOCAL_ALPHA - (1 - 2 * _FOCAL_ALPHA) * wanted
            errors = errors * balance * (wanted + scores - 2 * wanted * scores) ** gamma
        return errors.mean(-1)


def _refuse_unused_weights(model: nn.Module, probe: Tensor) -> None:
    """A fork may change a layer and keep its name. Weights that our version of it never runs give that away."""
    ran: set[nn.Module] = set()

    def note(module: nn.Module, inputs: tuple, output: Any) -> None:
        ran.update(module.modules() if isinstance(module, nn.MultiheadAttention) else [module])

    with watching(model, note):
        model(probe)
    for name, module in model.named_modules():
        own_weights = set(dict(module.named_parameters(recurse=False))) - {"relative_position_bias_table"}
        if own_weights and (module not in ran or not type(module).__module__.startswith("torch.")):
            raise InputError(
                f"its layer {name.removeprefix('model.')} has weights that stock YOLOv5 does not use; "
                "point --model-code at the fork's source folder"
            )
