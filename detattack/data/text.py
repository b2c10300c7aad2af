"""Text, JSON, YAML and XML files, with errors that name the file, the line and the cause."""

import io
import json
import math
import os
import reprlib
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from detattack.errors import InputError, first_line

MAX_TEXT_BYTES = 100 * 10**6
"""For a label file, list or CSV. A list of all ImageNet's images has about 60 MB."""
MAX_JSON_BYTES = 2000 * 10**6
"""LVIS's training file has about 1,100 MB."""
MAX_YAML_BYTES = 2 * 10**6
"""Room for tens of thousands of class names. The parser is slow."""
MAX_NUMBER = 1e15
"""Far above any coordinate or area, and low enough that no product of two overflows."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in reading or parsing a file into an `InputError`.

    Args:
        path: the file that the error names.
    """
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem})") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML ({first_line(error)}); save the file as UTF-8") from error
    except ElementTree.ParseError as error:
        cause = str(error).partition(": line")[0]
        raise InputError(f"{path}, line {error.position[0]}: not valid XML ({cause})") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply") from error
    except (ValueError, LookupError, OverflowError) as error:  # a number of 5,000 digits, an unknown encoding
        raise InputError(f"{path}: cannot be read ({first_line(error).partition(';')[0]})") from error


def file_size(path: Path) -> int:
    """The length in bytes of a regular file. Anything else is refused, since opening a pipe can wait for ever.

    Args:
        path: a file, or a link to one.
    """
    with reading(path):
        if os.path.islink(path) and not os.path.exists(path):
            raise InputError(f"{path}: is a broken link (to {os.readlink(path)}); mend or remove it")
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: is not a regular file, but a folder, a pipe or a device")
    return status.st_size


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 10**6:,} MB for such a file")


def _content(path: Path, limit: int) -> bytes:
    _check_size(path, file_size(path), limit)
    return path.read_bytes()


def opening(path: Path, length: int) -> bytes:
    """The first bytes of a file, by which its format is told.

    Args:
        path: a regular file.
        length: the most bytes to read.
    """
    file_size(path)
    with reading(path), path.open("rb") as file:
        return file.read(length)


def read_text(path: Path) -> io.StringIO:
    """A UTF-8 file as a stream of lines, whatever their endings.

    Args:
        path: the file.
    """
    with reading(path):
        return io.StringIO(_content(path, MAX_TEXT_BYTES).decode("utf-8-sig"), newline=None)


def read_json(path: Path) -> Any:
    """A JSON file's content.

    Args:
        path: the file.
    """
    with reading(path):
        return json.loads(_content(path, MAX_JSON_BYTES))


def read_xml(path: Path) -> ElementTree.Element:
    """An XML file's root element.

    Args:
        path: the file.
    """
    with reading(path):
        return ElementTree.fromstring(_content(path, MAX_TEXT_BYTES).lstrip())


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as typed, so that a class called `no` or `010` keeps its name, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping whose scalars are all strings. Keys that are null are left out.

    Args:
        path: the file. It may be a pipe, as a shell makes for settings that are given on the fly.
    """
    with reading(path), path.open("rb") as file:
        source = file.read(MAX_YAML_BYTES + 1)
        _check_size(path, len(source), MAX_YAML_BYTES)
        content = yaml.load(source, _TextLoader)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `key: value` lines")
    return {key: value for key, value in content.items() if value not in ("~", "null")}


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that locate it in an error.

    Args:
        path: a UTF-8 file.
    """
    for position, line in enumerate(read_text(path), 1):
        if line.strip():
            yield f"{path}, line {position}", line.strip()


def number(value: Any, where: str) -> float:
    """A file's value as a finite number.

    Args:
        value: a number or its text; anything else is refused.
        where: the file and line, for the error.
    """
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError:
        result = math.nan
    except OverflowError:
        result = math.inf
    if not abs(result) <= MAX_NUMBER:
        raise InputError(f"{where}: {reprlib.repr(value)} is {'not a number' if math.isnan(result) else 'too large'}")
    return result


def word(value: Any, where: str) -> str:
    """A file's value as a name or a path: one that can be printed and handed to the system.

    Args:
        value: text or a number; anything else is refused.
        where: the file and line, for the error.
    """
    if not isinstance(value, str | int | float) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in str(value)):
        raise InputError(f"{where}: {reprlib.repr(value)} cannot be a name or a path")
    return str(value)
