"""Turning a YOLO checkpoint's inert layer records into modules.

No constructor or function that the file names is called: each record's tensors and settings are put on an empty
instance of a known layer class. So pruned widths, changed activations and BatchNorm settings all carry over.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from detattack.core.pickles import Inert
from detattack.detection.adapters.yolo import tph
from detattack.detection.adapters.yolo.anchor_based import AnchorHead
from detattack.detection.adapters.yolo.compat import modules
from detattack.errors import InputError, first_line

_SAME_IN_ULTRALYTICS = (
    *("Conv", "DWConv", "Bottleneck", "BottleneckCSP", "C3", "C3x", "C3TR", "C3Ghost", "SPP", "SPPF", "Focus"),
    *("Concat", "GhostConv", "GhostBottleneck", "TransformerBlock"),
)
_YOLOV5: dict[str, type] = {
    **{name: getattr(modules, name) for name in _SAME_IN_ULTRALYTICS},
    **{name: kind for name, kind in vars(tph).items() if getattr(kind, "__module__", "") == tph.__name__},
    "C3SPP": modules.C3,
    "C3STR": modules.C3,
    "DropPath": nn.Identity,
    "Detect": AnchorHead,
}


def attributes(record: Any) -> dict[str, Any]:
    """The attributes of a pickled module or namespace."""
    if isinstance(record, dict):
        return record
    return record.state if isinstance(record, Inert) and isinstance(record.state, dict) else {}


def _known_class(origin: str, code: Path | None) -> Any:
    module, _, name = origin.removeprefix("yolov5.").rpartition(".")
    if code and (own := _from_code(module, name, code)):
        return own
    found = None
    if module.startswith("torch.nn.modules.") or module.startswith("ultralytics.nn.modules"):
        found = getattr(sys.modules.get(module), name, None)
    elif module in ("models.common", "models.yolo", "models.experimental"):
        found = _YOLOV5.get(name)
    if isinstance(found, type) and issubclass(found, nn.Module):
        return found
    raise unknown_class(origin, code)


def unknown_class(origin: str, code: Path | None) -> InputError:
    hint = f"{code} does not define it" if code else "point --model-code at the source folder that defines it"
    return InputError(f"it uses {origin}, which is not a known class; {hint}")


def _from_code(module: str, name: str, code: Path) -> type | None:
    location = code.joinpath(*module.split("."))
    if not all(part.isidentifier() for part in module.split(".")):
        return None
    if not location.with_suffix(".py").is_file() and not (location / "__init__.py").is_file():
        return None
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise InputError(f"importing {module} from {code} failed ({first_line(error)})") from error
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


@contextmanager
def importing_from(code: Path | None) -> Iterator[None]:
    """Make a fork's `models` and `utils` importable for a while, without displacing the caller's own."""
    if code is None:
        yield
        return
    if not code.is_dir():
        raise InputError(f"--model-code {code} is not a folder")
    packages = {entry.stem for entry in code.iterdir() if entry.suffix == ".py" or any(entry.glob("*.py"))}
    packages -= {"detattack", "torch", "ultralytics"}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    displaced = take_out()
    sys.path.insert(0, str(code))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(code))
        take_out()
        sys.modules.update(displaced)


def revive(root: Any, code: Path | None = None) -> Any:
    """`root` with every record made a module. `code` is a folder whose layer classes the user trusts."""
    made: dict[int, nn.Module] = {}

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)({key: walk(part) for key, part in value.items()})
        if type(value) in (list, tuple):
            return type(value)(walk(part) for part in value)
        if isinstance(value, type) and issubclass(value, Inert):
            return _known_class(value.origin, code)
        if not isinstance(value, Inert):
            return value
        if value.origin == "builtins.getattr" and value.args[1:] == ("forward_fuse",):
            return walk(value.args[0]).forward_fuse  # a layer that was saved after fusing
        if id(value) not in made:
            kind = _known_class(value.origin, code)
            module = made[id(value)] = object.__new__(kind)
            module.__setstate__(walk(attributes(value)))
        return made[id(value)]

    return walk(root)
