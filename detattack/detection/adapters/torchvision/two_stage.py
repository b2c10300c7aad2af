"""torchvision's two-stage detectors: Faster R-CNN, and Mask and Keypoint R-CNN by their boxes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

from detattack.core.boxes import Objects
from detattack.detection.adapters.base import ABSENT, Candidates, Layout
from detattack.detection.adapters.torchvision.base import Features, TorchvisionDetector
from detattack.settings import Model


class _ProposalPass:
    """The proposal head's output for a batch.

    Attributes:
        head: its candidates.
        anchors: one image's anchors.
        offsets: (batch, anchor, 4) the raw box regression.
    """

    def __init__(self, rpn: Any, images: ImageList, features: Features, anchors: Tensor) -> None:
        scores, offsets = rpn.head(list(features.values()))
        self._rpn, self._sizes, self._counts = rpn, images.image_sizes, [level[0].numel() for level in scores]
        logits, self.offsets = (
            part.float().view(len(self._sizes), len(anchors), -1)
            for part in concat_box_prediction_layers(scores, offsets)
        )
        self.anchors = anchors
        self.head = Candidates(logits, self._boxes, proposals=True, offsets=self.offsets)

    def _boxes(self) -> Tensor:
        return torch.stack([self._rpn.box_coder.decode_single(offsets, self.anchors) for offsets in self.offsets])

    def proposals(self, **changes: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Each image's boxes and scores, as the model selects them once `changes` are made to its attributes."""
        rpn = copy.copy(self._rpn)
        vars(rpn).update(changes)
        return rpn.filter_proposals(self.head.boxes.detach(), self.head.logits, self._sizes, self._counts)


class TwoStageDetector(TorchvisionDetector):
    """Any `GeneralizedRCNN` with torchvision's own proposal network and RoI heads."""

    softmax = True

    def __init__(self, model: Any, settings: Model) -> None:
        for branch in ("mask", "keypoint"):  # they run after the boxes are final, and take most of the time
            for part in ("roi_pool", "head", "predictor"):
                setattr(model.roi_heads, f"{branch}_{part}", None)
        super().__init__(model, settings)

    def _dense_head(self, model: Any) -> Any:
        return model.rpn.head

    def _label_count(self, probe: Tensor) -> int:
        return self._classify(*self._backbone(probe), [probe.new_tensor([[0, 0, 8, 8]])])[0].shape[1]

    def _first_stage(self, images: ImageList, features: Features) -> _ProposalPass:
        anchors = self._anchors(self.model.rpn.anchor_generator, images, features)
        return _ProposalPass(self.fast.rpn, images, features, anchors)

    def _classify(self, images: ImageList, features: Features, boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For the boxes of all the images: the logits with the background first, and each label's regression."""
        heads, dtype = self.fast.roi_heads, next(iter(features.values())).dtype
        # The pooler keeps the scales that it infers from its first input, which here may be a small probe.
        pooler = copy.copy(heads.box_roi_pool)
        levels = {name: features[name].float() for name in features if name in pooler.featmap_names}
        logits, offsets = heads.box_predictor(heads.box_head(pooler(levels, list(boxes), images.image_sizes).to(dtype)))
        return logits.float(), offsets.float()

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        images, features = self._backbone(inputs)
        first = self._first_stage(images, features)
        proposals = [
            boxes if len(boxes) else boxes.new_tensor([[0, 0, 1, 1]])  # the model's score threshold may leave none
            for boxes in first.proposals()[0]
        ]
        logits, offsets = self._classify(images, features, proposals)
        scored, counts = self._real_classes(logits), [len(boxes) for boxes in proposals]

        def locate() -> Tensor:
            """Each label has a box of its own. A candidate's is that of its best class."""
            best = self._labels.numbers[scored.argmax(1)]
            chosen = offsets.unflatten(1, (-1, 4)).take_along_dim(best[:, None, None], 1)[:, 0]
            boxes = self.model.roi_heads.box_coder.decode_single(chosen, torch.cat(proposals))
            return pad_sequence(list(clip_boxes_to_image(boxes, layout.size).split(counts)), batch_first=True)

        padded = pad_sequence(list(scored.split(counts)), batch_first=True, padding_value=ABSENT)
        return [Candidates(padded, locate, fixed=False), first.head]

    def rpn(self, inputs: Tensor, layout: Layout) -> Candidates:
        return self._first_stage(*self._backbone(inputs)).head

    @torch.no_grad()
    def propose(self, inputs: Tensor, layout: Layout, count: int, iou: float) -> list[Objects]:
        first, most = self._first_stage(*self._backbone(inputs)), {"testing": count}
        found = first.proposals(_pre_nms_top_n=most, _post_nms_top_n=most, nms_thresh=iou)
        return [Objects(boxes, scores, torch.zeros_like(scores).long()) for boxes, scores in zip(*found)]

    def score_boxes(self, inputs: Tensor, layout: Layout, boxes: Sequence[Tensor]) -> list[Tensor]:
        logits = self._classify(*self._backbone(inputs), boxes)[0][:, F.pad(self._labels.numbers, (0, 1))]
        return list(logits.split([len(rows) for rows in boxes]))

    def features(self, inputs: Tensor) -> list[Tensor]:
        return [level.float() for level in self._backbone(inputs)[1].values()]

    def _image_losses(self, images: ImageList, features: Features, target: dict[str, Tensor]) -> dict[str, Tensor]:
        rpn, first = self.model.rpn, self._first_stage(images, features)
        on_objects, matched = rpn.assign_targets_to_anchors([first.anchors], [target])
        wanted = rpn.box_coder.encode(matched, [first.anchors])
        objectness, first_box = rpn.compute_loss(first.head.logits[0], first.offsets[0], on_objects, wanted)
        proposals = first.proposals(training=True)[0]
        sampled, _, labels, wanted = self.model.roi_heads.select_training_samples(proposals, [target])
        classes, second_box = fastrcnn_loss(*self._classify(images, features, sampled), labels, wanted)
        return {"box": first_box + second_box, "objectness": objectness, "class": classes}
