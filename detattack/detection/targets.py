"""What the `target` setting means for a detector attack."""

from collections.abc import Sequence

from detattack.core.attack import Attack, Plan
from detattack.data.labels import find_label

MOST_LIKELY, LEAST_LIKELY = "most-likely", "least-likely"
"""Rules that give each object a class of its own: its runner-up, or the class that it scores lowest."""


def default_target(attack: Attack) -> str | None:
    """What an attack aims at when the user names no target."""
    return MOST_LIKELY if attack.goal == "mislabel" else None


def target_name(plan: Plan) -> str | None:
    """The class or rule that an attack aims at, with the default filled in, or None if it takes no target."""
    if "target" not in plan.attack.reads:
        return None
    return plan.settings.target or default_target(plan.attack)


def target_label(target: str | None, names: Sequence[str]) -> int | None:
    """The one class that every object is to get, as a position in `names`. None for a rule, or for no target."""
    return None if target in (None, MOST_LIKELY, LEAST_LIKELY) else find_label(str(target), names)


def attacked_labels(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """The positions in `names` of the `classes` under attack. If none is named, all are."""
    return [find_label(name, names) for name in classes] or list(range(len(names)))
