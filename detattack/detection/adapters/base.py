"""The contract between a detector and the attacks. An adapter knows no attack, and an objective knows no framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.attack import Capability
from detattack.core.boxes import Detections, Objects, enclosing, extent
from detattack.core.devices import constant, exact_float32
from detattack.core.pixels import Picture, Size
from detattack.core.randomness import Randomness
from detattack.errors import InputError

YOLO_GREY = 114 / 255
"""The colour with which YOLOs pad."""

ABSENT = -30.0
"""The logit of a candidate that does not exist, such as one that pads a batch."""

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1_000_000, 8_000_000
"""The network input in one batch. On a CPU more is no faster."""
_PICTURE_PIXELS_PER_INPUT = 40
"""Limits a batch of pictures that are far larger than the network's input."""
_LONGEST_BATCH, _LONGEST_GPU_BATCH = 16, 32


type Window = tuple[slice, slice]
"""The rows and columns of a part of a picture."""


@dataclass(frozen=True)
class Layout:
    """How a model's own preprocessing resizes and pads a picture.

    Args:
        size: the height and width of the resized picture.
        padded: the height and width of the network's input.
        top: the rows of padding above the picture.
        left: the columns of padding to its left.
        fill: the padding's value in [0, 1], or one for each of red, green and blue.
        interpolation: a mode of `torch.nn.functional.interpolate`.
        antialias: whether a reduction averages all pixels, as Pillow's does. OpenCV's reads only the nearest.
    """

    size: Size
    padded: Size
    top: int = 0
    left: int = 0
    fill: float | tuple[float, float, float] = YOLO_GREY
    interpolation: str = "bilinear"
    antialias: bool = False

    def place(self, images: Tensor) -> Tensor:
        """Resize and pad a batch of `images`. The padding is made here, so no attack can reach it."""
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode=self.interpolation, antialias=self.antialias)
            images = images.clamp(0, 1) if self.interpolation == "bicubic" else images
        bottom, right = self.padded[0] - self.size[0] - self.top, self.padded[1] - self.size[1] - self.left
        margins = self.left, right, self.top, bottom
        if not isinstance(self.fill, tuple):
            return F.pad(images, margins, value=self.fill)
        colour = constant(self.fill, images)[:, None, None]
        return F.pad(images - colour, margins) + colour

    def to_network(self, fractions: Tensor) -> Tensor:
        """Corners as fractions of the picture, to pixels of the network's input."""
        return fractions * constant(extent(self.size), fractions) + constant((self.left, self.top) * 2, fractions)

    def to_fractions(self, boxes: Tensor) -> Tensor:
        """Corners in pixels of the network's input, to fractions of the picture."""
        return (boxes - constant((self.left, self.top) * 2, boxes)) / constant(extent(self.size), boxes)


@dataclass
class Candidates:
    """One head's raw output before NMS, for a batch.

    Args:
        logits: (batch, candidate, class): the logit of the score that a detection would get.
        locate: returns (batch, candidate, 4) corners in the pixels of the network's input. It is called only when an
            objective reads the boxes, so the others skip the box branch.
        objectness: (batch, candidate) logits, where the head has them.
        proposals: whether this is a region proposal head, whose one class is the foreground.
        fixed: whether candidate i is the same anchor in every pass. Queries and refined proposals are not.
        queries: whether they are the queries of a set-prediction head, such as DETR's, which needs no NMS.
        earlier: with `Detector.softmax_queries`, the objectness after each decoder layer before the last.
        offsets: a proposal head's raw box regression.
        oriented: whether `locate` returns (batch, candidate, 5) oriented boxes in the place of corners.
    """

    logits: Tensor
    locate: Callable[[], Tensor]
    objectness: Tensor | None = None
    proposals: bool = False
    fixed: bool = True
    offsets: Tensor | None = field(default=None, repr=False)
    oriented: bool = False
    queries: bool = False
    earlier: Sequence[Tensor] = field(default=(), repr=False)

    @cached_property
    def shapes(self) -> Tensor:
        """What `locate` returns: upright or oriented boxes."""
        return self.locate()

    @cached_property
    def boxes(self) -> Tensor:
        """(batch, candidate, 4) corners in the pixels of the network's input."""
        return enclosing(self.shapes) if self.oriented else self.shapes

    def shapes_of(self, objects: Objects) -> Tensor:
        """The boxes of `objects` in the same form as `shapes`, so that the two can be compared."""
        return objects.oriented if self.oriented else objects.boxes


def picked(values: Tensor, index: Tensor) -> Tensor:
    """From (row, candidate, field) `values`, the fields of the candidates that a (row, ...) `index` names."""
    starts = torch.arange(len(index), device=index.device).view(-1, *[1] * (index.ndim - 1)) * values.shape[1]
    # Unlike plain indexing, index_select sums its gradient in a fixed order on a CPU.
    return values.flatten(0, 1).index_select(0, (starts + index).flatten()).view(*index.shape, values.shape[2])


def joint_logit(first: Tensor, second: Tensor) -> Tensor:
    """logit(sigmoid(first) * sigmoid(second)), without underflow."""
    return first + second - torch.logaddexp(F.softplus(first), second)


def any_class(logits: Tensor) -> Tensor:
    """From softmax logits with "no object" last, the logit of there being an object."""
    return logits[..., :-1].logsumexp(-1) - logits[..., -1]


def one_against_rest(logits: Tensor) -> Tensor:
    """Softmax logits, background last, as the logit of each class's own probability."""
    shares = logits.log_softmax(-1)[..., :-1].clamp(max=-1e-6)
    # The clamp would cut the gradient of a class that is certain, so the rest is summed directly for the best one.
    best = F.one_hot(logits.argmax(-1), logits.shape[-1]).bool()
    lead = logits - logits.masked_fill(best, -1e4).logsumexp(-1, keepdim=True)
    return torch.where(best[..., :-1], lead[..., :-1], shares - torch.log(-torch.expm1(shares)))


class Predictor(ABC):
    """A model that can only predict. That is enough to be a victim, and to be scored under noise.

    Attributes:
        names: the classes, in the order of the labels.
        device: where the model runs.
        digest: a hash of its weights, which keeps the runs of two models apart. It may be empty.
        settings: how it predicts, for the report. A `max_det` here caps its detections.
    """

    names: list[str]
    device: torch.device = torch.device("cpu")
    digest: str = ""
    settings: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def predict(self, pictures: Sequence[Picture]) -> Sequence[Detections | np.ndarray]:
        """The model's ordinary prediction, down to its lowest scores, as if each picture were given alone.

        Args:
            pictures: (height, width, 3) uint8 RGB arrays of one size.

        Returns:
            For each picture, `Detections` or rows of x1, y1, x2, y2, score and class, in the picture's pixels.
        """

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What attacks may ask of this model."""
        return frozenset()

    def usual_batch(self, size: Size) -> int:
        """How many pictures of `size` to work on at a time."""
        return max(min(_CPU_BATCH_PIXELS // math.prod(size), _LONGEST_BATCH), 1)


class Detector(Predictor):
    """A predictor with gradients. `candidates` is enough for our own attacks, and the other methods are optional.

    In every method `inputs` is what `Layout.place` returns: an RGB batch in [0, 1], resized and padded.

    Attributes:
        loss_parts: the keys that `losses` returns, of `box`, `objectness` and `class`. Empty if it has no loss.
        softmax_queries: whether its candidates are queries whose classes share a softmax with "no object", as in
            DETR. Their `objectness` is then the logit of any class, and `vanishing` lowers that.
    """

    loss_parts: tuple[str, ...] = ("box", "objectness", "class")
    softmax_queries = False

    def layout(self, size: Size) -> Layout:
        """How the model's own preprocessing treats a picture of `size`. By default it leaves it as it is."""
        return Layout(size, size)

    def tiles(self, size: Size) -> list[Window]:
        """The parts of a picture of `size` that the model also sees one by one. Most models have none."""
        return []

    @property
    def whole_frame(self) -> Detector:
        """The detector that sees the whole picture, and each of its `tiles`, in one pass. Usually it is this one."""
        return self

    @abstractmethod
    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        """The head that makes the detections, and then the proposal head if there is one.

        Args:
            inputs: the batch. The candidates carry gradients to it.
            layout: where the pictures sit in it.
        """

    @property
    def capabilities(self) -> frozenset[Capability]:
        """Gradients, and whichever optional methods the adapter defines."""
        defined = {
            Capability.GRADIENTS: True,
            Capability.LOSSES: type(self).losses is not Detector.losses and bool(self.loss_parts),
            Capability.PROPOSALS: type(self).propose is not Detector.propose,
            Capability.FEATURES: type(self).features is not Detector.features,
        }
        return frozenset(capability for capability, present in defined.items() if present)

    def usual_batch(self, size: Size) -> int:
        on_cpu = self.device.type == "cpu"
        room, longest = (_CPU_BATCH_PIXELS, _LONGEST_BATCH) if on_cpu else (_GPU_BATCH_PIXELS, _LONGEST_GPU_BATCH)
        fitting = room // math.prod(self.layout(size).padded), _PICTURE_PIXELS_PER_INPUT * room // math.prod(size)
        return max(min(*fitting, longest), 1)

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        """Optional: the training loss, for the `tog-` attacks. Each of `loss_parts` has a value for each image alone.

        Args:
            inputs: the batch.
            layout: where the pictures sit in it.
            targets: each image's objects, in the pixels of `inputs`. There may be none.
            rng: a random stream for each image, for a loss that samples.
        """
        raise NotImplementedError

    def rpn(self, inputs: Tensor, layout: Layout) -> Candidates:
        """Optional: the proposal head alone. The two-stage baselines need it, `propose`, `score_boxes` and `features`.

        Args:
            inputs: the batch.
            layout: where the pictures sit in it.
        """
        raise NotImplementedError

    def propose(self, inputs: Tensor, layout: Layout, count: int, iou: float) -> list[Objects]:
        """Optional: each image's region proposals, in the pixels of `inputs` and with the label 0.

        Args:
            inputs: the batch.
            layout: where the pictures sit in it.
            count: the most proposals for one image.
            iou: the threshold of their NMS.
        """
        raise NotImplementedError

    def score_boxes(self, inputs: Tensor, layout: Layout, boxes: Sequence[Tensor]) -> list[Tensor]:
        """Optional: for each image, the class logits of given boxes, with the background last.

        Args:
            inputs: the batch.
            layout: where the pictures sit in it.
            boxes: each image's (n, 4) corners, in the pixels of `inputs`.
        """
        raise NotImplementedError

    def features(self, inputs: Tensor) -> list[Tensor]:
        """Optional, for `osfd` and `uea`: the backbone's feature maps for the `inputs`, the finest first."""
        raise NotImplementedError


def predictions(model: Predictor, pictures: Sequence[Picture]) -> list[Detections]:
    """A model's detections, best first and within its `max_det`. Output that cannot be right is refused.

    Args:
        model: any predictor.
        pictures: pictures of one size.
    """
    with exact_float32(model.device):
        results = [Detections.of(found) for found in model.predict(pictures)]
    if len(results) != len(pictures):
        raise InputError(f"the model returned {len(results)} predictions for {len(pictures)} pictures")
    for found in results:
        if not np.isfinite(found.packed()).all():
            raise InputError("the model returned boxes or scores that are not finite")
        if len(found) and not 0 <= found.scores.min() <= found.scores.max() <= 1 + 1e-4:
            raise InputError("the model returned scores outside 0 to 1; a row is x1, y1, x2, y2, score, class")
        if len(found) and not 0 <= found.labels.min() <= found.labels.max() < len(model.names):
            raise InputError(f"the model returned a class outside its {len(model.names)} names, which count from 0")
    return [found.best_first()[: model.settings.get("max_det")] for found in results]
