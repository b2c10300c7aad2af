"""Matching a model's classes to a data set's: by name, or as the user maps them."""

import re
from collections.abc import Sequence

from detattack.data.files import folded
from detattack.errors import unknown

ALIASES = {
    **{"pedestrian": "person", "people": "person", "motor": "motorcycle"},
    **{"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"},
}
"""VisDrone's and VOC's names for COCO's classes."""

ANY_OBJECT = "item"
"""What ultralytics and YOLOv5 call the one class of a model that was trained with `single_cls`."""

type Group = tuple[list[int], list[int]]
"""Positions among the model's classes and among the data's, which are scored as one class."""


def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores.

    Args:
        name: a class name.
    """
    return re.sub(r"[\s_-]", "", folded(name))


def unnamed(count: int) -> list[str]:
    """What ultralytics calls the classes of a set that gives only their number.

    Args:
        count: that number.
    """
    return [f"class_{i}" for i in range(count)]


def position(name: str, names: Sequence[str]) -> int | None:
    """Where a class stands, or None. The exact spelling goes before others.

    Args:
        name: the class to look for.
        names: a model's or a data set's classes.
    """
    if name in names:
        return names.index(name)
    return next((i for i, other in enumerate(names) if plain(other) == plain(name)), None)


def find_class(name: str, names: Sequence[str]) -> int:
    """Where a class stands. An unknown one is an `InputError`.

    Args:
        name: the class to look for.
        names: a model's or a data set's classes.
    """
    if (found := position(name, names)) is None:
        raise unknown("class", name, names)
    return found


def pair_up(model: Sequence[str], data: Sequence[str], mapping: Sequence[tuple[str, str]] = ()) -> list[Group]:
    """Groups of model classes and data classes that are scored as one class. A class without a partner is in none.

    The groups come in the order of the data's classes.

    Args:
        model: the model's class names.
        data: the data's class names.
        mapping: pairs of a model class and a data class, each a name or, where no class has that name, an index
            from 0. Pairs that share a class form one group. The classes that no pair names are matched by name.
    """
    groups: list[tuple[set[int], set[int]]] = []
    for model_name, data_name in mapping:
        ours, theirs = _named(model_name, model, "model class"), _named(data_name, data, "data class")
        for group in [group for group in groups if group[0] & ours or group[1] & theirs]:
            groups.remove(group)
            ours, theirs = ours | group[0], theirs | group[1]
        groups.append((ours, theirs))
    free_model, free_data = (
        {i: name for i, name in enumerate(names) if not any(i in group[side] for group in groups)}
        for side, names in enumerate((model, data))
    )
    paired = [(sorted(ours), sorted(theirs)) for ours, theirs in groups] + _by_name(free_model, free_data)
    if not paired and data and [plain(name) for name in model] == [ANY_OBJECT]:
        return [([0], list(range(len(data))))]
    if not paired and list(data) == unnamed(len(model)):  # the data has no names to match by
        return [([i], [i]) for i in range(len(model))]
    return sorted(paired, key=lambda group: group[1])


def _named(name: str, names: Sequence[str], kind: str) -> set[int]:
    """Every class that one side of a pair stands for. Roboflow's exports list a name twice."""
    name = str(name)
    if (found := position(name, names)) is not None:
        return {i for i, other in enumerate(names) if other == names[found]}
    if name not in map(str, range(len(names))):
        raise unknown(kind, name, names)
    return {int(name)}


def _by_name(model: dict[int, str], data: dict[int, str]) -> list[Group]:
    """An alias applies only to a class that has no partner of its own name."""
    shared = {plain(name) for name in model.values()} & {plain(name) for name in data.values()}
    groups: dict[str, Group] = {}
    for side, names in enumerate((model, data)):
        for i, name in names.items():
            key = plain(name) if plain(name) in shared else ALIASES.get(plain(name), plain(name))
            groups.setdefault(key, ([], []))[side].append(i)
    return [group for group in groups.values() if all(group)]
