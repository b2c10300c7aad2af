"""A classifier as the attacks see it: images in [0, 1] go in, logits come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core.devices import constant, exact_float32
from detattack.core.modules import frozen_copy, probe_image, weights_digest
from detattack.core.pixels import straight_through, whole_levels
from detattack.core.preparation import prepare
from detattack.core.user_code import blaming
from detattack.errors import InputError

BATCH_PIXELS = 1_000_000
"""Queries go through a model in batches of about this many pixels, however many an attack asks for."""

_LUMA = (0.299, 0.587, 0.114)
_CROP_MODES = ("center", "squash", "border")


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """What a network expects, applied in this order: channels, resize, centre crop, normalisation.

    Args:
        mean: one value for each channel that the network takes. Empty: the image goes in as it is.
        std: the same number of values.
        resize: the side to which the image is resized, as `crop_mode` says.
        interpolation: `bilinear` or `bicubic`, antialiased as Pillow does it.
        crop: the side of the centre crop.
        chip: the side of the chips that the network was trained on. A run saves chips of this size.
        crop_mode: as in timm. `center` resizes the shorter side, `squash` both sides, and `border` the longer side,
            after which the image is padded with the mean.
    """

    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    resize: int | None = None
    interpolation: str = "bilinear"
    crop: int | None = None
    chip: int | None = None
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            if not isinstance(values := getattr(self, name), list | tuple):  # a number, a tensor or an array
                object.__setattr__(self, name, torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
        # torchvision's InterpolationMode holds its name as its value.
        object.__setattr__(self, "interpolation", getattr(self.interpolation, "value", self.interpolation))
        if bool(self.mean) != bool(self.std) or 0 in self.std:
            raise InputError("give Preprocessing both a mean and a std that is not 0, or neither")
        if self.crop_mode not in _CROP_MODES or self.interpolation not in ("bilinear", "bicubic"):
            raise InputError(
                f"Preprocessing resizes by bilinear or bicubic, with a crop_mode of {', '.join(_CROP_MODES)}"
            )

    def __call__(self, images: Tensor) -> Tensor:
        """The network's input for a batch in [0, 1]."""
        if len(self.mean) == 1 and images.shape[1] == 3:
            images = (images * constant(_LUMA, images)[:, None, None]).sum(1, keepdim=True)
        if self.resize:
            images = self._resized(images, self.resize)
        if self.crop:
            if self.crop_mode == "border":
                images = self._padded(images, self.crop)
            height, width = images.shape[2:]
            if min(height, width) < self.crop:
                raise InputError(f"the chips are {width}x{height} px, smaller than the model's {self.crop} px crop")
            top, left = round((height - self.crop) / 2), round((width - self.crop) / 2)
            images = images[:, :, top : top + self.crop, left : left + self.crop]
        if self.mean:
            mean, std = (constant(tuple(values), images)[:, None, None] for values in (self.mean, self.std))
            images = (images - mean) / std
        return images

    def _resized(self, images: Tensor, side: int) -> Tensor:
        lengths = list(images.shape[2:])
        size = {
            "center": [side * length // min(lengths) for length in lengths],
            "squash": [side, side],
            "border": [max(round(length / (max(lengths) / side)), 1) for length in lengths],
        }[self.crop_mode]
        # As Pillow does it: across and then down, each in 8 bits.
        for stage in () if size == lengths else ([lengths[0], size[1]], size):
            images = F.interpolate(images, stage, mode=self.interpolation, antialias=True)
            images = straight_through(images, whole_levels(images.detach().clamp(0, 1)))
        return images

    def _padded(self, images: Tensor, side: int) -> Tensor:
        rows, columns = (max(side - length, 0) for length in images.shape[2:])
        fill = whole_levels(constant(tuple(self.mean or [0.0]), images))[:, None, None]
        return F.pad(images - fill, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)) + fill


class Classifier:
    """A frozen private copy of a network, with its class names and preprocessing.

    Args:
        network: maps a batch to logits.
        classes: the name of each output. By default they are the class folders in sorted order, or a CSV's indices.
        preprocessing: what the network expects. By default it takes the images in [0, 1] as they are.
        device: where the copy lives.
    """

    def __init__(
        self,
        network: nn.Module,
        classes: Sequence[str] | Mapping[int, str] | None = None,
        preprocessing: Preprocessing | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(network, nn.Module) or not isinstance(preprocessing, Preprocessing | None):
            raise InputError("Classifier takes an nn.Module, its class names, and a detattack.Preprocessing")
        self.device = torch.device(device)
        self.network = self._fast = frozen_copy(network, self.device)
        self.classes = None if classes is None else _in_order(classes)
        self.preprocessing = preprocessing or Preprocessing()
        first = next((weight for weight in self.network.parameters() if weight.ndim == 4), None)
        self._takes_colour = first is not None and first.shape[1] == 3
        self._memory_format = torch.contiguous_format

    def prepare(self, channels: int, height: int, width: int, precision: str | None = None) -> int:
        """Check that the network takes images of a shape, make it fast, and return its number of classes.

        Args:
            channels: of the images.
            height: in pixels, before the preprocessing.
            width: likewise.
            precision: of `fast_logits`: `auto` (the default), `float32` or `bfloat16`.
        """
        probe = probe_image(channels, height, width, self.device).repeat(2, 1, 1, 1)
        with blaming(f"the model does not take {channels}x{height}x{width} images"):
            logits = self(probe)
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError("the model is not a classifier: it must return logits of shape (batch, classes)")
        if self.classes is not None and len(self.classes) != logits.shape[1]:
            raise InputError(f"the model has {logits.shape[1]} outputs but {len(self.classes)} class names")
        if not logits.isfinite().all():
            raise InputError("the model returns logits that are not finite")
        self.digest = weights_digest(self.network)
        copies = prepare(self.network, _differences, self._inputs(probe), precision or "auto")
        self.network, self._fast, self._memory_format = copies.model, copies.fast, copies.memory_format
        return logits.shape[1]

    def _inputs(self, images: Tensor) -> Tensor:
        images = self.preprocessing(images)
        if self._takes_colour:
            images = images.expand(-1, 3, -1, -1)
        return images.clone(memory_format=self._memory_format)

    def __call__(self, images: Tensor) -> Tensor:
        """The logits of a batch in [0, 1], computed in float32."""
        with exact_float32(self.device):
            return self._through(self.network, images)

    def fast_logits(self, images: Tensor) -> Tensor:
        """The same for gradients alone. They may have been computed in bfloat16, so they must decide nothing."""
        return self._through(self._fast, images).float()

    def _through(self, network: nn.Module, images: Tensor) -> Tensor:
        inputs = self._inputs(images)
        logits = [_logits(network, part) for part in inputs.split(max(1, BATCH_PIXELS // inputs[0, 0].numel()))]
        return logits[0] if len(logits) == 1 else torch.cat(logits)


def _logits(network: nn.Module, inputs: Tensor) -> Tensor:
    """transformers and others wrap their logits in an object, a mapping or a tuple."""
    output = network(inputs)
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple | list) and len(output) == 1 else output
    if not isinstance(output, Tensor):
        raise InputError("the model is not a classifier: it must return logits of shape (batch, classes)")
    return output


def _differences(network: nn.Module, inputs: Tensor) -> Tensor:
    """Attacks follow only the differences between logits, whose loss to rounding a large common part would hide."""
    logits = _logits(network, inputs).float()
    return logits - logits.mean(1, keepdim=True)


def _in_order(classes: Sequence[str] | Mapping) -> list[str]:
    """From a list, a mapping from index to name, or one from name to index such as ImageFolder's `class_to_idx`."""
    if not isinstance(classes, Mapping):
        return [str(name) for name in classes]
    by_index = (
        {i: name for name, i in classes.items()} if all(isinstance(i, int) for i in classes.values()) else classes
    )
    return [str(by_index[index]) for index in sorted(by_index, key=int)]
