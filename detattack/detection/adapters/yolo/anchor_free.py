"""The ultralytics package's detectors: YOLOv5u, v8, 10, 11 and 26."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detattack.core.boxes import Objects
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.yolo.base import Layers, YoloDetector
from detattack.detection.adapters.yolo.compat import loss, modules, tal
from detattack.errors import InputError
from detattack.settings import Model


class _Network(nn.Module):
    """A model with its head taken apart, so that each branch runs only when it is read."""

    def __init__(self, layers: Sequence[Any], one_to_one: bool) -> None:
        super().__init__()
        head = layers[-1]
        collect: Any = nn.Identity()
        collect.f = head.f
        self.body = Layers([*layers[:-1], collect])
        self.box, self.classes = (head.one2one_cv2, head.one2one_cv3) if one_to_one else (head.cv2, head.cv3)


def _run(branch: nn.ModuleList, features: list[Tensor]) -> Tensor:
    """(batch, candidate, channel)."""
    levels = [layer(level).permute(0, 2, 3, 1).flatten(1, 2) for layer, level in zip(branch, features)]
    return torch.cat(levels, 1).float()


class AnchorFreeDetector(YoloDetector):
    loss_parts = ("box", "class")

    def __init__(
        self,
        layers: Sequence[Any],
        names: list[str],
        gains: Mapping[str, Any],
        settings: Model,
        *,
        shared: bool = False,
    ) -> None:
        head = layers[-1]
        if (
            type(head).forward is not modules.Detect.forward
            or type(head).forward_head is not modules.Detect.forward_head
        ):
            raise InputError(f"its head is {type(head).__name__}; only box detectors with a Detect head are supported")
        # Like ultralytics' predictor, use the one-to-many head and NMS unless fusing has removed that head.
        self.suppresses = head.cv2 is not None
        self._bins = head.reg_max
        self._gains = {key: gains.get(key, usual) for key, usual in (("box", 7.5), ("cls", 0.5), ("dfl", 1.5))}
        super().__init__(_Network(layers, not self.suppresses), names, head.stride.tolist(), settings, shared=shared)

    def _heads(self, network: Any, inputs: Tensor) -> Candidates:
        features = network.body(inputs)

        def locate() -> Tensor:
            distances = _run(network.box, features)
            if self._bins > 1:
                # With the bins outermost, the softmax runs along whole rows and is several times faster.
                shares = distances.transpose(1, 2).unflatten(1, (4, self._bins)).contiguous().softmax(2)
                distances = (torch.arange(self._bins).to(shares) @ shares).transpose(1, 2)
            points, strides = tal.make_anchors([level[:1, :1].float() for level in features], self.strides)
            return tal.dist2bbox(distances, points, xywh=False) * strides

        return Candidates(_run(network.classes, features), locate)

    def _decoded(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        heads = self._heads(model, inputs)
        return heads.boxes, heads.logits.sigmoid()

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        return [self._heads(self.fast, inputs)]

    @cached_property
    def _criterion(self) -> Any:
        head = SimpleNamespace(stride=torch.tensor(self.strides), nc=len(self.names), reg_max=self._bins)
        model = SimpleNamespace(model=[head], args=SimpleNamespace(**self._gains), parameters=self.model.parameters)
        return loss.v8DetectionLoss(model) if self.suppresses else loss.v8DetectionLoss(model, 7, 1)

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        network: Any = self.fast
        features = network.body(inputs)
        scores = _run(network.classes, features).transpose(1, 2)
        if any(map(len, targets)):
            boxes = _run(network.box, features).transpose(1, 2)
        else:
            boxes = scores.new_zeros(len(scores), 4 * self._bins, scores.shape[2])
        shapes = [level[:1, :1].float() for level in features]
        parts = []
        # One image at a time: the criterion divides by a sum over its whole batch.
        for image_boxes, image_scores, objects in zip(boxes.split(1), scores.split(1), targets):
            fractions = box_convert(objects.boxes, "xyxy", "cxcywh") / scores.new_tensor(layout.padded[::-1] * 2)
            batch = {"batch_idx": scores.new_zeros(len(objects)), "cls": objects.labels.float(), "bboxes": fractions}
            parts.append(self._criterion({"boxes": image_boxes, "scores": image_scores, "feats": shapes}, batch)[0])
        overlap, classes, distribution = torch.stack(parts, 1)
        return {"box": overlap + distribution, "class": classes}
