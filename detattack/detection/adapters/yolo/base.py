"""What all the YOLO adapters share: the way from pictures to the network, and from its candidates to detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from detattack.core.attack import Capability
from detattack.core.boxes import Detections
from detattack.core.devices import constant
from detattack.core.modules import probe_image, weights_digest
from detattack.core.pixels import Picture, Size, resize, to_tensor
from detattack.core.preparation import prepare
from detattack.detection.adapters import nms, yolo_steps
from detattack.detection.adapters.base import ABSENT, Detector, Layout
from detattack.detection.adapters.yolo.layers import backbone
from detattack.detection.adapters.yolo.predicting import Predicting
from detattack.detection.adapters.yolo.sources import Source
from detattack.errors import InputError
from detattack.settings import Model

_GREY_WEIGHTS = (0.299, 0.587, 0.114)
"""Of red, green and blue, in OpenCV's conversion, which ultralytics uses for a one-channel model."""
_STAGES = 3
"""Of a backbone: the last ones, which feed the neck."""
_ORIENTED_VAL_SCORE = 0.01
"""`val` keeps oriented boxes only from this score, to save memory."""


@dataclass(frozen=True)
class Decoded:
    """A network's ordinary output for a batch, before NMS.

    Args:
        shapes: (batch, candidate, 4) corners or (batch, candidate, 5) oriented boxes, in the network's pixels.
        scores: (batch, candidate, class).
        masks: where an empty mask drops a detection: the prototypes, and each candidate's weights of them.
    """

    shapes: Tensor
    scores: Tensor
    masks: tuple[Tensor, Tensor] | None = None


class YoloDetector(Detector):
    """The base of the adapters, each of which calls `_adopt` with its network when it is set up.

    Args:
        source: the model, and what is recorded about it.
        settings: the user's.
        classes: the number of the head's classes.
        strides: of the head's levels.
        yolov5: whether the model comes from the YOLOv5 repository or a fork of it.

    Attributes:
        model: the float32 network, for predictions.
        fast: the network for gradients.
        head_classes: the number of the head's classes, which exceeds that of `names` in some `single_cls` models.
        suppresses: false for a head that is trained to need no NMS.
        oriented: whether the boxes are oriented.
    """

    model: Any
    fast: Any
    suppresses = True
    oriented = False
    _backbone: Sequence[nn.Module] = ()

    def __init__(self, source: Source, settings: Model, classes: int, strides: list[float], *, yolov5: bool) -> None:
        self.names, self.strides = source.names(classes), strides
        self.device = next(source.network.parameters()).device
        self.predicting = Predicting.resolved(settings, source, max(strides), yolov5=yolov5)
        self.settings: dict[str, Any] = self.predicting.described(settings)
        self.head_classes, self._channels = classes, source.channels
        self._memory_format: torch.memory_format | None = None
        if self._channels not in (1, 3):
            raise InputError(f"it takes images of {self._channels} channels; only RGB and grey models are supported")
        reported = self.predicting.classes
        self._hidden = () if reported is None else tuple(i for i in range(len(self.names)) if i not in reported)
        if len(self._hidden) == len(self.names):
            raise InputError(f"its `classes` setting, {reported}, leaves none of its {len(self.names)} classes")

    def _adopt(self, network: nn.Module, precision: str | None) -> None:
        """Make the copies of a frozen `network` that are run."""
        self.digest = weights_digest(network)
        copies = prepare(network, self._checked, self._probe(), precision)
        self.model, self.fast, self._memory_format = copies.model, copies.fast, copies.memory_format
        self._backbone = backbone(self.fast)

    def _probe(self) -> Tensor:
        """Two oblong images. A layer that merges its batch and channels may break in channels-last only from two."""
        stride = self.predicting.stride
        both = probe_image(2 * self._channels, 2 * stride, 3 * stride, self.device)
        return both.unflatten(1, (2, -1))[0]

    def _checked(self, network: Any, inputs: Tensor) -> Any:
        """What the prepared copies must agree on, with gradients."""
        decoded = self._decoded(network, inputs)
        return decoded.shapes, decoded.scores

    def _decoded(self, network: Any, inputs: Tensor) -> Decoded:
        """The output of `network` for `inputs` that have been through `_fed`. An adapter defines this or `decode`."""
        raise NotImplementedError

    def _fed(self, inputs: Tensor) -> Tensor:
        """A batch with the network's channels, and in the memory layout in which the network was checked."""
        if inputs.shape[1] > self._channels:
            inputs = (inputs * constant(_GREY_WEIGHTS, inputs)[:, None, None]).sum(1, keepdim=True)
        return inputs if self._memory_format is None else inputs.contiguous(memory_format=self._memory_format)

    def _merged(self, values: Tensor) -> Tensor:
        """Scores or logits for each of `names`. A `single_cls` model with several outputs reports the best."""
        return values.amax(-1, keepdim=True) if self.head_classes > len(self.names) else values

    def _reported(self, logits: Tensor) -> Tensor:
        """The head's logits as those of `names`, without the classes that the model is set not to report."""
        logits = self._merged(logits)
        return logits.index_fill(-1, constant(self._hidden, logits, torch.long), ABSENT) if self._hidden else logits

    def layout(self, size: Size) -> Layout:
        return self.predicting.letterbox(size)

    @property
    def capabilities(self) -> frozenset[Capability]:
        """A model that is not built from a layer list, or only from a few large ones, shows no stages."""
        return super().capabilities - (set() if len(self._backbone) > _STAGES else {Capability.FEATURES})

    def features(self, inputs: Tensor) -> list[Tensor]:
        maps, by_size = self._fed(inputs), {}
        for layer in self._backbone:
            maps = layer(maps)
            by_size[maps.shape[2:]] = maps
        return [stage.float() for stage in list(by_size.values())[-_STAGES:]]

    def decode(self, inputs: Tensor) -> Decoded:
        """The model's ordinary output.

        Args:
            inputs: what `Layout.place` returns.
        """
        return self._decoded(self.model, self._fed(inputs))

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        size = pictures[0].shape[0], pictures[0].shape[1]
        layout = self.layout(size)
        decoded = self.decode(layout.place(to_tensor([self._resized(each, layout) for each in pictures], self.device)))
        found = []
        for position, (shapes, scores) in enumerate(zip(decoded.shapes, self._merged(decoded.scores))):
            index, labels = self._chosen(shapes, scores)
            each = self._in_picture(shapes[index], scores[index, labels], labels, layout, size)
            if decoded.masks is not None:  # ultralytics' predictor, unlike its `val`, drops an empty mask
                prototypes, weights = (part[position] for part in decoded.masks)
                each = each[yolo_steps.masks_have_pixels(prototypes, weights[index], each, layout, size)]
            found.append(each)
        return found

    def _resized(self, picture: Picture, layout: Layout) -> Picture:
        if picture.shape[2] > self._channels:
            picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
        if layout.interpolation == "area":
            return np.atleast_3d(cv2.resize(picture, layout.size[::-1], interpolation=cv2.INTER_AREA))
        return resize(picture, layout.size)

    def _most_ranked(self, candidates: int) -> int | None:
        """How many of the best scores a head with so many `candidates` passes on. None means all."""
        return None

    def _chosen(self, shapes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates and classes of one image's detections, best first."""
        how = self.predicting
        index, labels = nms.ranked(scores, multi_label=how.multi_label if self.suppresses else not how.agnostic)
        passed = slice(self._most_ranked(len(scores)))
        index, labels = index[passed], labels[passed]
        wanted = ~torch.isin(labels, constant(self._hidden, labels))
        if self.oriented and how.like_val:
            wanted &= scores[index, labels] > _ORIENTED_VAL_SCORE
        index, labels = index[wanted], labels[wanted]
        groups = torch.zeros_like(labels) if how.agnostic else labels
        kept: Tensor | slice = slice(how.max_det)
        if self.suppresses and self.oriented:
            kept = yolo_steps.oriented_survivors(shapes[index], groups, how.iou, how.max_det)
        elif self.suppresses:
            kept = nms.survivors(shapes[index], scores[index, labels], groups, how.iou, how.max_det)
        return index[kept], labels[kept]

    def _in_picture(self, shapes: Tensor, scores: Tensor, labels: Tensor, layout: Layout, size: Size) -> Detections:
        """Detections in the pixels of a picture of `size`, from `shapes` in those of the network."""
        return yolo_steps.in_picture(shapes, scores, labels, layout, size)
