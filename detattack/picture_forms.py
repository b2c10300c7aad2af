"""Pictures and masks in the forms that users hold them: arrays, tensors, PIL images and paths."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from detattack.core.pixels import Picture
from detattack.data import depth
from detattack.data.images import check_pixels, read_picture
from detattack.detection.masks import read_mask
from detattack.errors import InputError, first_line

_FORMS = "an array, a tensor, a PIL image or a path"
_ARRAY_TYPES = (np.uint8, np.float16, np.float32, np.float64)
_HIGHEST_NORMALISED = 10
"""Only for the wording of a refusal: floats that go above this look like grey levels."""
_WITHIN_A_LEVEL = 0.499
"""How far a value may lie from a grey level and still round to it, however ties are broken."""


@dataclass(frozen=True)
class Given:
    """One picture as the user gave it.

    Args:
        picture: its pixels, as a (height, width, 3) uint8 RGB array.
        restore: turns an attacked copy of `picture` into the user's form.
    """

    picture: Picture
    restore: Callable[[Picture], Any] = lambda attacked: attacked


class Pictures:
    """One picture, a batch or a list, as the user gave it.

    Args:
        given: the argument of a call.
        full_scale: the value that means white in files and PIL images of more than 8 bits.
    """

    def __init__(self, given: Any, full_scale: float | None = None) -> None:
        if isinstance(given, Mapping | bytes) or not (isinstance(given, Iterable) or _is_file_or_pil(given)):
            raise InputError(f"a picture is {_FORMS}, not a {type(given).__name__}")
        is_block = isinstance(given, Tensor) or (isinstance(given, np.ndarray) and given.dtype != object)
        self.single = _is_file_or_pil(given) or (is_block and given.ndim != 4)
        self._batch = given if isinstance(given, Tensor) and not self.single else None
        labelled = [("the picture", given)] if self.single else [(f"picture {i}", x) for i, x in enumerate(given)]
        self._each = [read(one, label, full_scale) for label, one in labelled]
        self.arrays = [one.picture for one in self._each]

    def results(self, values: list) -> Any:
        """`values`, one for each picture: alone for a single picture, and otherwise the list."""
        return values[0] if self.single else values

    def restored(self, attacked: Sequence[Picture]) -> Any:
        """The `attacked` copies in the form in which the pictures came."""
        each = [one.restore(picture) for one, picture in zip(self._each, attacked)]
        if self._batch is not None:
            return torch.stack(each) if each else self._batch.detach().clone()
        return self.results(each)

    def masks(self, given: Any) -> list[np.ndarray]:
        """The `given` masks, one for each picture, as (height, width) arrays that are true where they are not black."""
        one_mask = _is_file_or_pil(given) or getattr(given, "ndim", None) in ((2, 3) if self.single else (2,))
        listed = [given] if one_mask or not isinstance(given, Iterable) else list(given)
        advice = "give one (height, width) mask for each picture"
        if len(listed) != len(self.arrays):
            raise InputError(f"{advice}, not {len(listed)} for {len(self.arrays)}")
        masks = [_mask(mask, f"mask {i}") for i, mask in enumerate(listed)]
        for i, (mask, picture) in enumerate(zip(masks, self.arrays)):
            if mask.shape != picture.shape[:2]:
                raise InputError(f"{advice}: mask {i} is {mask.shape}, and its picture {picture.shape[:2]}")
        return masks


def read(given: Any, label: str, full_scale: float | None = None, *, channel_first: bool = False) -> Given:
    """One picture of any form. Its layout follows from its type, and its scale from its dtype; neither is guessed.

    Args:
        given: an array, a tensor, a PIL image or a path.
        label: what an error calls it.
        full_scale: the value that means white in files and PIL images of more than 8 bits.
        channel_first: whether an array is laid out as a tensor is.
    """
    if isinstance(given, str | PathLike):
        return Given(read_picture(Path(given).expanduser(), full_scale=full_scale))
    if isinstance(given, Image.Image):
        return Given(_from_pil(given, label, full_scale), Image.fromarray)
    if not isinstance(given, Tensor | np.ndarray):
        raise InputError(f"{label} is a {type(given).__name__}, where {_FORMS} is expected")
    return _from_values(given, label, channel_first)


def _from_values(given: Any, label: str, channel_first: bool) -> Given:
    is_tensor = isinstance(given, Tensor)
    if not ((given.dtype == torch.uint8 or given.is_floating_point()) if is_tensor else given.dtype in _ARRAY_TYPES):
        raise InputError(
            f"{label} is of {given.dtype}, which leaves open what value means white; give uint8, or floats from 0 to 1"
        )
    channel_first = channel_first or is_tensor
    _check_shape(tuple(given.shape), label, channel_first)
    if not channel_first and given.dtype == np.uint8 and given.shape[2:] == (3,):
        return Given(given)
    values = given.detach().cpu() if is_tensor else torch.from_numpy(given.copy())
    values = values[..., None] if values.ndim == 2 else values.permute(1, 2, 0) if channel_first else values
    values = values.expand(-1, -1, 3)
    levels = _levels(values, label) if values.is_floating_point() else values

    def restore(attacked: Picture) -> Any:
        result = torch.tensor(attacked)
        result = _with_change(values, levels, result) if values.is_floating_point() else result
        result = (result.permute(2, 0, 1) if channel_first else result).contiguous()
        return result.to(given.device) if is_tensor else result.numpy()

    return Given(levels.contiguous().numpy(), restore)


def _is_file_or_pil(given: Any) -> bool:
    return isinstance(given, str | PathLike | Image.Image)


def _check_shape(shape: tuple[int, ...], label: str, channel_first: bool) -> None:
    channels, other_end = (shape[:1], shape[2:]) if channel_first else (shape[2:], shape[:1])
    if 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and channels[0] in (1, 3))):
        return
    expected = "(3, height, width)" if channel_first else "(height, width, 3)"
    advice = ""
    if len(shape) == 3 and channels == (4,):
        advice = "; leave out the fourth channel"
    elif len(shape) == 3 and other_end in ((1,), (3,)) and 0 not in shape:
        advice = f"; move the channels to the {'front' if channel_first else 'end'}"
    raise InputError(f"{label} has the shape {shape}, where {expected} in RGB or one grey channel is expected{advice}")


def _levels(values: Tensor, label: str) -> Tensor:
    """Floats in [0, 1] as the nearest grey levels."""
    exact = values.double()
    if not exact.isfinite().all():
        raise InputError(f"{label} holds values that are not finite")
    low, high, levels = exact.min().item(), exact.max().item(), (exact * 255).round_()
    if levels.min() < 0 or levels.max() > 255:
        advice = "undo any normalisation, which the model does itself, and clamp what a resize overshot"
        if low >= 0 and high > _HIGHEST_NORMALISED:
            advice = "if these are grey levels, divide by 255 or convert to uint8"
        raise InputError(f"{label} holds floats from {low:.3g} to {high:.3g}, where 0 to 1 is expected; {advice}")
    return levels.byte()


def _with_change(values: Tensor, levels: Tensor, attacked: Tensor) -> Tensor:
    """The user's floats plus the attack's change, so that rounding to `levels` spends none of the budget.

    The result rounds to `attacked` again, also after its own dtype has rounded it.
    """
    room = _WITHIN_A_LEVEL - 255 * torch.finfo(values.dtype).eps / 4
    remainder = (values.double() * 255 - levels).clamp_(-room, room)
    moved = remainder.add_(attacked).div_(255).clamp_(0, 1).to(values.dtype)
    return torch.where(attacked == levels, values, moved)


def _from_pil(image: Image.Image, label: str, full_scale: float | None) -> Picture:
    if not image.width * image.height:
        raise InputError(f"{label} has no pixels")
    source = Path(getattr(image, "filename", "") or label)
    check_pixels(image.width * image.height, source)
    try:
        upright = ImageOps.exif_transpose(image)
        is_deep = upright.mode.startswith(("I", "F"))
        # Pillow has no direct way to RGB from grey with premultiplied alpha.
        pixels = np.asarray(
            upright if is_deep else upright.convert("LA" if image.mode == "La" else None).convert("RGB")
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: cannot be read as an image ({first_line(error)})") from error
    return depth.eight_bit(pixels, source, full_scale).repeat(3, 2) if is_deep else pixels


def _mask(given: Any, label: str) -> np.ndarray:
    if isinstance(given, str | PathLike):
        return read_mask(Path(given).expanduser())
    if isinstance(given, Image.Image):
        given = _from_pil(given, label, full_scale=1)
    is_tensor = isinstance(given, Tensor)
    allowed = np.asarray((given != 0).cpu() if is_tensor else np.asarray(given) != 0)
    return np.asarray(allowed.any(0 if is_tensor else 2)) if allowed.ndim == 3 else allowed
