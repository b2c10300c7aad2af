"""Anchor-based YOLOv5 and its forks, with any number of heads and anchors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, complete_box_iou_loss

from detattack.core.boxes import Objects
from detattack.core.modules import watching
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout, joint_logit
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
        total = inputs.new_zeros(len(inputs), 3)
        for raw, anchors, stride, weight in zip(levels, self._anchors, self.strides, balance):
            parts = [self._level_loss(image, objects, anchors, stride) for image, objects in zip(raw, targets)]
            total = total + torch.stack(parts) * total.new_tensor([1, weight, 1])
        box, objectness, classes = (total * total.new_tensor([self._hyp[key] for key in ("box", "obj", "cls")])).T
        return {"box": box, "objectness": objectness, "class": classes}

    def _level_loss(self, raw: Tensor, objects: Objects, anchors: Tensor, stride: float) -> Tensor:
        """Box, objectness and class loss of one image at one level."""
        _, height, width, _ = raw.shape
        centres, sizes = (box_convert(objects.boxes, "xyxy", "cxcywh") / stride)[:, None].chunk(2, 2)
        fits = (sizes / anchors).log().abs().amax(2).exp() < self._hyp["anchor_t"]
        # An object belongs to its own cell and to the nearer neighbour along each axis.
        own = centres.floor()
        toward = (centres - own - 0.5).sign()
        cells = own + toward * own.new_tensor([[0, 0], [1, 0], [0, 1]])
        usable = ((cells >= 0) & (cells < own.new_tensor([width, height]))).all(2)
        usable[:, 1:] &= toward[:, 0] != 0
        target, anchor, neighbour = (fits[:, :, None] & usable[:, None]).nonzero().T
        wanted = raw.new_zeros(raw.shape[:3])
        box_loss = class_loss = raw.new_zeros(())
        if len(target):
            cell = cells[target, neighbour]
            column, row = cell.long().T
            matched = raw[anchor, row, column]
            corners = box_convert(cell_boxes(matched, cell, anchors[anchor]), "cxcywh", "xyxy")
            errors = complete_box_iou_loss(corners, objects.boxes[target] / stride)
            box_loss = errors.mean()
            wanted.view(-1).scatter_reduce_(0, (anchor * height + row) * width + column, 1 - errors.detach(), "amax")
            if self.head_classes > 1:
                smoothing = self._hyp["label_smoothing"]
                labels = F.one_hot(objects.labels[target], self.head_classes) * (1 - smoothing) + smoothing / 2
                class_loss = self._cross_entropy(matched[:, FIRST_CLASS:], labels, self._hyp["cls_pw"])
        objectness_loss = self._cross_entropy(raw[..., OBJECTNESS], wanted, self._hyp["obj_pw"])
        return torch.stack([box_loss, objectness_loss, class_loss])

    def _cross_entropy(self, logits: Tensor, wanted: Tensor, positive_weight: float) -> Tensor:
        weight = logits.new_tensor(positive_weight)
        errors = F.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
        if gamma := self._hyp["fl_gamma"]:
            scores = logits.sigmoid()
            balance = 1 - _FOCAL_ALPHA - (1 - 2 * _FOCAL_ALPHA) * wanted
            errors = errors * balance * (wanted + scores - 2 * wanted * scores) ** gamma
        return errors.mean()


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
