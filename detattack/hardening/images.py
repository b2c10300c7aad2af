"""Which images are trained on, which choose the epoch, and which are audited. No image does the first and another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import torch

from detattack.core.boxes import Detections
from detattack.data.selection import spread
from detattack.data.splits import NoSuchSplit
from detattack.detection.adapters.base import Detector
from detattack.errors import InputError, some
from detattack.runs.detection_task import DetectionTask
from detattack.settings import DataSettings, HardeningSettings, RunSettings

_CHECKED = 2
"""The images that choose the epoch, for each that is audited. An audit spends far longer on an image."""
_HELD_OUT = 0.2
"""The largest share of the images that is audited, and so not trained on, where one set serves for both."""


@dataclass(frozen=True)
class Images:
    """The model with its images.

    Args:
        training: the model on the training data.
        objects: for the position in `training` of each image to train on, its labels in the model's classes.
        val: the model on all the validation data.
        checked: the positions in `val` of the images that choose the epoch.
        audited: the settings that give the audit its images.
        notes: what the reader of the report should know.
    """

    training: DetectionTask
    objects: dict[int, Detections]
    val: DetectionTask
    checked: list[int]
    audited: DataSettings
    notes: list[str]

    @property
    def detector(self) -> Detector:
        """The original model's adapter."""
        return cast(Detector, self.training.detectors[0])


def choose_images(settings: HardeningSettings, device: torch.device) -> Images:
    """Load the model and both data sets, and share the images out.

    Args:
        settings: of the hardening.
        device: where the model runs.
    """
    training = _training_task(settings, device)
    with _blaming_val():
        val = training.with_data(replace(settings.val, sample=None))
    for task, path in ((training, settings.data.path), (val, settings.val.path)):
        if task.data.truths is None:
            raise InputError(f"{path}: has no labels, and hardening needs them")
    trainable, audited = {item.digest for item in training.items}, settings.val
    fresh = [i for i, item in enumerate(val.items) if item.digest not in trainable]
    if 2 * (len(val.items) - len(fresh)) > min(len(val.items), len(trainable)):  # the two are much the same set
        audited = replace(audited, sample=min(audited.sample or 1, max(round(_HELD_OUT * len(val.items)), 1)))
    names = {item.name for item in val.with_data(audited).items}
    in_audit = [i for i, item in enumerate(val.items) if item.name in names]
    others = [i for i in fresh if i not in in_audit]
    checked = spread(others, _CHECKED * len(in_audit)) if _CHECKED * len(others) >= len(in_audit) else in_audit
    held_out = {val.items[i].digest for i in in_audit}
    objects = {i: training.labels(0, i) for i, item in enumerate(training.items) if item.digest not in held_out}
    if not any(map(len, objects.values())):
        but = ", once those of --val are set aside" * (len(objects) < len(training.items))
        raise InputError(f"{settings.data.path}: has no image with an object of the model's classes{but}")
    if not any(len(val.labels(0, i)) for i in checked):
        raise InputError(
            f"{settings.val.path}: the {len(checked)} images that would choose the epoch hold no object of the "
            "model's classes; see --class-map and --val-sample"
        )
    notes = _about_classes(training, objects)
    if left_out := len(training.items) - len(objects):
        notes.append(f"{left_out} images of the training data were set aside to score on. The original may know them.")
    if checked is in_audit:
        notes.append("The audit's images also chose the epoch, for want of others, which favours the hardened model.")
    return Images(training, objects, val, checked, audited, notes)


def _training_task(settings: HardeningSettings, device: torch.device) -> DetectionTask:
    """Unless the user chose a split, it is `train` in data that states one, and otherwise all of the data."""

    def on(data: DataSettings) -> DetectionTask:
        return DetectionTask(RunSettings(models=(settings.model,), data=data), device)

    try:
        return on(replace(settings.data, split=settings.data.split or "train"))
    except NoSuchSplit:
        if settings.data.split:
            raise
    return on(settings.data)


@contextmanager
def _blaming_val() -> Iterator[None]:
    """The readers' advice names the options of --data, and --val has its own."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("--split", "--val-split").replace("--image-root", "--val-image-root")
        raise InputError(message.replace("--data", "--val")) from error


def _about_classes(training: DetectionTask, objects: dict[int, Detections]) -> list[str]:
    taught = {label for found in objects.values() for label in found.labels.tolist()}
    if absent := [name for label, name in enumerate(training.detectors[0].names) if label not in taught]:
        return [f"The training images label no {some(absent)}, so the hardened model may find fewer of those."]
    return []
