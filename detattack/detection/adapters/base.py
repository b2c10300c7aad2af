"""What an adapter gives the attacks. An adapter knows no attack, and an objective knows no framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.pixels import Picture, Size
from detattack.core.randomness import Randomness
from detattack.errors import InputError
from detattack.options import Options

Detections = np.ndarray
"""float32 rows of x1, y1, x2, y2, score and class, in the picture's pixels, best first."""


@dataclass(frozen=True, kw_only=True)
class Inference:
    """The user's prediction settings. None keeps the model's own."""

    imgsz: int | None = None
    iou: float | None = None
    max_det: int | None = None
    multi_label: bool = False
    precision: str = "auto"
    """Of the attack's gradients. Predictions are always float32."""

    @classmethod
    def of(cls, options: Options) -> "Inference":
        return cls(**{setting.name: getattr(options, setting.name) for setting in fields(cls)})


@dataclass(frozen=True)
class Layout:
    """Where the resized picture sits in the network's input."""

    size: Size
    padded: Size
    top: int = 0
    left: int = 0
    fill: float = 114 / 255

    def place(self, images: Tensor) -> Tensor:
        """Resize and pad. The padding is made here, so no attack can reach it."""
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        bottom, right = self.padded[0] - self.size[0] - self.top, self.padded[1] - self.size[1] - self.left
        return F.pad(images, (self.left, right, self.top, bottom), value=self.fill)

    def to_network(self, fractions: Tensor) -> Tensor:
        """Corners as fractions of the picture, to pixels of the network's input."""
        return fractions * fractions.new_tensor(self.size[::-1] * 2) + fractions.new_tensor((self.left, self.top) * 2)

    def to_fractions(self, boxes: Tensor) -> Tensor:
        return (boxes - boxes.new_tensor((self.left, self.top) * 2)) / boxes.new_tensor(self.size[::-1] * 2)


@dataclass
class Candidates:
    """One head's raw output before NMS, for a batch."""

    logits: Tensor
    """(batch, candidate, class): the logit of the score that a detection would get."""
    locate: Callable[[], Tensor]
    """Computes `boxes`, so that an objective which never reads them skips the box branch."""
    objectness: Tensor | None = None
    """(batch, candidate) logits, where the head has them."""
    proposals: bool = False
    """A region proposal head, whose one class is the foreground."""
    fixed: bool = True
    """Whether candidate i is the same anchor in every pass."""
    offsets: Tensor | None = field(default=None, repr=False)
    """The proposal head's raw box regression."""

    @cached_property
    def boxes(self) -> Tensor:
        """(batch, candidate, 4) corners in the network's pixels."""
        return self.locate()


def joint_logit(first: Tensor, second: Tensor) -> Tensor:
    """logit(sigmoid(first) * sigmoid(second)), without underflow."""
    return first + second - torch.logaddexp(F.softplus(first), second)


class Detector(ABC):
    """A detector behind one interface. `inputs` are what `Layout.place` returns: RGB in [0, 1]."""

    names: list[str]
    device: torch.device
    digest: str
    """Of its weights, so that a run notices another model."""
    settings: dict[str, Any]
    """How it predicts, for the report."""
    loss_parts: tuple[str, ...] = ("box", "objectness", "class")
    two_stage = False
    """Whether `rpn`, `propose` and `score_boxes` are available."""

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """How the model's own preprocessing treats a picture of this size."""

    @abstractmethod
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        """The model's ordinary prediction on pictures of one size, as if each were given alone."""

    @abstractmethod
    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        """The head that makes the detections, then the proposal head if there is one."""

    @abstractmethod
    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Tensor], rng: Randomness) -> dict[str, Tensor]:
        """The native `loss_parts`, for each image alone. Targets: rows like `Detections`."""

    def usual_batch(self, size: Size) -> int:
        """About a megapixel of network input on a CPU, where more is no faster; four on a GPU."""
        room = 1_000_000 if self.device.type == "cpu" else 4_000_000
        return max(min(room // math.prod(self.layout(size).padded), 40 * room // math.prod(size), 16), 1)

    def rpn(self, inputs: Tensor, layout: Layout) -> Candidates:
        """The proposal head alone."""
        raise self._lacks("region proposals")

    def propose(self, inputs: Tensor, layout: Layout, count: int, iou: float) -> list[Tensor]:
        """For each image, up to `count` rows of corners and score, after NMS at `iou`."""
        raise self._lacks("region proposals")

    def score_boxes(self, inputs: Tensor, layout: Layout, boxes: Sequence[Tensor]) -> list[Tensor]:
        """The class logits of given boxes, background last."""
        raise self._lacks("scores for given boxes")

    def features(self, inputs: Tensor) -> list[Tensor]:
        raise self._lacks("backbone features")

    def _lacks(self, capability: str) -> InputError:
        return InputError(f"this attack needs {capability}, which a one-stage detector does not give")
