"""A class as the user names it in a setting."""

from collections.abc import Sequence

from detattack.data.class_names import find_class, position


def find_label(name: str, names: Sequence[str]) -> int:
    """Where a class stands. An unknown one is an `InputError`.

    Args:
        name: the class or, where no class has that name, its index from 0.
        names: a model's classes.
    """
    if position(name, names) is None and name in map(str, range(len(names))):
        return int(name)
    return find_class(name, names)
