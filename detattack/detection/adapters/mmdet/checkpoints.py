"""mmengine's checkpoints and configs on a current stack. Importing this module mends only what is broken there."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detattack.core import pickles
from detattack.detection.adapters.mmdet import compat  # noqa: F401  (before anything imports mmdet)
from detattack.errors import InputError, first_line, some

# isort: split
import mmengine.config.config
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader


def _revived(value: Any) -> Any:
    """Log histories come back whole, so that training resumes. Any other class is reduced to its plain content."""
    if isinstance(value, dict):
        value.update({key: _revived(part) for key, part in value.items()})  # a state dict keeps its `_metadata`
    elif type(value) in (list, tuple):
        return type(value)(_revived(part) for part in value)
    elif isinstance(value, pickles.Inert):
        if value.origin.endswith(".HistoryBuffer"):
            return HistoryBuffer(*(value.state[key] for key in ("_log_history", "_count_history", "max_length")))
        return _revived(value.entries or value.elements or None)
    return value


def load_from_local(filename: str | Path, map_location: Any = None) -> dict[str, Any]:
    """A local checkpoint, on the CPU. The `getattr` that mmengine's files name is never called."""
    content = _revived(pickles.load(Path(filename).expanduser()))
    if not isinstance(content, dict):
        raise InputError(f"{filename}: not an mmengine checkpoint")
    return content


def load_weights(model: nn.Module, checkpoint: dict[str, Any], label: object) -> None:
    """Every weight must load. mmengine only logs a misfit, and would leave random weights to be attacked."""
    stored = checkpoint.get("state_dict", checkpoint)
    state: Any = type(stored)((re.sub(r"^module\.", "", str(key)), value) for key, value in stored.items())
    if hasattr(stored, "_metadata"):
        state._metadata = stored._metadata
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(
            f"{label}: does not fit the config ({first_line(RuntimeError(str(error).partition(chr(10))[2]))})"
        ) from error
    for problem, keys in (("lacks", missing), ("has no place in the model for", unexpected)):
        if keys := [key for key in keys if not re.search(r"^(ema_|data_preprocessor\.)|num_batches_tracked$", key)]:
            raise InputError(f"{label}: does not fit the config: it {problem} {some(keys, 3)}")


def _package_folder(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise InputError(f"the config's base needs the package {package}, which is not installed")
    return str(Path(spec.origin).parent)


if torch.torch_version.TorchVersion(torch.__version__) >= "2.6":  # whose torch.load refuses mmengine's own files
    CheckpointLoader.register_scheme("", load_from_local, force=True)

if find_spec("pkg_resources") is None:  # which `mmdet::` bases go through
    mmengine.config.config.get_installed_path = _package_folder
    mmengine.config.config.is_installed = lambda package: find_spec(package) is not None
