"""Reading mmengine's checkpoints without running code from them, and loading every weight."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

from mmengine.logging import HistoryBuffer
from torch import nn

from detattack.core import pickles
from detattack.errors import InputError, some

_PARALLEL_PREFIX = re.compile(r"^(module(\.|$))+")
"""What each data-parallel wrapper puts before the names."""
_NOT_WEIGHTS = re.compile(r"^(ema_|data_preprocessor\.)|num_batches_tracked$")
"""A checkpoint may have or lack these. mmdet 2 kept the weights that are not averaged under `ema_`."""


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
    """A local checkpoint, on the CPU. The `getattr` that mmengine's files name is never called.

    Args:
        filename: its path.
        map_location: not used; mmengine passes it to every reader.
    """
    content = _revived(pickles.load(Path(filename).expanduser()))
    if not isinstance(content, dict):
        raise InputError(f"{filename}: not an mmengine checkpoint")
    return content


def _unwrapped(entries: dict[str, Any]) -> Any:
    return OrderedDict((_PARALLEL_PREFIX.sub("", str(key)), value) for key, value in entries.items())


def load_weights(model: nn.Module, checkpoint: dict[str, Any], label: object) -> None:
    """Load every weight. mmengine only logs a misfit, and would leave random weights to be attacked.

    Args:
        model: built from the config.
        checkpoint: mmengine's, or a bare state dict. Where EMA was used, `state_dict` holds the averaged weights.
        label: what an error calls the checkpoint.
    """
    stored = checkpoint.get("state_dict", checkpoint)
    if not isinstance(stored, dict):
        raise InputError(f"{label}: its `state_dict` is not a mapping of names to weights")
    state = _unwrapped(stored)
    state._metadata = _unwrapped(getattr(stored, "_metadata", {}))
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        first_misfit = str(error).splitlines()[:2][-1].strip()  # after torch's heading
        raise InputError(f"{label}: does not fit the config ({first_misfit})") from error
    for problem, keys in (("lacks", missing), ("has no place in the model for", unexpected)):
        if keys := [key for key in keys if not _NOT_WEIGHTS.search(key)]:
            raise InputError(f"{label}: does not fit the config: it {problem} {some(keys, 3)}")
