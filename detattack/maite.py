"""Adapters to the object-detection protocols of MAITE. Those are structural, so the `maite` package is not needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from detattack import picture_forms
from detattack.attacker import Attacker
from detattack.core.boxes import Detections
from detattack.core.pixels import Picture
from detattack.detection.adapters.base import Predictor
from detattack.detection.adapters.wrapped import Names, wrap_predictor
from detattack.errors import InputError

type Batch = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]
"""Images, targets and metadata, one of each for every datum."""


def _array_or_tensor(values: Any) -> Any:
    """MAITE allows any object that has `__array__`."""
    return values if isinstance(values, torch.Tensor) else np.array(values)


class AttackAugmentation:
    """An attack as a MAITE `Augmentation`.

    Args:
        attacker: the model to attack, and how.
        name: the `id` in the augmentation's `metadata`. By default it states the attack and its budget.
    """

    def __init__(self, attacker: Attacker, name: str | None = None) -> None:
        if not isinstance(attacker, Attacker):
            raise InputError(f"AttackAugmentation takes a detattack.Attacker, not a {type(attacker).__name__}")
        self.attacker = attacker
        self.metadata: Any = {"id": name or f"detattack.{attacker!r}"}

    def __call__(self, batch: Batch, /) -> Batch:
        """The batch with its images attacked. Targets and metadata are passed on as they are.

        Args:
            batch: its images are (channel, height, width) arrays or tensors of any sizes, uint8 or floats from 0 to 1,
                and come back in that form. With the seed, each datum's `id` decides its random draws.
        """
        images, targets, metadata = batch
        if len(metadata) != len(images) or not all(isinstance(each, Mapping) and "id" in each for each in metadata):
            raise InputError("each image of a MAITE batch needs metadata with an `id`, which seeds its attack")
        names = [str(each["id"]) for each in metadata]
        arrays = map(_array_or_tensor, images)
        clean = [picture_forms.read(array, f"datum {name}", channel_first=True) for array, name in zip(arrays, names)]
        attacked = self.attacker([each.picture for each in clean], names=names)
        return [each.restore(picture) for each, picture in zip(clean, attacked)], targets, metadata


def wrap_model(model: Any, dtype: str, names: Names | None = None) -> Predictor:
    """Make a victim of a MAITE object-detection `Model`. It can be scored, but has no gradient to attack.

    Args:
        model: is given (3, height, width) RGB arrays.
        dtype: what it expects, which the protocol leaves open: `uint8`, or `float32` from 0 to 1.
        names: the classes, in the order of its labels. By default they are the `index2label` of its metadata.
    """
    if dtype not in ("uint8", "float32"):
        raise InputError(f"dtype is 'uint8', or 'float32' for pixels from 0 to 1, not {dtype!r}")
    if names is None and not (names := getattr(model, "metadata", {}).get("index2label")):
        raise InputError("the model's metadata has no index2label; give its classes as `names`")

    def predict(picture: Picture) -> Detections:
        image = np.ascontiguousarray(picture.transpose(2, 0, 1))
        (found,) = model([image if dtype == "uint8" else image / np.float32(255)])
        parts = map(_array_or_tensor, (found.boxes, found.scores, found.labels))
        boxes, scores, labels = (torch.as_tensor(part).cpu() for part in parts)
        if scores.ndim == 2:  # a score for every class
            if ((labels < 0) | (labels >= scores.shape[1])).any():
                raise InputError(f"the model returned a label outside its {scores.shape[1]} columns of scores")
            scores = scores.gather(1, labels.long().reshape(-1, 1)).flatten()
        return Detections(boxes, scores, labels)

    return wrap_predictor(predict, names)
