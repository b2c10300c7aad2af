"""The RoI stages of a two-stage detector on given boxes, as at test time but with a gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from mmdet.models.losses import SeesawLoss
from mmdet.models.roi_heads import CascadeRoIHead
from mmdet.structures.bbox import bbox2roi
from torch import Tensor

from detattack.detection.adapters.mmdet import compat
from detattack.detection.adapters.mmdet.base import defined_by, unsupported
from detattack.detection.adapters.mmdet.roi_pooling import pool

_PLAIN = "StandardRoIHead", "CascadeRoIHead"
_OTHER_FORWARDS = "DoubleHeadRoIHead", "HybridTaskCascadeRoIHead", "SCNetRoIHead"
_ANY_LAYOUT = "BBoxHead", "ConvFCBBoxHead"
"""Box heads that are known to take the channels-last features of our pooling."""
_CONTEXT_HEADS = {"semantic_feat": "semantic_head", "glbctx_feat": "glbctx_head"}
"""HTC's and SCNet's heads on the whole image, by the keyword under which each stage takes their features."""
_TINY = 1e-30
"""Keeps the logarithm of a score that has underflowed finite."""

type Stage = Callable[[Tensor], tuple[Tensor, Any]]
"""From RoIs to their class logits and box regression."""


def box_heads(roi_head: Any) -> list[Any]:
    """Each stage's box head.

    Args:
        roi_head: mmdet's.
    """
    return list(roi_head.bbox_head) if isinstance(roi_head, CascadeRoIHead) else [roi_head.bbox_head]


def check(model: Any) -> None:
    """Refuse a model whose detections are not what `classify` gives.

    Args:
        model: a two-stage detector.
    """
    roi_head = model.roi_head
    forward, prediction = (defined_by(roi_head, method) for method in ("_bbox_forward", "predict_bbox"))
    if forward not in (*_PLAIN, *_OTHER_FORWARDS) or prediction not in _PLAIN:
        raise unsupported(model, roi_head, "the head scores or refines its boxes in a way of its own")
    if hasattr(roi_head, "mask_iou_head"):
        raise unsupported(model, roi_head, "its scores depend on the masks, which the gradient does not follow")
    if getattr(roi_head, "test_branch_idx", 0) == -1:
        raise unsupported(model, roi_head, "it merges several branches; set `test_branch_idx` to one of them")
    for head in box_heads(roi_head):
        if defined_by(head, "predict_by_feat", "_predict_by_feat_single") not in ("BBoxHead", "SABLHead"):
            raise unsupported(model, head, "the head decodes its boxes in a way of its own")
        if getattr(head.loss_cls, "custom_cls_channels", False) and not isinstance(head.loss_cls, SeesawLoss):
            raise unsupported(model, head.loss_cls, "its scores are not a softmax")


def context(roi_head: Any, features: Sequence[Tensor]) -> dict[str, Tensor]:
    """The features of the whole image that each stage takes besides the pyramid. Most heads have none.

    Args:
        roi_head: mmdet's.
        features: the pyramid.
    """
    heads = {keyword: getattr(roi_head, name, None) for keyword, name in _CONTEXT_HEADS.items()}
    return {keyword: head(features)[1] for keyword, head in heads.items() if head is not None}


def own_stages(roi_head: Any, features: Sequence[Tensor]) -> list[Stage]:
    """The stages as mmdet runs them.

    Args:
        roi_head: mmdet's.
        features: the pyramid.
    """
    whole_image = context(roi_head, features)

    def run(number: int, rois: Tensor) -> tuple[Tensor, Any]:
        stage = [number] if isinstance(roi_head, CascadeRoIHead) else []
        result = roi_head._bbox_forward(*stage, features, rois, **whole_image)
        return result["cls_score"], result["bbox_pred"]

    return [partial(run, number) for number in range(len(box_heads(roi_head)))]


def _stages(roi_head: Any, features: Sequence[Tensor]) -> list[Stage]:
    """The same, with our faster pooling."""
    forward, pooling = defined_by(roi_head, "_bbox_forward"), pool(features)
    if forward == "DoubleHeadRoIHead":  # which enlarges the RoIs as it pools
        return own_stages(roi_head, features)
    extractors = roi_head.bbox_roi_extractor if isinstance(roi_head, CascadeRoIHead) else [roi_head.bbox_roi_extractor]

    def plain(extractor: Any, head: Any, rois: Tensor) -> tuple[Tensor, Any]:
        pooled, order = pooling(extractor, rois)
        if defined_by(head, "forward") not in _ANY_LAYOUT:
            pooled = pooled.contiguous()
        outputs = head(roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled)
        return _each_tensor(outputs, lambda part: part[order].float())

    def in_order(extractor: Any, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        pooled, order = (pooling if levels[0] is features[0] else pool(levels))(extractor, rois)
        return pooled[order]

    def with_context(stage: Stage, rois: Tensor) -> tuple[Tensor, Any]:
        semantic = [roi_head.semantic_roi_extractor] if roi_head.with_semantic else []
        with ExitStack() as stack:
            for extractor in (*extractors, *semantic):
                stack.enter_context(compat.setting(extractor, forward=partial(in_order, extractor)))
            return _each_tensor(stage(rois), Tensor.float)

    if forward in _PLAIN:
        return [partial(plain, *stage) for stage in zip(extractors, box_heads(roi_head))]
    return [partial(with_context, stage) for stage in own_stages(roi_head, features)]


def _each_tensor(outputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A box head's regression may be a tensor, SABL's pair of them, or None."""
    if isinstance(outputs, tuple):
        return tuple(_each_tensor(part, change) for part in outputs)
    return None if outputs is None else change(outputs)


def _softmax_logits(head: Any, scores: Tensor) -> Tensor:
    if isinstance(head.loss_cls, SeesawLoss):  # a softmax over the classes, times one between object and background
        return head.loss_cls.get_activation(scores).clamp(min=_TINY).log()
    return scores


def classify(
    roi_head: Any, features: Sequence[Tensor], boxes: Sequence[Tensor], meta: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Each stage refines the boxes for the next, and the stages' logits are averaged.

    The boxes' gradient runs through every stage's regression, though not through where features are pooled.

    Args:
        roi_head: mmdet's.
        features: the pyramid.
        boxes: (n, 4) corners for each image.
        meta: what mmdet's heads are told about the input.

    Returns:
        For the boxes of all images: the softmax logits, with the background last, and the refined corners.
    """
    heads, rois, refined = box_heads(roi_head), bbox2roi(list(boxes)), torch.cat(list(boxes))
    if not len(rois):
        return rois.new_zeros(0, heads[-1].num_classes + 1), refined
    images, logits, sureness = rois[:, :1], [], None
    for stage, head in zip(_stages(roi_head, features), heads):
        scores, offsets = stage(rois)
        logits.append(scores)
        if isinstance(offsets, tuple):  # SABL's buckets, and its offsets within them
            refined, sureness = head.bbox_coder.decode(refined, offsets, meta["img_shape"])
        elif offsets is not None:
            refined = head.regress_by_class(refined, _softmax_logits(head, scores)[:, :-1].argmax(1), offsets, meta)
        rois = torch.cat([images, refined.detach()], 1)
    mean = _softmax_logits(heads[-1], torch.stack(logits).mean(0))
    return mean if sureness is None else _discounted(mean, sureness[:, None]), refined


def _discounted(logits: Tensor, factor: Tensor) -> Tensor:
    """The softmax logits after each class's score is multiplied by `factor`. The background takes the rest."""
    classes, background = logits.log_softmax(1).tensor_split([-1], 1)
    return torch.cat([classes + factor.log(), (1 - factor + factor * background.exp()).clamp(min=_TINY).log()], 1)
