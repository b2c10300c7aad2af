"""What an image processor does to a picture, as steps that carry a gradient."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.core.pixels import Picture, Size, to_tensor
from detattack.detection.adapters.base import Layout
from detattack.errors import InputError

_RESIZES = ("bilinear", True), ("bicubic", True), ("bilinear", False), ("bicubic", False), ("nearest-exact", False)
"""The interpolations that processors use, each with whether it antialiases."""
_PROBE_SIZE = 480, 640
_PROBE_REDUCTION = 1.5
"""Antialiasing shows only in a reduction."""
_MOST_ERROR = 8 / 255
"""On a picture of noise. Rounding gives a third of a level, bicubic in place of Lanczos five, and a crop over forty."""


class Preprocessing:
    """Follows an image processor. Its sizes, normalisation and interpolation are measured on probe pictures.

    Args:
        processor: a transformers image processor.
        device: where the model runs.
    """

    def __init__(self, processor: Any, device: torch.device) -> None:
        self._processor, self._device = processor, device
        self._layouts: dict[Size, Layout] = {}
        black, white = (self._pixels(np.full((*_PROBE_SIZE, 3), level, np.uint8))[0, :, :1, :1] for level in (0, 255))
        self._offset, self._scale = black, white - black
        red, green, blue = (-black / self._scale).flatten().tolist()  # it pads with zeros, after it has normalised
        self._style = Layout(_PROBE_SIZE, _PROBE_SIZE, fill=(red, green, blue))
        self._style = self._closest_resize()

    def __call__(self, pictures: list[Picture], **options: Any) -> dict[str, Tensor]:
        """The processor's own result, as keyword arguments for the model."""
        given = [np.array(picture) for picture in pictures]  # torch takes no read-only or reversed array
        made = self._processor(images=given, input_data_format="channels_last", return_tensors="pt", **options)
        return dict(made.to(self._device))

    def _pixels(self, picture: Picture, **options: Any) -> Tensor:
        return self([picture], **options)["pixel_values"].float()

    def _sized(self, style: Layout, size: Size) -> Layout:
        blank = np.zeros((*size, 3), np.uint8)
        resized, padded = self._pixels(blank, do_pad=False).shape, self._pixels(blank).shape
        return replace(style, size=(resized[2], resized[3]), padded=(padded[2], padded[3]))

    def _closest_resize(self) -> Layout:
        height, width = (round(_PROBE_REDUCTION * side) for side in self._sized(self._style, _PROBE_SIZE).size)
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        wanted, layout = (self._pixels(noise) - self._offset) / self._scale, self._sized(self._style, (height, width))
        images = to_tensor([noise], self._device)
        styles = [replace(layout, interpolation=mode, antialias=antialias) for mode, antialias in _RESIZES]
        errors = {style: float((style.place(images) - wanted).abs().mean()) for style in styles}
        if min(errors.values()) > _MOST_ERROR:
            raise InputError(
                f"its {type(self._processor).__name__} does more than resize, normalise and pad, so no gradient can "
                "follow it; use wrap_module or wrap_predictor"
            )
        return min(styles, key=errors.__getitem__)

    def layout(self, size: Size) -> Layout:
        """How the processor resizes and pads a picture of `size`."""
        if size not in self._layouts:
            self._layouts[size] = self._sized(self._style, size)
        return self._layouts[size]

    def normalised(self, inputs: Tensor, layout: Layout) -> dict[str, Tensor]:
        """The model's keyword arguments, from a batch that `layout` has placed."""
        arguments = {"pixel_values": torch.addcmul(self._offset, inputs, self._scale)}
        if layout.padded != layout.size:
            arguments["pixel_mask"] = inputs.new_zeros(len(inputs), *layout.padded, dtype=torch.long)
            arguments["pixel_mask"][:, : layout.size[0], : layout.size[1]] = 1
        return arguments
