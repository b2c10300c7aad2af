"""Text, JSON and YAML files, with errors that name the file, the line and the cause."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from detattack.errors import InputError, first_line


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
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


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as typed, so that a class called `no` or `010` keeps its name, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping whose scalars are all strings. Keys that are null are left out."""
    with reading(path):
        content = yaml.load(path.read_bytes(), _TextLoader)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `key: value` lines")
    return {key: value for key, value in content.items() if value not in ("~", "null")}


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that locate it in an error."""
    for position, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {position}", line.strip()


def number(value: Any, where: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where}: {value!r:.60} is not a number")
