"""Objects that the user names as `FILE.py:NAME` or `package.module:NAME`. That code is run."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from detattack.errors import InputError, first_line, out_of_memory


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an error from the user's own code, which can raise anything, into one line that begins with `what`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise InputError(f"{what} ({type(error).__name__}: {first_line(error)})") from error


def imported(spec: str, kind: str) -> Any:
    """The object that `spec` names. `kind` is what errors call it, such as `defence`."""
    source, _, name = spec.rpartition(":")
    with blaming(f"{kind} {spec}: cannot be imported"):
        module = _from_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, name):
        raise InputError(f"{kind} {spec}: {source} has nothing called {name}")
    return getattr(module, name)


def short_name(spec: str) -> str:
    """`spec` without its folders, which a report must not give away."""
    source, _, name = spec.rpartition(":")
    return f"{Path(source).name}:{name}"


def _from_file(path: Path) -> Any:
    """The file as a module. As for a script, the files beside it can be imported."""
    spec = importlib.util.spec_from_file_location(f"_detattack_user_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        # Compiled here, since cached bytecode misses an edit that is made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)
    return module
