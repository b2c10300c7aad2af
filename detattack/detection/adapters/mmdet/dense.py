"""mmdetection's one-stage detectors: RetinaNet, FCOS, YOLOX, RTMDet, and heads that decode as they do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detattack.core.modules import borrowed, probe_image
from detattack.detection.adapters.base import Candidates, Layout, joint_logit, one_against_rest
from detattack.detection.adapters.mmdet.base import MMDetector, flattened
from detattack.errors import InputError

# isort: split
from mmdet.models.dense_heads import YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample


def dense_candidates(head: Any, outputs: Sequence[Sequence[Tensor]], *, proposals: bool = False) -> Candidates:
    """From a dense head's class maps, box maps and, where it has them, objectness or centre-ness maps."""
    logits, offsets = flattened(outputs[0], head.cls_out_channels), flattened(outputs[1], 4)
    if not getattr(head, "use_sigmoid_cls", True):
        logits = one_against_rest(logits)
    objectness = logits[..., 0] if proposals else None
    if len(outputs) > 2:
        factor = flattened(outputs[2], 1)
        logits, objectness = joint_logit(factor, logits), factor[..., 0]

    def locate() -> Tensor:
        sizes, device = [level.shape[2:] for level in outputs[0]], logits.device
        if isinstance(head, YOLOXHead):
            priors = torch.cat(head.prior_generator.grid_priors(sizes, device=device, with_stride=True))
            return head._bbox_decode(priors, offsets)
        priors = torch.cat(head.prior_generator.grid_priors(sizes, device=device))
        return torch.stack([head.bbox_coder.decode(priors, image) for image in offsets])

    return Candidates(logits, locate, objectness, proposals=proposals, offsets=offsets)


class DenseDetector(MMDetector):
    def _check(self, model: Any) -> int:
        head: Any = getattr(model, "bbox_head", None)
        usual = all(
            getattr(type(head), method, None) is getattr(BaseDenseHead, method)
            for method in ("predict_by_feat", "_predict_by_feat_single")
        )
        if not usual and not isinstance(head, YOLOXHead):
            raise InputError(
                f"{type(model).__name__} with {type(head).__name__} is not supported: the head must decode its boxes "
                "as RetinaNet, FCOS, YOLOX or RTMDet do"
            )
        with borrowed(model):
            has_objectness = len(self._probe(model, probe_image(3, 128, 128, self.device))) > 2
        if not has_objectness:
            self.loss_parts = ("box", "class")
        return head.num_classes

    def _dense_head(self, model: Any) -> Any:
        return model.bbox_head

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        return [dense_candidates(self.fast.bbox_head, self.fast.bbox_head(self._pyramid(inputs)))]

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        head = self.model.bbox_head
        head.training = True  # the head alone: FCOS scales its boxes differently for the loss
        try:
            return head.loss(features, [sample])
        finally:
            head.training = False
