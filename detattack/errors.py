"""The exceptions that users catch, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """A file, model or option that cannot be used. The message is one line that names the cause."""


class GateFailed(Exception):
    """A figure is under `fail_under` or `min_breaking_point`. The run is finished and stored.

    Args:
        message: the reason.
        report: the run's report.
    """

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report


def flag(name: str) -> str:
    """An option's name as the command line spells it."""
    return "--" + name.replace("_", "-")


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match or the list."""
    choices = list(known)
    near = get_close_matches(name, choices, n=1, cutoff=0.65)
    hint = f"did you mean {near[0]!r}?" if near else f"choose from {some(choices, 40)}"
    return InputError(f"unknown {kind} {name!r}: {hint}")


def refuse_existing(out: Path) -> None:
    """Refuse to write the file or folder `out` over one that is there."""
    if out.exists():
        raise InputError(f"{out}: exists already; choose another name, or remove it")


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many are left out."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out. torch and OpenCV each say it in their own way."""
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "Insufficient memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
