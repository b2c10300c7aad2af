"""The table of loaders. A framework is imported only when one of its models is loaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from detattack.detection.adapters.base import Predictor
from detattack.detection.adapters.tiles import tiled
from detattack.detection.adapters.wrapped import ModuleDetector
from detattack.errors import InputError
from detattack.settings import Model


@dataclass(frozen=True)
class Loader:
    """One family of detectors.

    Args:
        module: the module whose `load(model, device)` returns the adapter.
        recognises: whether a model is of this family. It must not import the framework.
        settings: the fields of `Model` that the family reads, besides those that apply to every model.
        extra: the extra that installs the framework, where the module does not say so itself.
    """

    module: str
    recognises: Callable[[Model], bool]
    settings: tuple[str, ...] = ()
    extra: str | None = None


def _made_by(source: object, package: str) -> bool:
    """Whether the class of a live object, or one of its bases, comes from `package`."""
    return any(kind.__module__.startswith(f"{package}.") for kind in type(source).__mro__)


def _has_suffix(source: object, suffix: str) -> bool:
    return isinstance(source, str | Path) and str(source).lower().endswith(suffix)


def _holds(source: object, package: str, endings: tuple[str, ...]) -> bool:
    """Whether a live module, or one inside it, has a class from `package` whose name has one of the `endings`."""
    parts = source.modules() if isinstance(source, nn.Module) else ()
    kinds = {kind for part in parts for kind in type(part).__mro__}
    return any(kind.__module__.startswith(f"{package}.") and kind.__name__.endswith(endings) for kind in kinds)


def _is_transformers(model: Model) -> bool:
    """A hub name, a `save_pretrained` folder, a pipeline, or a live model alone or paired with its processor."""
    source = model.source[0] if isinstance(model.source, tuple | list) and len(model.source) == 2 else model.source
    if isinstance(source, str | Path):
        return str(source).startswith("hf:") or os.path.isfile(os.path.join(source, "config.json"))
    return _made_by(source, "transformers.pipelines") or _holds(source, "transformers", ("ForObjectDetection",))


def _is_torchvision(model: Model) -> bool:
    if isinstance(model.source, str):
        return model.source.startswith("torchvision:")
    return _holds(model.source, "torchvision", ("GeneralizedRCNN", "RetinaNet", "FCOS", "SSD"))


def _is_mmdet(model: Model) -> bool:
    return bool(model.config) or _made_by(model.source, "mmdet")


def _is_yolo(model: Model) -> bool:
    """Any other file, or a live module with a YOLO's head, whichever fork's classes it has."""
    if not isinstance(model.source, nn.Module):
        return isinstance(model.source, str | Path)
    return _made_by(model.source, "ultralytics") or any(
        type(part).__name__ == "Classify"  # which the loader refuses with its cause
        or (hasattr(part, "nc") and any(hasattr(part, sign) for sign in ("anchors", "reg_max", "num_queries")))
        for part in model.source.modules()
    )


EVERY_MODEL_SETTINGS = ("class_map", "precision", "tile", "tile_overlap")
_NMS = ("iou", "max_det")

LOADERS = {
    "module": Loader(f"{__name__}.wrapped", lambda model: isinstance(model.source, ModuleDetector), _NMS),
    "predictor": Loader(f"{__name__}.wrapped", lambda model: isinstance(model.source, Predictor), ("max_det",)),
    "transformers": Loader(f"{__name__}.transformers.loading", _is_transformers, ("config", "max_det"), "transformers"),
    "torchvision": Loader(f"{__name__}.torchvision.loading", _is_torchvision, _NMS),
    "onnx": Loader(
        f"{__name__}.onnx", lambda model: _has_suffix(model.source, ".onnx"), ("imgsz", "multi_label", *_NMS), "onnx"
    ),
    "mmdet": Loader(f"{__name__}.mmdet.loading", _is_mmdet, ("config", *_NMS)),
    "yolo": Loader(
        f"{__name__}.yolo.loading", _is_yolo, ("model_code", "imgsz", "multi_label", "like_val", "head", *_NMS)
    ),
}
"""By family. The first that recognises a model loads it."""


def family(model: Model) -> str | None:
    """The key in `LOADERS` of the family that `model` belongs to, or None if it is no detector that we know."""
    return next((name for name, loader in LOADERS.items() if loader.recognises(model)), None)


def load_detector(source: object, device: torch.device) -> Predictor:
    """The adapter for a model. A live model is copied, and left as it is.

    Args:
        source: a `Model`, or anything that is the source of one.
        device: where the adapter runs.
    """
    model = source if isinstance(source, Model) else Model(source)
    if (name := family(model)) is None:
        raise InputError(
            f"a {type(model.source).__name__} is not a detector of a family that we know; "
            "wrap it with detattack.wrap_module or detattack.wrap_predictor"
        )
    with torch.inference_mode(False):
        adapter = _imported(LOADERS[name]).load(replace(model, precision=model.precision or "auto"), device)
    return tiled(adapter, model)


def _imported(loader: Loader) -> ModuleType:
    try:
        return import_module(loader.module)
    except ModuleNotFoundError as error:
        if loader.extra is None:
            raise
        advice = f'pip install ".[{loader.extra}]"'
        raise InputError(f"this model needs {error.name}, which is not installed: {advice}") from error
