"""mmdetection's one-stage detectors, whose head scores every position of the feature maps."""

from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from mmdet.models.dense_heads import SSDHead
from mmdet.models.detectors import SingleStageDetector
from mmdet.structures import DetDataSample
from torch import Tensor

from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.mmdet import compat
from detattack.detection.adapters.mmdet.base import MMDetector, defined_by, unsupported
from detattack.detection.adapters.mmdet.dense_heads import DECODERS
from detattack.detection.adapters.whole_gradient import WholeGradient


def _decoding(head: Any) -> str:
    return defined_by(head, "predict_by_feat", "_predict_by_feat_single")


class DenseDetector(MMDetector):
    """A detector with one of the heads in `DECODERS`, or a head that inherits its decoding from one."""

    @classmethod
    def class_count(cls, model: Any) -> int:
        if _decoding(model.bbox_head) == "RPNHead":
            raise unsupported(model, None, "it only proposes regions, and has no classes")
        if _decoding(model.bbox_head) not in DECODERS:
            raise unsupported(model, model.bbox_head, "the head decodes its boxes in a way of its own")
        return model.bbox_head.num_classes

    def _drop_masks(self) -> None:
        if getattr(self.model, "mask_head", None) is not None:
            self.model.mask_head, self.model.predict = None, MethodType(SingleStageDetector.predict, self.model)

    def _probe(self, model: Any, images: Tensor) -> Any:
        features = model.extract_feat(images)
        # A copy that may predict must get through mmdet's decoding too. CenterNet's refuses channels-last maps.
        if features[0].dtype == torch.float32 and model.bbox_head.test_cfg:
            with torch.no_grad():
                sample = self._sample(images.shape[2:])
                sample.set_metainfo({"border": (0, 0, 0, 0)})
                model.bbox_head.predict(features, [sample])
        return model.bbox_head(features)

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        head, size = self.fast.bbox_head, self._sample(layout.padded).batch_input_shape
        features = self._pyramid(inputs)
        # VFNet and RepPoints let only a share of the gradient through to the points at which they sample.
        with WholeGradient() if hasattr(head, "gradient_mul") else nullcontext():
            outputs = head(features)
        return [DECODERS[_decoding(head)](head, outputs, size)]

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        head = self.model.bbox_head
        if isinstance(head, SSDHead) and not len(sample.gt_instances):
            # SSD trains on three background anchors for each object, so without objects its loss would be zero.
            logits = torch.cat([level.movedim(1, -1).reshape(-1, head.cls_out_channels) for level in head(features)[0]])
            return {"loss_cls": -logits.log_softmax(1)[:, -1]}
        with compat.setting(head, training=True):  # the head alone: FCOS and others return other maps for the loss
            return head.loss(features, [sample])
