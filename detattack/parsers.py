"""Reading one option's value: text from a command line or a YAML file, or any form that Python users pass."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type Parser = Callable[[Any], Any]
"""Returns the typed value, or raises a ValueError whose text completes "--option VALUE ..."."""

_LARGEST_WHOLE = 2**31 - 1


def _native(value: Any) -> Any:
    """A tensor, an array or a NumPy scalar as a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") and hasattr(value, "dtype") else value


def _single(value: Any) -> Any:
    """The one value of a list whose entries are all equal, such as `imgsz=(640, 640)` or `device=[0]`."""
    value = _native(value)
    return value[0] if isinstance(value, list | tuple) and len(set(map(str, value))) == 1 else value


def text(value: Any) -> str:
    """A name, or a number that stands for one."""
    return str(_single(value))


def lower_case(value: Any) -> str:
    """A name whose letter case does not matter."""
    return text(value).lower()


def fraction(value: Any) -> float:
    """A number that is not negative, as 0.03 or 8/255."""
    top, slash, bottom = text(value).partition("/")
    try:
        result = float(top) / float(bottom if slash else 1)
    except ValueError, ZeroDivisionError:
        raise ValueError("is not a number such as 0.03 or 8/255") from None
    if not 0 <= result < math.inf:
        raise ValueError("must be finite and not negative")
    return result


def share(value: Any) -> float:
    """A fraction from 0 to 1."""
    if (result := fraction(value)) > 1:
        raise ValueError("must be a fraction between 0 and 1")
    return result


def positive(value: Any) -> float:
    """A number above 0."""
    if not (result := fraction(value)):
        raise ValueError("must be above 0")
    return result


def whole(least: int, most: int = _LARGEST_WHOLE) -> Parser:
    """A parser of whole numbers from `least` to `most`."""

    def parse(value: Any) -> int:
        digits = re.fullmatch(r"(\d{1,20})(\.0*)?", text(value).strip())
        if not digits or not least <= int(digits[1]) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}")
        return int(digits[1])

    return parse


def one_of(*choices: str, spellings: Mapping[str, str] | None = None) -> Parser:
    """A parser of `choices`, in any letter case. `spellings` gives the choice that each other spelling means."""

    def parse(value: Any) -> str:
        chosen = (spellings or {}).get(lower_case(value), lower_case(value))
        if chosen not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return chosen

    return parse


def switch(value: Any) -> bool:
    """On or off."""
    return one_of("true", "yes", "on", "1", "false", "no", "off", "0")(value) in ("true", "yes", "on", "1")


def path(value: Any) -> Path:
    """A file or folder."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("must be a path")
    return Path(os.path.expanduser(value))


def mask_source(value: Any) -> str | Path:
    """`objects`, `background`, or a folder."""
    return value if isinstance(value, str) and value in ("objects", "background") else path(value)


def class_pairs(value: Any) -> tuple[tuple[str, str], ...]:
    """`MODEL_CLASS=DATA_CLASS,...`, a mapping to a class or a list of classes, or pairs."""
    if isinstance(value, Mapping):
        entries: Any = [(key, name) for key, names in value.items() for name in Several(text, commas=False)(names)]
    else:
        entries = [entry.split("=") if isinstance(entry, str) else entry for entry in Several(lambda v: v).split(value)]
    if not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and all(text(s).strip() for s in pair) for pair in entries
    ):
        raise ValueError("must be MODEL_CLASS=DATA_CLASS, with commas between several")
    return tuple((text(ours).strip(), text(theirs).strip()) for ours, theirs in entries)


@dataclass(frozen=True)
class Several:
    """An option that may repeat or be a list.

    Args:
        parse: reads each entry.
        commas: whether the text `a,b` is a list too.
        is_one: recognises a list that is a single entry.
    """

    parse: Parser
    commas: bool = True
    is_one: Callable[[Any], bool] = lambda value: False

    def split(self, value: Any) -> list:
        """The entries of `value`, unparsed."""
        value = _native(value)
        if isinstance(value, Set):
            value = sorted(value, key=str)
        many = isinstance(value, list | tuple | range | Iterator) or type(value).__name__ == "ModuleList"
        parts = []
        for entry in value if many and not self.is_one(value) else [value]:
            parts += [part.strip() for part in entry.split(",")] if self.commas and isinstance(entry, str) else [entry]
        return parts

    def __call__(self, value: Any) -> tuple:
        parsed = [self.parse(part) for part in self.split(value)]
        return tuple(part for i, part in enumerate(parsed) if not self.commas or part not in parsed[:i])
