"""Matching a model's classes to a data set's, always by name."""

import re
from collections.abc import Sequence

from detattack.data.images import folded
from detattack.errors import unknown

ALIASES = {"pedestrian": "person", "people": "person", "motor": "motorcycle", "motorbike": "motorcycle"}
"""VisDrone's and VOC's names for COCO's classes."""


def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", folded(name))


def position(name: str, names: Sequence[str]) -> int | None:
    if name in names:
        return names.index(name)
    return next((i for i, other in enumerate(names) if plain(other) == plain(name)), None)


def find_class(name: str, names: Sequence[str]) -> int:
    if (found := position(name, names)) is None:
        raise unknown("class", name, names)
    return found


def pair_up(model: Sequence[str], data: Sequence[str]) -> list[tuple[list[int], list[int]]]:
    """Groups of model classes and data classes that are scored as one class. A class without a partner is in none.

    An alias applies only to a class that has no partner of its own name.
    """
    shared = {plain(name) for name in model} & {plain(name) for name in data}

    def key(name: str) -> str:
        return plain(name) if plain(name) in shared else ALIASES.get(plain(name), plain(name))

    groups: dict[str, tuple[list[int], list[int]]] = {}
    for side, names in ((1, data), (0, model)):
        for i, name in enumerate(names):
            groups.setdefault(key(name), ([], []))[side].append(i)
    return [group for group in groups.values() if all(group)]
