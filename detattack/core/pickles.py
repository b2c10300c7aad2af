"""Reading a torch checkpoint without running any code that it names.

torch's `weights_only` refuses whole-module pickles and mmengine's checkpoints outright. Here everything but
tensors, arrays and plain containers arrives as an inert `Inert` record, which the adapters then interpret.
"""

import codecs
import collections
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

from detattack.errors import InputError, first_line


class Inert:
    """Stands for an object of a class, or the result of a function, that was never imported."""

    origin: ClassVar[str] = ""
    args: tuple
    state: Any
    entries: dict
    elements: list

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        record = super().__new__(cls)
        record.args, record.state, record.entries, record.elements = args, None, {}, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: list) -> None:
        self.elements.extend(values)


_TYPES: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, list, dict, tuple, int, float, complex, slice)},
    **{str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)},
}
_FUNCTIONS: dict[str, Any] = {
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: codecs.latin_1_encode(text)[0],
    "collections.Counter": collections.Counter,
    "collections.defaultdict": lambda *factory: {},
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: torch.nn.Parameter(data, requires_grad=False),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
        if origin in _TYPES:
            return _TYPES[origin]
        if origin in _FUNCTIONS:
            # A pickle can set attributes on what it is given, so it gets a throwaway wrapper.
            function: Callable[..., Any] = _FUNCTIONS[origin]
            return lambda *args: function(*args)
        return type("Inert", (Inert,), {"origin": origin})


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def load(path: Path) -> Any:
    """The contents of a file that `torch.save` wrote, with tensors on the CPU."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        # torch.load would hand such an archive to the TorchScript interpreter.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript export; give the checkpoint that it was made from")
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", pickle_module=_PICKLE, weights_only=False)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path}: not a readable PyTorch checkpoint ({first_line(error)})") from error
