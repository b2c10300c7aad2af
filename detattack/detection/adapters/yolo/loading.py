"""Loading a YOLO of either family, from a file or a live object."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detattack.core import pickles
from detattack.core.modules import frozen_copy, probe_image, watching
from detattack.detection.adapters.base import Detector
from detattack.detection.adapters.yolo.anchor_based import AnchorDetector, AnchorHead, find_head
from detattack.detection.adapters.yolo.anchor_free import AnchorFreeDetector
from detattack.detection.adapters.yolo.base import Layers
from detattack.detection.adapters.yolo.checkpoints import attributes, importing_from, revive, unknown_class
from detattack.detection.adapters.yolo.compat import downloads, tasks
from detattack.errors import InputError, first_line
from detattack.settings import Model

_STOCK_MODEL = re.compile(r"(yolov5\.)?models\.yolo\.(Detection)?Model|ultralytics\.nn\.tasks\.\w+")


def load(settings: Model, device: torch.device) -> Detector:
    source, code = settings.source, Path(settings.model_code) if settings.model_code else None
    if isinstance(source, nn.Module):
        label, content = f"the {type(source).__name__} model", None
    else:
        path = _downloaded(Path(source))
        label, content = str(path), pickles.load(path)
    try:
        model, about = _live(source) if isinstance(source, nn.Module) else _stored(content, code)
        return _adapter(frozen_copy(model, device), about, settings)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{label}: does not run as a YOLO detector ({first_line(error)}); for a fork, give --model-code"
        ) from error


def adapt_in_training(model: Any, arguments: Mapping[str, Any]) -> Detector:
    """The adapter of an ultralytics `model` that is being trained with `arguments`. It shares the model's weights."""
    return AnchorFreeDetector(model.model, list(model.names.values()), arguments, Model(model), shared=True)


def _downloaded(path: Path) -> Path:
    if path.exists() or str(path) not in downloads.GITHUB_ASSETS_NAMES:
        return path
    try:
        return Path(downloads.attempt_download_asset(str(path)))
    except OSError as error:
        raise InputError(f"{path}: no such file, and downloading it failed ({first_line(error)})") from error


def _live(source: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """The network inside `YOLO`, torch.hub's and DataParallel's wrappers, and what is known about it."""
    model: Any = source
    about: dict[str, Any] = {}
    while True:
        about = vars(model) | about
        inner = model._modules.get("model", model._modules.get("module"))
        if inner is None or isinstance(inner, nn.Sequential):
            break
        model = inner
    about["args"] = {**_settings(about.get("args")), **_settings(about.get("overrides"))}
    return (Layers(model.model) if isinstance(model, tasks.BaseModel) else model), about


def _stored(content: Any, code: Path | None) -> tuple[nn.Module, dict[str, Any]]:
    holder = content if isinstance(content, dict) else {"model": content}
    record = holder.get("ema") or holder.get("model")
    about = attributes(record)
    if "state_dict" in holder and "meta" in holder:
        raise InputError("an mmdetection checkpoint; give its config as --config")
    if isinstance(record, pickles.Inert) and not code and not _STOCK_MODEL.fullmatch(record.origin):
        raise unknown_class(record.origin, code)
    if not isinstance(record, pickles.Inert) or "model" not in about.get("_modules", {}):
        raise InputError("not a YOLO checkpoint: it holds no whole model under `ema` or `model`")
    with importing_from(code):
        if code and not record.origin.startswith("ultralytics."):
            record.state = {key: value for key, value in about.items() if not isinstance(value, pickles.Inert)}
            model = revive(record, code)
        else:
            model = Layers(revive(about["_modules"]["model"], code))
    return model, {**about, "args": {**_settings(about.get("args")), **_settings(holder.get("train_args"))}}


def _settings(value: Any) -> Mapping[str, Any]:
    return attributes(value) if isinstance(value, dict | pickles.Inert) else getattr(value, "__dict__", {})


def class_names(names: Any, count: int) -> list[str]:
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    if names and len(names) != count:
        raise InputError(f"it has {count} classes but {len(names)} class names")
    return [str(name) for name in names or range(count)]


def _adapter(model: Any, about: dict[str, Any], settings: Model) -> Detector:
    if (head := find_head(model)) is not None:
        if isinstance(head, AnchorHead):
            _refuse_unused_weights(model, int(head.stride.max()))
        return AnchorDetector(model, class_names(about.get("names"), head.nc), _settings(about.get("hyp")), settings)
    if not isinstance(model, Layers):
        raise InputError("not a detector that is supported: expected YOLOv5, an ultralytics YOLO or an mmdet model")
    trained_at = about["args"].get("imgsz")  # which ultralytics' predictor also uses
    if settings.imgsz is None and trained_at:
        settings = replace(settings, imgsz=max(trained_at) if isinstance(trained_at, list) else trained_at)
    layers: list[Any] = list(model.layers)
    names = class_names(about.get("names"), layers[-1].nc) if hasattr(layers[-1], "nc") else []
    return AnchorFreeDetector(layers, names, about["args"], settings)


def _refuse_unused_weights(model: nn.Module, stride: int) -> None:
    """A fork may change a layer and keep its name. Weights that our version of it never runs give that away."""
    ran: set[nn.Module] = set()

    def note(module: nn.Module, inputs: tuple, output: Any) -> None:
        ran.update(module.modules() if isinstance(module, nn.MultiheadAttention) else [module])

    with watching(model, note):
        model(probe_image(3, 2 * stride, 2 * stride, next(model.parameters()).device))
    for name, module in model.named_modules():
        own_weights = set(dict(module.named_parameters(recurse=False))) - {"relative_position_bias_table"}
        if own_weights and (module not in ran or not type(module).__module__.startswith("torch.")):
            raise InputError(
                f"its layer {name.removeprefix('layers.')} has weights that stock YOLOv5 does not use; "
                "point --model-code at the fork's source folder"
            )
