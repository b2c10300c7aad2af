"""Anchor-based YOLOv5 and its forks, with any number of heads and anchors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, complete_box_iou_loss

from detattack.core.boxes import Objects
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout, joint_logit
from detattack.detection.adapters.yolo.base import YoloDetector
from detattack.errors import InputError
from detattack.settings import Model

_USUAL = {"box": 0.05, "obj": 1.0, "cls": 0.5, "anchor_t": 4.0, "obj_pw": 1.0, "cls_pw": 1.0, "fl_gamma": 0.0}


def _cell_boxes(raw: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
    """Centre and size, in cells."""
    squashed = 2 * raw[..., :4].sigmoid()
    return torch.cat([squashed[..., :2] - 0.5 + cells, squashed[..., 2:].square() * anchors], -1)


def _pixel_boxes(levels: Sequence[Tensor], anchors: Tensor, strides: Sequence[float]) -> Tensor:
    boxes = []
    for raw, sizes, stride in zip(levels, anchors, strides):
        rows, columns = (torch.arange(length, device=raw.device) for length in raw.shape[2:4])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        boxes.append((_cell_boxes(raw, cells, sizes[:, None, None]) * stride).flatten(1, 3))
    return torch.cat(boxes, 1)


class AnchorHead(nn.Module):
    """Takes the place of a checkpoint's `Detect`, and answers as it does."""

    m: nn.ModuleList
    anchors: Tensor
    stride: Tensor

    def forward(self, features: list[Tensor]) -> Any:
        count = self.anchors.shape[1]
        raw = [conv(level).unflatten(1, (count, -1)).permute(0, 1, 3, 4, 2) for conv, level in zip(self.m, features)]
        if self.training:
            return raw
        scores = torch.cat([level[..., 4:].flatten(1, 3) for level in raw], 1).sigmoid()
        return torch.cat([_pixel_boxes(raw, self.anchors, self.stride.tolist()), scores], 2), raw


def find_head(model: nn.Module) -> Any:
    """The last module with (level, anchor, 2) anchors, or None."""
    heads = (module for module in model.modules() if getattr(getattr(module, "anchors", None), "ndim", 0) == 3)
    return next(reversed(list(heads)), None)


class AnchorDetector(YoloDetector):
    """Runs the model's own forward pass, so a fork's changed layers count."""

    def __init__(self, model: nn.Module, names: list[str], hyp: Mapping[str, Any], settings: Model) -> None:
        head = find_head(model)
        self._anchors = head.anchors.float()
        self._hyp = {key: float(hyp.get(key, usual)) for key, usual in {**_USUAL, "label_smoothing": 0.0}.items()}
        super().__init__(model, names, head.stride.tolist(), settings)

    def _decoded(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = model(inputs)
        rows = (output if isinstance(output, Tensor) else output[0]).float()
        if rows.ndim != 3 or rows.shape[2] != 5 + len(self.names):
            raise InputError(f"its head gives {tuple(rows.shape)}, not a box, objectness and {len(self.names)} classes")
        return box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:5] * rows[..., 5:]

    def _outputs(self, model: nn.Module, inputs: Tensor) -> list[Tensor]:
        """For each level, (batch, anchor, row, column, 5 + classes)."""
        head = find_head(model)
        head.training = True  # the head alone: it then skips its decoding, which forks do in place
        try:
            return [level.float() for level in model(inputs)[: len(self.strides)]]
        finally:
            head.training = False

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        levels = self._outputs(self.fast, inputs)
        scores = torch.cat([level[..., 4:].flatten(1, 3) for level in levels], 1)

        def locate() -> Tensor:
            return box_convert(_pixel_boxes(levels, self._anchors, self.strides), "cxcywh", "xyxy")

        objectness, classes = scores[..., :1].contiguous(), scores[..., 1:].contiguous()
        return [Candidates(joint_logit(objectness, classes), locate, objectness[..., 0])]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        levels = self._outputs(self.fast, inputs)
        balance = [4.0, 1.0, 0.4] if len(levels) == 3 else [4.0, 1.0, 0.25, 0.06] + [0.02] * len(levels)
        total = inputs.new_zeros(len(inputs), 3)
        for raw, anchors, stride, weight in zip(levels, self._anchors, self.strides, balance):
            parts = [self._level_loss(image, objects, anchors, stride) for image, objects in zip(raw, targets)]
            total = total + torch.stack(parts) * total.new_tensor([1, weight, 1])
        box, objectness, classes = (total * total.new_tensor([self._hyp[key] for key in ("box", "obj", "cls")])).T
        return {"box": box, "objectness": objectness, "class": classes}

    def _level_loss(self, raw: Tensor, objects: Objects, anchors: Tensor, stride: float) -> Tensor:
        """Box, objectness and class loss of one image at one level."""
        _, height, width, _ = raw.shape
        boxes = box_convert(objects.boxes, "xyxy", "cxcywh") / stride
        fits = (boxes[:, None, 2:] / anchors).log().abs().amax(2).exp() < self._hyp["anchor_t"]
        # An object belongs to its own cell and to the nearer neighbour along each axis.
        own = boxes[:, None, :2].floor()
        toward = (boxes[:, None, :2] - own - 0.5).sign()
        cells = own + toward * boxes.new_tensor([[0, 0], [1, 0], [0, 1]])
        usable = ((cells >= 0) & (cells < boxes.new_tensor([width, height]))).all(2)
        usable[:, 1:] &= toward[:, 0] != 0
        target, anchor, neighbour = (fits[:, :, None] & usable[:, None]).nonzero().T
        wanted = raw.new_zeros(raw.shape[:3])
        box_loss = class_loss = raw.new_zeros(())
        if len(target):
            cell = cells[target, neighbour]
            column, row = cell.long().T
            matched = raw[anchor, row, column]
            corners = box_convert(_cell_boxes(matched, cell, anchors[anchor]), "cxcywh", "xyxy")
            errors = complete_box_iou_loss(corners, objects.boxes[target] / stride)
            box_loss = errors.mean()
            wanted.view(-1).scatter_reduce_(0, (anchor * height + row) * width + column, 1 - errors.detach(), "amax")
            if len(self.names) > 1:
                smoothing = self._hyp["label_smoothing"]
                labels = F.one_hot(objects.labels[target], len(self.names)) * (1 - smoothing) + smoothing / 2
                class_loss = self._cross_entropy(matched[:, 5:], labels, self._hyp["cls_pw"])
        return torch.stack([box_loss, self._cross_entropy(raw[..., 4], wanted, self._hyp["obj_pw"]), class_loss])

    def _cross_entropy(self, logits: Tensor, wanted: Tensor, positive_weight: float) -> Tensor:
        weight = logits.new_tensor(positive_weight)
        errors = F.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
        if gamma := self._hyp["fl_gamma"]:
            scores = logits.sigmoid()
            errors = errors * (0.75 - 0.5 * wanted) * (wanted + scores - 2 * wanted * scores) ** gamma
        return errors.mean()
