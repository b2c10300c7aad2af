"""mmdetection's two-stage detectors: Faster R-CNN, and Cascade R-CNN with every stage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from detattack.core.boxes import Objects
from detattack.detection.adapters.base import Candidates, Layout, one_against_rest
from detattack.detection.adapters.mmdet.base import MMDetector
from detattack.detection.adapters.mmdet.dense import dense_candidates
from detattack.detection.adapters.mmdet.roi_pooling import pool
from detattack.errors import InputError

# isort: split
from mmdet.models.dense_heads import RPNHead
from mmdet.models.roi_heads import CascadeRoIHead, StandardRoIHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData


def _stages(roi_head: Any) -> list[tuple[Any, Any]]:
    """Each stage's RoI extractor and box head."""
    if isinstance(roi_head, CascadeRoIHead):
        return list(zip(roi_head.bbox_roi_extractor, roi_head.bbox_head))
    return [(roi_head.bbox_roi_extractor, roi_head.bbox_head)]


class TwoStageDetector(MMDetector):
    def _check(self, model: Any) -> int:
        kind, rpn_head = type(model.roi_head), getattr(model, "rpn_head", None)
        if not isinstance(rpn_head, RPNHead):
            raise InputError(
                f"{type(model).__name__} with {type(rpn_head).__name__} is not supported: it needs an RPNHead"
            )
        usual = any(
            kind.predict_bbox is known.predict_bbox and kind._bbox_forward is known._bbox_forward
            for known in (StandardRoIHead, CascadeRoIHead)
        )
        head = _stages(model.roi_head)[-1][1] if usual else None
        if head is None or head.custom_cls_channels:
            raise InputError(
                f"{kind.__name__} is not supported: use StandardRoIHead or CascadeRoIHead with softmax scores"
            )
        return head.num_classes

    def _dense_head(self, model: Any) -> Any:
        return model.rpn_head

    def _rpn(self, features: tuple[Tensor, ...]) -> tuple[Candidates, list[int]]:
        """The proposal head, and how many of its candidates each level has."""
        outputs = self.fast.rpn_head(features)
        counts = [level[0].numel() // 4 for level in outputs[1]]
        return dense_candidates(self.fast.rpn_head, outputs, proposals=True), counts

    def rpn(self, inputs: Tensor, layout: Layout) -> Candidates:
        return self._rpn(self._pyramid(inputs))[0]

    @torch.no_grad()
    def propose(self, inputs: Tensor, layout: Layout, count: int, iou: float) -> list[Objects]:
        found = self._proposals(*self._rpn(self._pyramid(inputs)), layout, count, count, iou)
        return [Objects(rows[:, :4], rows[:, 4], torch.zeros_like(rows[:, 4]).long()) for rows in found]

    def _proposals(
        self, head: Candidates, counts: list[int], layout: Layout, per_level: int, most: int, iou: float
    ) -> list[Tensor]:
        """mmdet's selection, without its sort of every anchor and its NMS across levels."""
        found = []
        limit = head.logits.new_tensor(layout.padded[::-1] * 2)
        for scores, boxes in zip(head.logits.detach()[..., 0], head.boxes.detach()):
            kept = []
            for level_scores, level_boxes in zip(scores.split(counts), boxes.split(counts)):
                best, index = level_scores.topk(min(per_level, len(level_scores)))
                rows = torch.cat([level_boxes[index].clamp(min=0).minimum(limit), best.sigmoid()[:, None]], 1)
                rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
                kept.append(rows[nms(rows[:, :4], rows[:, 4], iou)])
            rows = torch.cat(kept)
            found.append(rows[rows[:, 4].argsort(descending=True, stable=True)[:most]])
        return found

    def _classify(self, features: tuple[Tensor, ...], boxes: Sequence[Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        """As at test time: each stage refines the boxes for the next, and the stages' logits are averaged.

        The boxes' gradient runs through every stage's regression, though not through where features are pooled.
        """
        roi_head, rois, logits = self.fast.roi_head, bbox2roi([rows[:, :4] for rows in boxes]), []
        if not len(rois):
            return rois.new_zeros(0, len(self.names) + 1), rois[:, 1:]
        pooling, refined = pool(features), rois[:, 1:]
        for extractor, head in _stages(roi_head):
            pooled, order = pooling(extractor, rois)
            scores, offsets = (
                part[order].float()
                for part in head(roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled)
            )
            logits.append(scores)
            refined = head.regress_by_class(refined, scores[:, :-1].argmax(1), offsets, self._meta(layout))
            rois = torch.cat([rois[:, :1], refined.detach()], 1)
        return torch.stack(logits).mean(0), refined

    def score_boxes(self, inputs: Tensor, layout: Layout, boxes: Sequence[Tensor]) -> list[Tensor]:
        return list(self._classify(self._pyramid(inputs), boxes, layout)[0].split([len(rows) for rows in boxes]))

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        features, settings = self._pyramid(inputs), self.model.rpn_head.test_cfg
        rpn, counts = self._rpn(features)
        per_level = settings["nms_pre"] if settings.get("nms_pre", -1) > 0 else max(counts)
        proposals = self._proposals(
            rpn, counts, layout, per_level, settings["max_per_img"], settings["nms"]["iou_threshold"]
        )
        logits, boxes = self._classify(features, proposals, layout)
        sizes = [len(rows) for rows in proposals]
        logits = pad_sequence(list(one_against_rest(logits).split(sizes)), batch_first=True, padding_value=-30)
        return [Candidates(logits, lambda: pad_sequence(list(boxes.split(sizes)), batch_first=True), fixed=False), rpn]

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        model, objects = self.model, sample.gt_instances
        classless = DetDataSample(metainfo=sample.metainfo)
        classless.gt_instances = InstanceData(bboxes=objects.bboxes, labels=torch.zeros_like(objects.labels))
        settings = model.train_cfg.get("rpn_proposal", model.test_cfg["rpn"])
        first, proposals = model.rpn_head.loss_and_predict(features, [classless], proposal_cfg=settings)
        masks = vars(model.roi_head)["_modules"].pop("mask_head", None)  # targets have no masks
        try:
            return {**first, **model.roi_head.loss(features, proposals, [sample])}
        finally:
            if masks is not None:
                model.roi_head.mask_head = masks
