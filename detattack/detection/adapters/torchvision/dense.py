"""torchvision's one-stage detectors: RetinaNet, FCOS, SSD and SSDLite."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou, clip_boxes_to_image

from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.torchvision.base import Features, TorchvisionDetector

type Outputs = dict[str, Tensor]
"""The head's outputs by torchvision's names, each (batch, anchor, channel)."""

_LOSS_PARTS = {"classification": "class", "bbox_regression": "box", "bbox_ctrness": "objectness"}


class RetinaNetDetector(TorchvisionDetector):
    """RetinaNet. The other one-stage detectors differ from it in their scores and losses."""

    loss_parts: tuple[str, ...] = ("box", "class")

    def _dense_head(self, model: Any) -> Any:
        return model.head

    def _label_count(self, probe: Tensor) -> int:
        return self._probe(self.model, probe)["cls_logits"].shape[2]

    def _outputs(self, features: Features) -> Outputs:
        return {name: values.float() for name, values in self.fast.head(list(features.values())).items()}

    def _logits(self, outputs: Outputs) -> Tensor:
        return self._real_classes(outputs["cls_logits"])

    def _decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.model.box_coder.decode_single(offsets, anchors)

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        images, features = self._backbone(inputs)
        outputs = self._outputs(features)

        def locate() -> Tensor:
            anchors = self._anchors(self.model.anchor_generator, images, features)
            boxes = torch.stack([self._decoded(offsets, anchors) for offsets in outputs["bbox_regression"]])
            return clip_boxes_to_image(boxes, layout.size)

        return [Candidates(self._logits(outputs), locate)]

    def _native(self, outputs: Outputs, anchors: Tensor, features: Features, target: Outputs) -> Outputs:
        return self.model.compute_loss([target], outputs, [anchors])

    def _image_losses(self, images: ImageList, features: Features, target: dict[str, Tensor]) -> dict[str, Tensor]:
        anchors = self._anchors(self.model.anchor_generator, images, features)
        losses = self._native(self._outputs(features), anchors, features, target)
        return {_LOSS_PARTS[name]: value for name, value in losses.items()}


class FCOSDetector(RetinaNetDetector):
    """FCOS, whose score is the geometric mean of the class's probability and the centreness."""

    loss_parts = ("box", "objectness", "class")

    def _logits(self, outputs: Outputs) -> Tensor:
        log_score = (F.logsigmoid(super()._logits(outputs)) + F.logsigmoid(outputs["bbox_ctrness"])) / 2
        return log_score - torch.log(1e-7 - torch.expm1(log_score))

    def _decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.model.box_coder.decode(offsets, anchors)

    def _native(self, outputs: Outputs, anchors: Tensor, features: Features, target: Outputs) -> Outputs:
        counts = [level.shape[2] * level.shape[3] for level in features.values()]
        return self.model.compute_loss([target], outputs, [anchors], counts)


class SSDDetector(RetinaNetDetector):
    """SSD and SSDLite."""

    softmax = True

    def _native(self, outputs: Outputs, anchors: Tensor, features: Features, target: Outputs) -> Outputs:
        if len(target["boxes"]):
            matches = self.model.proposal_matcher(box_iou(target["boxes"], anchors))
            return self.model.compute_loss([target], outputs, [anchors], [matches])
        # SSD counts three background anchors for each one on an object, which here would be none. So all count.
        background = -outputs["cls_logits"].log_softmax(2)[..., 0].sum()
        return {"classification": background, "bbox_regression": torch.zeros_like(background)}
