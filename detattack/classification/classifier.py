"""A classifier as the attacks see it: images in [0, 1] go in, logits come out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core.modules import frozen_copy, fused, probe_image, weights_digest
from detattack.core.pixels import straight_through, whole_levels
from detattack.errors import InputError, first_line

BATCH_PIXELS = 1_000_000
"""Queries go through a model in batches of about this many pixels, however many an attack asks for."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """What a network expects, applied in this order: channels, resize, centre crop, normalisation."""

    mean: Sequence[float] = ()
    """One value for each channel that the network takes. Empty: the image goes in as it is."""
    std: Sequence[float] = ()
    resize: int | None = None
    """The shorter side's new length."""
    interpolation: str = "bilinear"
    crop: int | None = None
    chip: int | None = None
    """The side of the chips that the network was trained on; a run saves chips of this size."""

    def __call__(self, images: Tensor) -> Tensor:
        if len(self.mean) == 1 and images.shape[1] == 3:
            images = (images * images.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
        if self.resize and min(images.shape[2:]) != self.resize:
            size = [self.resize * length // min(images.shape[2:]) for length in images.shape[2:]]
            for stage in ([images.shape[2], size[1]], size):  # as Pillow does it: across, then down, each in 8 bits
                images = F.interpolate(images, stage, mode=self.interpolation, antialias=True)
                images = straight_through(images, whole_levels(images.detach().clamp(0, 1)))
        if self.crop:
            height, width = images.shape[2:]
            if min(height, width) < self.crop:
                raise InputError(f"the chips are {width}x{height} px, smaller than the model's {self.crop} px crop")
            top, left = round((height - self.crop) / 2), round((width - self.crop) / 2)
            images = images[:, :, top : top + self.crop, left : left + self.crop]
        if self.mean:
            mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
            images = (images - mean) / std
        return images


class Classifier:
    """A frozen private copy of `network`, with its class names and preprocessing."""

    def __init__(
        self,
        network: nn.Module,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.device = torch.device(device)
        self.network = frozen_copy(network, self.device)
        self.classes = None if classes is None else [str(name) for name in classes]
        self.preprocessing = preprocessing or Preprocessing()
        first = next((module for module in self.network.modules() if isinstance(module, nn.Conv2d)), None)
        self._takes_colour = first is not None and first.in_channels == 3
        self._channels_last = True

    def prepare(self, channels: int, height: int, width: int) -> int:
        """Check that the network takes such images, make it fast, and return its number of classes."""
        probe = probe_image(channels, height, width, self.device).repeat(2, 1, 1, 1)
        try:
            logits = self(probe)
        except RuntimeError:
            self._make_contiguous()  # a forward pass that calls `view` on a feature map needs this layout
            try:
                logits = self(probe)
            except RuntimeError as error:
                shape = f"{channels}x{height}x{width}"
                raise InputError(f"the model does not take {shape} images ({first_line(error)})") from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError("the model is not a classifier: it must return logits of shape (batch, classes)")
        if self.classes is not None and len(self.classes) != logits.shape[1]:
            raise InputError(f"the model has {logits.shape[1]} outputs but {len(self.classes)} class names")
        if not logits.isfinite().all():
            raise InputError("the model returns logits that are not finite")
        self.digest = weights_digest(self.network)
        self.network = fused(self.network, lambda network: network(self._inputs(probe)))
        return logits.shape[1]

    def _make_contiguous(self) -> None:
        self._channels_last = False
        for weight in self.network.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    def _inputs(self, images: Tensor) -> Tensor:
        images = self.preprocessing(images)
        if self._takes_colour:
            images = images.expand(-1, 3, -1, -1)
        return images.clone(memory_format=torch.channels_last if self._channels_last else torch.contiguous_format)

    def __call__(self, images: Tensor) -> Tensor:
        inputs = self._inputs(images)
        outputs = [self.network(part) for part in inputs.split(max(1, BATCH_PIXELS // inputs[0, 0].numel()))]
        logits = [getattr(output, "logits", output) for output in outputs]  # transformers wraps its logits
        return logits[0] if len(logits) == 1 else torch.cat(logits)
