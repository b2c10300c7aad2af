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

from detattack.errors import InputError, first_line, out_of_memory


class Inert:
    """Stands for an object of a class, or the result of a function, that was never imported.

    Attributes:
        origin: the module and name of the class or function.
        args: what it would have been called with.
        state: the object's attributes, usually as a dictionary.
        entries: its items, if it was a mapping.
        elements: its elements, if it was a list.
    """

    origin: ClassVar[str] = ""
    args: tuple
    state: Any
    entries: dict
    elements: list

    def __new__(cls, *args: Any, **kwargs: Any) -> Inert:
        record = super().__new__(cls)
        record.args, record.state, record.entries, record.elements = args, None, {}, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: list) -> None:
        self.elements.extend(values)


def _dill_array(make: Callable[..., Any], args: tuple, state: Any, attributes: Any = None) -> Any:
    """dill's way to store an array. `make` has come through `_stand_in` like everything else."""
    array = make(*args)
    array.__setstate__(state)
    return array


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
    # ultralytics 8.0 to 8.2 saved through dill wherever it was installed.
    "dill._dill._create_array": _dill_array,
    "dill._dill._load_type": lambda name: _stand_in(f"builtins.{name}"),
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: torch.nn.Parameter(data, requires_grad=False),
}


def _stand_in(origin: str) -> Any:
    """What the pickle gets for the class or function that it names."""
    if origin in _TYPES:
        return _TYPES[origin]
    if origin in _FUNCTIONS:
        # A pickle can set attributes on what it is given, so it gets a throwaway wrapper.
        function: Callable[..., Any] = _FUNCTIONS[origin]
        return lambda *args: function(*args)
    return type("Inert", (Inert,), {"origin": origin})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core."))


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def load(path: Path) -> Any:
    """The contents of a file that `torch.save` wrote, with tensors on the CPU.

    Args:
        path: the file. A missing or damaged one is an `InputError`.
    """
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
        if out_of_memory(error) and zipfile.is_zipfile(path):  # random bytes, too, can ask for a huge string
            raise
        raise InputError(f"{path}: not a readable PyTorch checkpoint ({first_line(error)})") from error
