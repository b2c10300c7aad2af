"""An mmdet test pipeline: running it on a picture, and following it with a gradient.

What each step does is measured and not assumed. A black and a white picture show where the picture goes, and noise
shows whether our differentiable layout gives what the real steps give.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import mmcv.image.io
import numpy as np
import torch
from torch import Tensor

from detattack.core.pixels import Picture, Size, resize, to_tensor
from detattack.detection.adapters.base import Layout
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.detection.adapters.mmdet.resampling import Resize, resampled
from detattack.errors import InputError, first_line, out_of_memory

_WHITE = 255
_ROUNDING = 2.0
"""In grey levels. The libraries round after each axis of each resize, and OpenCV its weights too."""
_NOISE_RANGE = 64, 192
"""Far enough from black and white that a sharpening filter's overshoot is not clipped."""


def step_name(step: Any) -> str:
    """The name of a step's class.

    Args:
        step: built, or as a config states it: by name, with or without a scope, or by class.
    """
    kind = step["type"] if isinstance(step, dict) else type(step)
    return getattr(kind, "__name__", kind).rpartition(".")[2]


def _cannot_follow(step: Any, why: str) -> InputError:
    return InputError(f"the attack's gradient cannot follow the pipeline's step {step_name(step)}: it {why}")


class Pipeline:
    """A pipeline, for pictures in memory.

    Args:
        transforms: its steps, built. The first loads the image; it and those that load labels are left out.

    Attributes:
        scale: how the pipeline's output relates to grey levels.
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._dtype = np.float32 if getattr(transforms[0], "to_float32", False) else np.uint8
        self._steps = [step for step in transforms[1:] if "Annotations" not in step_name(step)]
        self.scale = PipelineScale.of(self._steps)
        self._layouts: dict[Size, Layout | InputError] = {}

    def __call__(self, picture: Picture) -> dict[str, Any]:
        """The `inputs` and `data_samples` of one picture.

        Args:
            picture: (height, width, 3) uint8 RGB.
        """
        *_, packed = self._results(picture)
        return packed

    def _results(self, picture: Picture) -> Iterator[dict[str, Any]]:
        size, image = picture.shape[:2], cv2.cvtColor(picture, cv2.COLOR_RGB2BGR).astype(self._dtype, copy=False)
        result = {"img": image, "img_id": 0, "img_path": None, "img_shape": size, "ori_shape": size}
        result["scale_factor"] = 1.0, 1.0  # the heads ask for it, also where no step resizes
        for step in self._steps:
            try:
                result = step(result)
            except Exception as error:  # a user's step can raise anything
                if out_of_memory(error):
                    raise
                picture_name = f"a picture of {size[1]}x{size[0]} px"
                raise InputError(
                    f"the pipeline's step {step_name(step)} fails on {picture_name} ({first_line(error)})"
                ) from error
            yield result

    def _levels(self, picture: Picture) -> Iterator[Tensor]:
        """The image after each step, as (3, height, width) RGB grey levels."""
        for count, (step, result) in enumerate(zip(self._steps, self._results(picture)), 1):
            image = (result or {}).get("inputs", (result or {}).get("img"))
            if isinstance(image, list):
                raise _cannot_follow(step, "is test-time augmentation; use the config's plain test pipeline")
            if isinstance(image, np.ndarray):
                image = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(image))).permute(2, 0, 1)
            if not isinstance(image, Tensor) or len(image) != 3:
                raise _cannot_follow(step, "does not give an image of three channels")
            yield PipelineScale.of(self._steps[:count]).to_levels(image)

    def _black_and_white(self, size: Size) -> Iterator[tuple[Any, Tensor, Tensor]]:
        return zip(self._steps, *(self._levels(np.full((*size, 3), level, np.uint8)) for level in (0, _WHITE)))

    def layout(self, size: Size) -> Layout:
        """How the pipeline resizes and pads. A step that does anything else, but `Normalize`, is refused by name.

        Args:
            size: the picture's height and width.
        """
        if size not in self._layouts:
            try:
                self._layouts[size] = self._followed(size)
            except InputError as error:
                self._layouts[size] = InputError(str(error))  # without the traceback, which holds the probes
        if isinstance(found := self._layouts[size], InputError):
            raise InputError(str(found))
        return found

    def layout_if_known(self, size: Size) -> Layout | None:
        """The `layout`, or None for a pipeline that the gradient cannot follow. It can still serve predictions.

        Args:
            size: the picture's height and width.
        """
        with suppress(InputError):
            return self.layout(size)
        return None

    def _followed(self, size: Size) -> Layout:
        stages: list[tuple[Layout, list[Resize]]] = []
        resizes: list[Resize] = []
        for step, black, white in self._black_and_white(size):
            placement = _placement(step, black, white)
            if placement.size != (resizes[-1].size if resizes else size):
                backend = getattr(step, "backend", None) or mmcv.image.io.imread_backend
                resizes = [*resizes, Resize(placement.size, backend, getattr(step, "interpolation", "bilinear"))]
            stages.append((placement, resizes))
        noise = np.random.default_rng(0).integers(*_NOISE_RANGE, (*size, 3), np.uint8)
        real, layout = list(self._levels(noise)), resampled(placement, size, resizes)
        if _gives(layout, noise, real[-1]):
            return layout
        for step, (placement, resizes), expected in zip(self._steps, stages, real):  # noqa: B007
            if not _gives(resampled(placement, size, resizes), noise, expected):
                break
        raise _cannot_follow(step, "does more than resize the picture, pad it with one colour or normalise it")

    def require_grey_levels(self, size: Size) -> None:
        """Refuse a pipeline in whose output a budget of grey levels would mean something else.

        Args:
            size: the height and width of a picture to try.
        """
        stages = []
        with suppress(InputError):  # a step that needs more than the picture shows nothing either way
            stages = list(self._black_and_white(size))
        for step, black, white in stages:
            if black.shape == white.shape and abs((white - black).max() - _WHITE) > _ROUNDING:
                raise InputError(
                    f"the pipeline's step {step_name(step)} changes the grey levels in which the budget is given; "
                    "normalise with `Normalize`, or in the data preprocessor"
                )


def _placement(step: Any, black: Tensor, white: Tensor) -> Layout:
    """Where a step leaves the picture, and the colour round it."""
    if getattr(step, "prob", 0) or black.shape != white.shape:
        raise _cannot_follow(step, "is random")
    inside = black[0] != white[0]
    rows, columns = (inside.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
    if not rows:
        raise _cannot_follow(step, "gives the same image for a black picture and a white one")
    layout = Layout((len(rows), len(columns)), (black.shape[1], black.shape[2]), rows[0], columns[0], fill=0.0)
    if layout.size == layout.padded:
        return layout
    corner = -1 if inside[0, 0] else 0
    red, green, blue = (level / _WHITE for level in black[:, corner, corner].tolist())
    return replace(layout, fill=red if red == green == blue else (red, green, blue))


def _gives(layout: Layout, picture: Picture, expected: Tensor) -> bool:
    """Whether the layout turns `picture` into the `expected` grey levels."""
    if layout.interpolation == "bilinear" and not layout.antialias:
        picture = resize(picture, layout.size)  # the same, and spares a large picture's floats
    ours = layout.place(to_tensor([picture]))[0] * _WHITE
    return ours.shape == expected.shape and bool((ours - expected).abs().max() <= _ROUNDING)
