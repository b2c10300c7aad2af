"""mmdetection's two-stage detectors: Faster, Mask and Cascade R-CNN, HTC and their kin, through every stage."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from mmdet.models.roi_heads import CascadeRoIHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms

from detattack.core.boxes import Objects, extent
from detattack.core.devices import constant
from detattack.detection.adapters.base import ABSENT, Candidates, Layout, one_against_rest, picked
from detattack.detection.adapters.mmdet import compat, dense_heads, roi_stages
from detattack.detection.adapters.mmdet.base import MMDetector, defined_by, unsupported

_PROBE_BOXES = (0.1, 0.2, 0.2, 0.35), (0.4, 0.1, 0.9, 0.5), (0.02, 0.03, 0.97, 0.99)
"""Small to large, as fractions of the probe, so that they are pooled from several levels."""


class TwoStageDetector(MMDetector):
    """A detector with a region proposal network (RPN), and RoI stages that score and refine its proposals."""

    @classmethod
    def class_count(cls, model: Any) -> int:
        rpn_head = getattr(model, "rpn_head", None)
        if rpn_head is None:
            raise unsupported(model, None, "it takes its proposals from a file, and they would not see the attack")
        if defined_by(rpn_head, "predict_by_feat", "_predict_by_feat_single") != "RPNHead":
            raise unsupported(model, rpn_head, "the head makes its proposals in a way of its own")
        roi_stages.check(model)
        return roi_stages.box_heads(model.roi_head)[-1].num_classes

    @property
    def final_head(self) -> Any:
        return self.model.roi_head

    def _drop_masks(self) -> None:
        self.model.roi_head.mask_head = None

    def _probe(self, model: Any, images: Tensor) -> Any:
        features, size = model.extract_feat(images), (images.shape[2], images.shape[3])
        boxes = [images.new_tensor(_PROBE_BOXES) * images.new_tensor(extent(size))]
        logits, refined = roi_stages.classify(model.roi_head, features, boxes, self._sample(size).metainfo)
        outputs = [model.rpn_head(features), logits, refined / max(size)]
        if features[0].dtype == torch.float32:  # a copy that may predict does so with mmdet's own pooling
            with torch.no_grad():
                outputs += [stage(bbox2roi(boxes)) for stage in roi_stages.own_stages(model.roi_head, features)]
        return outputs

    def _rpn(self, features: tuple[Tensor, ...], layout: Layout) -> tuple[Candidates, list[int]]:
        """The proposal head, and how many of its candidates each level has."""
        outputs = self.fast.rpn_head(features)
        head = dense_heads.usual(self.fast.rpn_head, outputs, layout.padded)
        counts = [level[0].numel() // self.fast.rpn_head.cls_out_channels for level in outputs[0]]
        return replace(head, objectness=head.logits[..., 0], proposals=True), counts

    def rpn(self, inputs: Tensor, layout: Layout) -> Candidates:
        return self._rpn(self._pyramid(inputs), layout)[0]

    @torch.no_grad()
    def propose(self, inputs: Tensor, layout: Layout, count: int, iou: float) -> list[Objects]:
        return _proposals(*self._rpn(self._pyramid(inputs), layout), layout, count, count, iou)

    def _classify(self, features: tuple[Tensor, ...], boxes: Sequence[Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        return roi_stages.classify(self.fast.roi_head, features, boxes, self._sample(layout.padded).metainfo)

    def score_boxes(self, inputs: Tensor, layout: Layout, boxes: Sequence[Tensor]) -> list[Tensor]:
        return list(self._classify(self._pyramid(inputs), boxes, layout)[0].split([len(rows) for rows in boxes]))

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        features, settings = self._pyramid(inputs), self.model.rpn_head.test_cfg
        rpn, counts = self._rpn(features, layout)
        per_level = settings["nms_pre"] if settings.get("nms_pre", -1) > 0 else max(counts)
        proposals = _proposals(
            rpn, counts, layout, per_level, settings["max_per_img"], settings["nms"]["iou_threshold"]
        )
        logits, boxes = self._classify(features, [each.boxes for each in proposals], layout)
        sizes = [len(each) for each in proposals]
        logits = pad_sequence(list(one_against_rest(logits).split(sizes)), batch_first=True, padding_value=ABSENT)
        return [Candidates(logits, lambda: pad_sequence(list(boxes.split(sizes)), batch_first=True), fixed=False), rpn]

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        model, objects = self.model, sample.gt_instances
        classless = DetDataSample(metainfo=sample.metainfo)
        classless.gt_instances = InstanceData(bboxes=objects.bboxes, labels=torch.zeros_like(objects.labels))
        settings = model.train_cfg.get("rpn_proposal", model.test_cfg["rpn"])
        first, proposals = model.rpn_head.loss_and_predict(features, [classless], proposal_cfg=settings)
        return {**first, **_box_losses(model.roi_head, features, proposals, sample)}


def _box_losses(roi_head: Any, features: tuple[Tensor, ...], proposals: list, sample: DetDataSample) -> dict[str, Any]:
    """The RoI head's losses, without those of masks and segmentation, which the targets do not have."""
    with compat.without(roi_head, "mask_head"):
        if not (context := roi_stages.context(roi_head, features)) and not hasattr(roi_head, "interleaved"):
            return roi_head.loss(features, proposals, [sample])
        # Without masks, HTC and SCNet are a cascade whose stages also see the whole image's features.
        forward = roi_head._bbox_forward
        with compat.setting(roi_head, _bbox_forward=lambda stage, x, rois, **_: forward(stage, x, rois, **context)):
            return CascadeRoIHead.loss(roi_head, features, proposals, [sample])


def _proposals(
    head: Candidates, counts: list[int], layout: Layout, per_level: int, most: int, iou: float
) -> list[Objects]:
    """mmdet's selection, without its sort of every anchor."""
    logits = head.logits.detach()[..., 0]
    best = [level.topk(min(per_level, level.shape[1])).indices for level in logits.split(counts, 1)]
    index = torch.cat([each + start for each, start in zip(best, accumulate(counts, initial=0))], 1)
    levels = torch.cat([torch.full_like(each[0], level) for level, each in enumerate(best)])
    boxes = picked(head.boxes.detach(), index).clamp(min=0).minimum(constant(extent(layout.padded), logits))
    found = []
    for corners, scores in zip(boxes, logits.gather(1, index).sigmoid()):
        proposals = Objects(corners, scores, levels).with_area()
        kept = proposals[batched_nms(proposals.boxes, proposals.scores, proposals.labels, iou)[:most]]
        found.append(replace(kept, labels=torch.zeros_like(kept.labels)))
    return found
