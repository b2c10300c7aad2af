"""Turning a YOLO checkpoint's inert records into modules, and back into a file.

No constructor or function that the file names is called: each record's tensors and settings are put on an empty
instance of a known layer class. So pruned widths, changed activations and BatchNorm settings all carry over.
"""

import copyreg
import importlib
import io
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from detattack.core.pickles import Inert
from detattack.detection.adapters.yolo import compat, tph
from detattack.detection.adapters.yolo.anchor_head import AnchorHead
from detattack.detection.adapters.yolo.compat import modules, tasks
from detattack.detection.adapters.yolo.layers import Layers
from detattack.errors import InputError, first_line

_KNOWN_MODULES = {
    name: module
    for name, module in list(sys.modules.items())
    if name.startswith(("torch.nn.modules.", "ultralytics.nn.modules", "ultralytics.nn.tasks"))
}
"""Where a checkpoint may take layers from. They are noted now, since a fork's `ultralytics` displaces them."""
_SAME_IN_ULTRALYTICS = (
    *("Conv", "DWConv", "Bottleneck", "BottleneckCSP", "C3", "C3x", "C3TR", "C3Ghost", "SPP", "SPPF", "Focus"),
    *("Concat", "GhostConv", "GhostBottleneck", "TransformerBlock", "Proto", "Classify"),
)
_YOLOV5: dict[str, type] = {
    **{name: getattr(modules, name) for name in _SAME_IN_ULTRALYTICS},
    **{name: kind for name, kind in vars(tph).items() if getattr(kind, "__module__", "") == tph.__name__},
    **dict.fromkeys(("Model", "DetectionModel", "SegmentationModel", "ClassificationModel"), Layers),
    **dict.fromkeys(("Detect", "Segment"), AnchorHead),
    **dict.fromkeys(("C3SPP", "C3STR"), modules.C3),
    "DropPath": nn.Identity,
    "Ensemble": tasks.Ensemble,
}
"""By the name that a class has in YOLOv5's `models` package."""

_WRAPPER = re.compile(
    r"(yolov5\.)?models\.common\.(AutoShape|autoShape|DetectMultiBackend)|torch\.nn\.parallel\..+"
    r"|ultralytics\.(models\..+|(yolo\.)?engine\.model\.\w+|nn\.distill_model\.DistillationModel)"
)
"""Classes that only hold a model. They come back as empty modules with the same attributes."""
_TRAINING_AIDS = ("criterion", "clip_model", "teacher_model", "projector")
"""Submodules of a model that play no part in its predictions."""
_OTHER_FRAMEWORKS = ("torchvision.", "timm.", "transformers.", "mmdet.")
_MMDET_HEADS = ("bbox_head.", "roi_head.", "rpn_head.")
_BUILD_IT = "build the model in Python and pass it, or give --model FILE.py:NAME"


def attributes(value: Any) -> Mapping[str, Any]:
    """The entries of a mapping, or the attributes of an object or of its record. Anything else has none.

    Args:
        value: a mapping, a namespace, or an `Inert` record of one.
    """
    found = value.state if isinstance(value, Inert) else value
    return found if isinstance(found, Mapping) else getattr(found, "__dict__", {})


def stored_model(content: Any, code: Path | None) -> nn.Module:
    """The model in a checkpoint. A file that holds something else is refused with what it holds.

    Args:
        content: what `pickles.load` returned.
        code: a fork's source folder, whose classes the user trusts.
    """
    holder = content if isinstance(content, dict) else {"model": content}
    record = holder.get("ema") or holder.get("model") if not _is_state_dict(holder) else None
    if not isinstance(record, Inert):
        raise InputError(_without_model(holder))
    if record.origin.startswith(_OTHER_FRAMEWORKS):
        raise InputError(f"it holds a {record.origin}, which is not a YOLO; {_BUILD_IT}")
    if holder.get("modelopt"):
        raise InputError(
            "it was trained with quantisation, which is not reproduced here; attack the model that it started from, "
            "and give its ONNX export as --victim"
        )
    with importing_from(code):
        return _Reviver(code).model(record)


class _Repickler(pickle._Pickler):
    """Writes each record under the name that it was read with. Only Python's own pickler can be taught that."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Inert):
            return NotImplemented
        made = (type(value), value.args) if value.args else (copyreg.__newobj__, (type(value),))  # type: ignore[attr-defined]
        return *made, value.state, iter(value.elements), iter(value.entries.items())

    def save_global(self, kind: Any, name: str | None = None) -> None:
        if isinstance(kind, type) and issubclass(kind, Inert):
            module, _, name = kind.origin.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(kind, name)  # type: ignore[misc]


def repickled(content: Any) -> bytes:
    """A checkpoint that names the same classes as the one that was read, though none of them is imported.

    Args:
        content: what `pickles.load` returned. Its tensors may have been changed.
    """
    torch.save(content, file := io.BytesIO(), SimpleNamespace(__name__=__name__, Pickler=_Repickler))
    return file.getvalue()


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(part, Tensor) for part in value.values())


def _without_model(holder: dict) -> str:
    weights = next((part for part in (holder, *holder.values()) if _is_state_dict(part)), {})
    if ("state_dict" in holder and "meta" in holder) or any(str(key).startswith(_MMDET_HEADS) for key in weights):
        return "an mmdetection checkpoint; give its config as --config"
    if weights:
        return f"not a YOLO checkpoint: it holds only weights (a state dict), and no architecture; {_BUILD_IT}"
    return "not a YOLO checkpoint: it holds no whole model under `ema` or `model`"


class _Reviver:
    """Makes each record a module, once."""

    def __init__(self, code: Path | None) -> None:
        self._code = code
        self._made: dict[int, nn.Module] = {}

    def model(self, record: Inert) -> nn.Module:
        """A model, or a wrapper of models. Its other attributes, such as training arguments, stay inert."""
        kind = nn.Module if _WRAPPER.fullmatch(record.origin) else self._class(record.origin)
        if issubclass(kind, nn.Sequential):
            return self._value(record)
        state = dict(attributes(record))
        parts = {name: part for name, part in state.get("_modules", {}).items() if name not in _TRAINING_AIDS}
        state["_modules"] = {name: part and self.model(part) for name, part in parts.items()}
        module = object.__new__(kind)
        nn.Module.__setstate__(module, state)
        return module

    def _value(self, value: Any) -> Any:
        """Anything inside the layer list. All of it must be known, since any of it may change the predictions."""
        if isinstance(value, dict):
            return type(value)({key: self._value(part) for key, part in value.items()})
        if type(value) in (list, tuple):
            return type(value)(self._value(part) for part in value)
        if isinstance(value, type) and issubclass(value, Inert):
            return self._class(value.origin)
        if not isinstance(value, Inert) or value.origin.startswith("pathlib."):
            return value
        if value.origin == "builtins.getattr" and "forward" in value.args[1]:
            # Fusing gives a layer another forward pass. YOLOv5 first called it `fuseforward`.
            owner, name = self._value(value.args[0]), value.args[1]
            return getattr(owner, name if hasattr(owner, name) else name.replace("fuseforward", "forward_fuse"))
        if value.origin == "builtins.MethodType":  # the same, as dill stores it
            function, owner = self._value(value.args)
            return function.__get__(owner)
        if id(value) not in self._made:
            kind = self._class(value.origin)
            module = self._made[id(value)] = object.__new__(kind)
            module.__setstate__(compat.ADDED_ATTRIBUTES.get(kind, {}) | self._value(attributes(value)))
        return self._made[id(value)]

    def _class(self, origin: str) -> Any:
        module, _, name = origin.removeprefix("yolov5.").rpartition(".")
        if self._code and (own := _from_code(module, name, self._code)):
            return own
        found = compat.RENAMED.get(origin)
        if module in _KNOWN_MODULES:
            found = getattr(_KNOWN_MODULES[module], name, found)
        elif module in ("models.common", "models.yolo", "models.experimental"):
            found = _YOLOV5.get(name)
        if _is_module_class(found):
            return found
        if module.startswith(("torch.", *_OTHER_FRAMEWORKS)):
            raise InputError(f"it uses {origin}, which is not read from a file; load the model in Python and pass it")
        if self._code:
            raise InputError(f"it uses {origin}, which is not a known class; {self._code} does not define it")
        if module.startswith("ultralytics."):
            raise InputError(
                f"it uses {origin}, which ultralytics {compat.version} lacks; if it comes from a fork, point "
                "--model-code at the folder that holds the fork's `ultralytics`, and if from a later release, upgrade"
            )
        raise InputError(
            f"it uses {origin}, which is not a known class; point --model-code at the source folder that defines it"
        )


def _is_module_class(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, nn.Module)


def _from_code(module: str, name: str, code: Path) -> type | None:
    location = code.joinpath(*module.split("."))
    if not all(part.isidentifier() for part in module.split(".")):
        return None
    if not location.with_suffix(".py").is_file() and not (location / "__init__.py").is_file():
        return None
    try:
        found = getattr(importlib.import_module(module), name, None)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"importing {module} from {code} failed ({first_line(error)})") from error
    return found if _is_module_class(found) else None


@contextmanager
def importing_from(code: Path | None) -> Iterator[None]:
    """Make a fork's packages importable for a while, without displacing the caller's own of the same names.

    Args:
        code: the folder that holds the fork's `models` and `utils`, or its `ultralytics`. None changes nothing.
    """
    if code is None:
        yield
        return
    if not code.is_dir():
        raise InputError(f"--model-code {code} is not a folder")
    packages = {entry.stem for entry in code.iterdir() if entry.suffix == ".py" or any(entry.glob("*.py"))}
    packages -= {"detattack", "torch"}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    displaced = take_out()
    sys.path.insert(0, str(code))
    try:
        with compat.without_side_effects():
            yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(code))
        take_out()
        sys.modules.update(displaced)
