"""A condition is one way of attacking the whole data set: an attack, a budget, surrogates, a target and a defence."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from detattack.core.attack import Plan
from detattack.core.budgets import Budget, Linf
from detattack.core.defences import Defence
from detattack.data.images import folded

SAVED = "saved"
"""Stands in the place of an attack where `eval` scores images that exist."""
AUTO = "auto"
CONTROL = "noise"
"""The attack that shows what any change of the same size does."""
AWARE, UNAWARE = "aware", "unaware"
"""The attacks that do and do not know of the defence."""
LADDER, LINF, CORRUPTED = "ladder", "linf", "corruptions"
"""The parts of an audit."""

_LONGEST_SLUG = 40


@dataclass(frozen=True, eq=False, kw_only=True)
class Condition:
    """Either a leaf, whose images are made by its `plan`, or the worst case of its `members`.

    Args:
        name: the attack's name.
        plan: None for a worst case, and for saved images.
        budget: None for saved images.
        norm: the name of the budget's norm.
        surrogates: the positions of the attacked models among the run's.
        target: the class, or the rule for classes, that the attack aims at.
        defence: what the images pass through before they are scored.
        folder: where its files are, below the run folder.
        severity: of a corruption.
        members: by name: the attacks of `auto`, or `aware` and `unaware`.
        doubled: `auto`'s check on itself: its first member at twice the budget.
        keeps_images: False where only the predictions are stored.
        keeps_changes: whether its perturbations are stored for a while, so that its images can still be made.
        victims: the positions of the models that it is scored on. None means all of the run's victims.
        starts_from: the leaf whose images its attack goes on from.
        part: of an audit, the part that it belongs to.
    """

    name: str
    plan: Plan | None = None
    budget: Budget | None = None
    norm: str = "linf"
    surrogates: tuple[int, ...] = ()
    target: str | None = None
    defence: Defence | None = None
    folder: PurePosixPath = PurePosixPath()
    severity: int | None = None
    members: dict[str, Condition] = field(default_factory=dict)
    doubled: Condition | None = None
    keeps_images: bool = True
    keeps_changes: bool = False
    victims: tuple[int, ...] | None = None
    starts_from: Condition | None = None
    part: str | None = None

    def leaves(self) -> Iterator[Condition]:
        """The conditions below this one, or this one itself, that have images made for them."""
        if not self.members:
            yield self
        for part in (*self.members.values(), *([self.doubled] if self.doubled else [])):
            yield from part.leaves()

    @property
    def own_plan(self) -> Plan | None:
        """The plan of the named attack, with a defence or without. `auto` has none."""
        return self.members[AWARE].own_plan if AWARE in self.members else self.plan

    @property
    def goal(self) -> str:
        """Whose success rate is reported."""
        return self.own_plan.attack.goal if self.own_plan else "untargeted"

    def described(self, model_names: list[str]) -> dict[str, Any]:
        """The keys that say what a report's row is of."""
        eps = None if self.budget is None or self.budget == Linf(1.0) else self.budget.eps
        plan = self.own_plan
        return {
            "attack": self.name,
            "eps": eps,
            "norm": None if eps is None else self.norm,
            "steps": plan.recipe.steps if plan and "steps" in plan.attack.reads else None,
            "target": self.target,
            "severity": self.severity,
            "defence": self.defence and self.defence.name,
            "surrogates": [model_names[i] for i in self.surrogates],
        }


def unique(names: Iterable[str]) -> list[str]:
    """The names, numbered where a file system would confuse them."""
    taken: dict[str, str] = {}
    for name in names:
        candidate, number = name, 1
        while folded(candidate) in taken:
            candidate = f"{name}-{(number := number + 1)}"
        taken[folded(candidate)] = candidate
    return list(taken.values())


def slug(text: str) -> str:
    """Text that is safe as one folder name."""
    return re.sub(r"[^\w+.-]+", "-", text).strip(".-")[:_LONGEST_SLUG] or "x"


def budget_text(eps: float | None, norm: str | None) -> str:
    """A budget as tables and folder names show it."""
    if eps is None:
        return "-"
    return {"linf": f"{round(eps * 255)}/255", "rms": f"RMS {eps * 255:.3g}/255"}.get(str(norm), f"L2 {eps:g}")
