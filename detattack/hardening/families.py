"""Which models can be hardened, and by which trainer. A framework is imported only for one of its models."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from detattack.detection.adapters import family
from detattack.detection.adapters.base import Predictor
from detattack.errors import InputError
from detattack.hardening.course import Course, Weights
from detattack.settings import Model

_MODULES = {"yolo": "yolos", "mmdet": "with_mmdet"}
"""By the adapters' family: the module whose `save_live` writes the checkpoint of a live model."""


@dataclass(frozen=True)
class Family:
    """How one kind of model is hardened.

    Args:
        train: runs the epochs that are left of a course.
        serialise: gives a model's checkpoint with other weights, and a record of how they were made.
        file: the name of the result.
    """

    train: Callable[[Course], None]
    serialise: Callable[[Model, Weights, dict[str, Any]], bytes]
    file: str


def _module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


@contextmanager
def as_checkpoint(model: Model) -> Iterator[Model]:
    """A `model` whose source is a file. A live one is saved as its framework would save it, and so is left alone."""
    if (kind := family(model)) not in _MODULES:
        what = f"of the {kind} family" if kind else f"a {type(model.source).__name__}"
        raise InputError(f"harden takes ultralytics, YOLOv5 and mmdet detectors, and this model is {what}")
    if model.tile:
        raise InputError("harden trains on whole frames, so its model takes no `tile`; audit the result with --tile")
    if isinstance(model.source, str):
        if not Path(model.source).exists():  # which a loader might take for a name to download
            raise InputError(f"{model.source}: no such file")
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="detattack-") as folder:
        named = replace(model, name=model.name or type(model.source).__name__)
        yield _module(_MODULES[kind]).save_live(named, Path(folder))


def family_of(model: Model, detector: Predictor) -> Family:
    """How to harden a `model` whose source is a file, and whose adapter is `detector`."""
    if family(model) == "mmdet":
        return Family(_module("with_mmdet").train, _module("with_mmdet").serialise, "hardened.pth")
    yolos = _module("yolos")
    trainer = "with_yolov5" if yolos.is_anchor_based(model, detector) else "with_ultralytics"
    return Family(_module(trainer).train, yolos.serialise, "hardened.pt")
