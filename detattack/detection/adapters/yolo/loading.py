"""Loading a YOLO or an ultralytics RT-DETR, from a file or a live object, and choosing its adapter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detattack.core import pickles
from detattack.core.modules import frozen_copy
from detattack.detection.adapters.base import Detector
from detattack.detection.adapters.yolo import anchor_based, forks
from detattack.detection.adapters.yolo.anchor_free import AnchorFreeDetector, is_stock
from detattack.detection.adapters.yolo.base import YoloDetector
from detattack.detection.adapters.yolo.checkpoints import stored_model
from detattack.detection.adapters.yolo.compat import downloads, tasks
from detattack.detection.adapters.yolo.ensemble import EnsembleDetector
from detattack.detection.adapters.yolo.layers import Layers
from detattack.detection.adapters.yolo.rtdetr import QueryDetector
from detattack.detection.adapters.yolo.sources import Source, source_of
from detattack.errors import InputError, first_line, out_of_memory
from detattack.settings import Model

_WITHOUT_BOXES = {"Classify": "classification", "SemanticSegment": "semantic segmentation", "Depth": "depth"}
"""The tasks of the heads that detect nothing."""


def load(settings: Model, device: torch.device) -> Detector:
    """The adapter of a model.

    Args:
        settings: the model with its settings. A live model is copied.
        device: where the adapter runs.
    """
    given, code = settings.source, Path(settings.model_code) if settings.model_code else None
    live = isinstance(given, nn.Module)
    label = f"the {type(given).__name__} model" if live else _downloaded(Path(given))
    content = {} if live else pickles.load(Path(label))
    try:
        source = source_of(given if live else stored_model(content, code), content if isinstance(content, dict) else {})
        return _adapter(source, settings, device)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if out_of_memory(error):
            raise
        advice = "" if live or code else "; if a fork changed its layers and kept their names, give --model-code"
        raise InputError(f"{label}: does not run as a YOLO detector ({first_line(error)}){advice}") from error


def adapt_in_training(model: Any, arguments: Mapping[str, Any]) -> Detector:
    """The adapter of an ultralytics model that is being trained. It shares the model's weights.

    Args:
        model: a `DetectionModel`.
        arguments: the trainer's, for the weights of the loss.
    """
    training = {name: value for name, value in arguments.items() if name != "single_cls"}  # the labels decide that
    if not is_stock(head := model.model[-1]):
        raise InputError(f"its head is {type(head).__name__}; adversarial training needs one of ultralytics' own")
    return AnchorFreeDetector(Source(model, vars(model), training, {}), Model(model), shared=True)


class _AnchorsInTraining(anchor_based.AnchorDetector):
    def _adopt(self, network: nn.Module, precision: str | None) -> None:
        self.model = self.fast = network


def adapt_anchors_in_training(source: Source, settings: Model) -> Detector:
    """The adapter of an anchor-based model that is being trained. It shares the model's weights.

    Args:
        source: the model, in evaluation mode, and what is recorded about it.
        settings: the user's.
    """
    return _AnchorsInTraining(source, settings)


def _downloaded(path: Path) -> Path:
    if path.exists() or str(path) not in downloads.GITHUB_ASSETS_NAMES:
        return path
    try:
        return Path(downloads.attempt_download_asset(str(path)))
    except OSError as error:
        raise InputError(f"{path}: no such file, and downloading it failed ({first_line(error)})") from error


def _adapter(source: Source, settings: Model, device: torch.device) -> YoloDetector:
    network: Any = source.network
    if isinstance(network, nn.ModuleList):
        parts = [source_of(member, {}).inside(source) for member in network]
        members = [_adapter(part, settings, device) for part in parts]
        return EnsembleDetector(parts[0], settings, members)
    if isinstance(exported := source.about.get("model"), str | Path):
        raise InputError(f"it stands for the exported file {exported}; give that file's path, or the .pt model")
    layers = network._modules.get("model")
    last: Any = layers[-1] if isinstance(layers, nn.Sequential) else None
    if task := _WITHOUT_BOXES.get(type(last).__name__):
        raise InputError(f"a {task} model, which detects no boxes")
    if _runs_layer_by_layer(network) and (hasattr(last, "num_queries") or is_stock(last)):
        network = Layers(layers)  # which leaves its loss, its arguments and its caches uncopied
    source = replace(source, network=frozen_copy(network, device))
    if hasattr(last, "num_queries"):
        return QueryDetector(source, settings)
    if anchor_based.find_head(network) is not None:
        return anchor_based.AnchorDetector(source, settings)
    if isinstance(network, Layers) and is_stock(last):
        return AnchorFreeDetector(source, settings)
    if forks.find_head(network) is not None:
        return forks.ForkDetector(source, settings)
    raise InputError("it has no YOLO head; wrap it with detattack.wrap_module or detattack.wrap_predictor")


def _runs_layer_by_layer(network: nn.Module) -> bool:
    """Whether `Layers` does what the model's own forward pass does. YOLO-World's, for one, also passes text on."""
    kind: Any = type(network)
    return issubclass(kind, tasks.BaseModel) and (
        kind.predict is tasks.RTDETRDetectionModel.predict
        or all(
            getattr(kind, name) is getattr(tasks.BaseModel, name) for name in ("forward", "predict", "_predict_once")
        )
    )
