"""mmdetection's detectors that refine a fixed number of queries: the DETR family, and Sparse R-CNN."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_cxcywh_to_xyxy
from torch import Tensor

from detattack.core.boxes import extent
from detattack.core.devices import constant
from detattack.detection.adapters.base import ABSENT, Candidates, Layout, any_class, one_against_rest
from detattack.detection.adapters.mmdet import compat
from detattack.detection.adapters.mmdet.base import MMDetector, defined_by, unsupported
from detattack.detection.adapters.whole_gradient import WholeGradient


class QueryDetector(MMDetector):
    """What the two share. Only the backbone and neck may be bfloat16: positions need float32's precision."""

    @abstractmethod
    def _queries(self, model: Any, features: Sequence[Tensor], samples: list[DetDataSample]) -> Candidates:
        """The last layer's queries, with their corners in the input's pixels."""

    def _on_pyramid(self, model: Any, features: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        samples = [self._sample(size) for _ in range(len(features[0]))]
        with WholeGradient():
            return self._queries(model, [level.float() for level in features], samples)

    def _probe(self, model: Any, images: Tensor) -> Any:
        features = model.extract_feat(images)
        owner = model if features[0].dtype == torch.float32 else self.model
        head = self._on_pyramid(owner, features, images.shape[2:])
        # Rounding may reorder queries that were picked by their scores, and they are a set.
        return head.logits.sort(1).values, head.shapes.sort(1).values / images.shape[2]

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        return [self._on_pyramid(self.model, self._pyramid(inputs), layout.padded)]


def _score_logits(head: Any, logits: Tensor) -> Tensor:
    return logits if head.loss_cls.use_sigmoid else one_against_rest(logits)


class TransformerDetector(QueryDetector):
    """DETR, and Conditional, DAB, Deformable and DDQ DETR and DINO."""

    @classmethod
    def class_count(cls, model: Any) -> int:
        decoding = defined_by(model.bbox_head, "predict_by_feat", "_predict_by_feat_single")
        if decoding not in ("DETRHead", "DeformableDETRHead", "DDQDETRHead"):
            raise unsupported(model, model.bbox_head, "the head decodes its queries in a way of its own")
        return model.bbox_head.num_classes

    @property
    def most_detections(self) -> int | None:
        return self.model.num_queries * (len(self.names) if self.final_head.loss_cls.use_sigmoid else 1)

    @property
    def softmax_queries(self) -> bool:  # type: ignore[override]
        return not self.final_head.loss_cls.use_sigmoid

    def _queries(self, model: Any, features: Sequence[Tensor], samples: list[DetDataSample]) -> Candidates:
        head = model.bbox_head
        layer_logits, layer_boxes = head(**model.forward_transformer(features, samples))
        logits = _score_logits(head, layer_logits[-1])
        if cache := getattr(head, "cache_dict", None):  # DDQ keeps only the queries that differ from each other
            distinct = cache["distinct_query_mask"][-1][:: cache["num_heads"], 0]
            logits = logits.masked_fill(~distinct[..., None], ABSENT)
        boxes = bbox_cxcywh_to_xyxy(layer_boxes[-1]) * constant(extent(samples[0].img_shape), logits)
        queries = Candidates(logits, lambda: boxes, fixed=False, queries=True)
        if not head.loss_cls.use_sigmoid:
            *queries.earlier, queries.objectness = map(any_class, layer_logits)
        return queries

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        model = self.model
        # These three then add the encoder's and the denoising queries' outputs. Their dropout layers stay off.
        with (
            compat.setting(model, training=True),
            compat.setting(model.decoder, training=True),
            compat.setting(model.bbox_head, training=True),
        ):
            return model.bbox_head.loss(**model.forward_transformer(features, [sample]), batch_data_samples=[sample])


class SparseDetector(QueryDetector):
    """Sparse R-CNN and QueryInst."""

    @classmethod
    def class_count(cls, model: Any) -> int:
        if defined_by(model.roi_head, "predict_bbox", "_bbox_forward") != "SparseRoIHead":
            raise unsupported(model, model.roi_head, "the head decodes its queries in a way of its own")
        return model.roi_head.bbox_head[-1].num_classes

    @property
    def final_head(self) -> Any:
        return self.model.roi_head

    @property
    def most_detections(self) -> int | None:
        return self.model.rpn_head.num_proposals * len(self.names)

    def _drop_masks(self) -> None:
        self.model.roi_head.mask_head = None

    def _queries(self, model: Any, features: Sequence[Tensor], samples: list[DetDataSample]) -> Candidates:
        head, first = model.roi_head, model.rpn_head.predict(features, samples)
        boxes, queries = [each.bboxes for each in first], torch.stack([each.features for each in first])
        for stage in range(head.num_stages):
            result = head._bbox_forward(stage, features, bbox2roi(boxes), queries, [each.metainfo for each in samples])
            boxes, queries = result["detached_proposals"], result["object_feats"]
        logits = _score_logits(head.bbox_head[-1], result["cls_score"])
        return Candidates(logits, lambda: result["decoded_bboxes"].view(len(first), -1, 4), fixed=False, queries=True)

    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        head = self.model.roi_head
        with compat.without(head, "mask_head"):  # targets have no masks
            return head.loss(features, self.model.rpn_head.predict(features, [sample]), [sample])
