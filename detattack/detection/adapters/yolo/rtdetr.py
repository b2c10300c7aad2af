"""ultralytics' RT-DETR: a YOLO layer list under a transformer decoder, whose queries need no NMS."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detattack.core.boxes import Detections, Objects, extent
from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.whole_gradient import WholeGradient
from detattack.detection.adapters.yolo import compat
from detattack.detection.adapters.yolo.base import Decoded, YoloDetector
from detattack.detection.adapters.yolo.layers import as_in_training, without_head
from detattack.detection.adapters.yolo.predicting import LEAST_STRIDE, ONE_TO_ONE, chosen_head
from detattack.detection.adapters.yolo.sources import Source
from detattack.settings import Model


class QueryDetector(YoloDetector):
    """The decoder always runs in float32: its sampling points, and its choice of queries, need the precision.

    Args:
        source: a frozen model, and what is recorded about it.
        settings: the user's.
    """

    loss_parts = ("box", "class")
    suppresses = False

    def __init__(self, source: Source, settings: Model) -> None:
        layers: list[Any] = list(source.network.get_submodule("model").children())
        chosen_head(settings, source, (ONE_TO_ONE,))
        super().__init__(source, settings, layers[-1].nc, [LEAST_STRIDE], yolov5=False)
        self.predicting = replace(self.predicting, agnostic=False)  # its predictor does not read that setting
        del self.settings["iou"]
        self._adopt(nn.ModuleDict({"body": without_head(layers), "head": layers[-1]}), settings.precision)

    def layout(self, size: Size) -> Layout:
        return Layout(self.predicting.imgsz, self.predicting.imgsz)  # stretched, with no padding

    def _checked(self, network: Any, inputs: Tensor) -> Any:
        return network.body(inputs)

    def _stages(self, network: Any, inputs: Tensor, *, every_layer: bool = False) -> tuple[Tensor, Tensor]:
        """(stage, batch, query, ·) boxes and logits: the encoder's, then the decoder's last or `every_layer`.

        A box is its centre and size as fractions of the input.
        """
        head, features = self.model.head, [level.float() for level in network.body(inputs)]
        head.shapes = []  # drops its cached reference boxes, which may have been made in inference mode
        if every_layer:
            with as_in_training(head, head.decoder), WholeGradient():
                raw = head(features)  # with no labels, it adds no denoising queries
        else:
            _, raw = head(features)
        boxes, logits, encoder_boxes, encoder_logits, _ = raw
        return torch.cat([encoder_boxes[None], boxes]), torch.cat([encoder_logits[None], logits])

    def _last_stage(self, network: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Corners in the network's pixels, and logits."""
        boxes, logits = self._stages(network, inputs)
        size = inputs.shape[2], inputs.shape[3]
        return box_convert(boxes[-1], "cxcywh", "xyxy") * constant(extent(size), boxes), logits[-1]

    def _decoded(self, network: Any, inputs: Tensor) -> Decoded:
        boxes, logits = self._last_stage(network, inputs)
        return Decoded(boxes, logits.sigmoid())

    def _most_ranked(self, candidates: int) -> int:
        return self.model.head.num_queries

    def _in_picture(self, shapes: Tensor, scores: Tensor, labels: Tensor, layout: Layout, size: Size) -> Detections:
        return Detections(layout.to_fractions(shapes) * shapes.new_tensor(extent(size)), scores, labels)  # not clipped

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        boxes, logits = self._last_stage(self.fast, self._fed(inputs))
        return [Candidates(self._reported(logits), lambda: boxes, fixed=False, queries=True)]

    @cached_property
    def _criterion(self) -> nn.Module:
        return compat.query_loss(self.head_classes)

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        """The loss of every stage, without the random denoising queries, which are copies of the labels."""
        boxes, logits = self._stages(self.fast, self._fed(inputs), every_layer=True)
        box_losses, class_losses = [], []
        for image_boxes, image_logits, objects in zip(boxes.split(1, 1), logits.split(1, 1), targets):
            fractions = box_convert(objects.boxes, "xyxy", "cxcywh") / constant(extent(layout.padded), boxes)
            labels = {"cls": objects.labels, "bboxes": fractions, "gt_groups": [len(objects)]}
            parts = self._criterion(image_boxes, image_logits, labels)
            class_losses.append(parts.pop("loss_class") + parts.pop("loss_class_aux"))
            box_losses.append(torch.stack(list(parts.values())).sum())
        return {"box": torch.stack(box_losses), "class": torch.stack(class_losses)}
