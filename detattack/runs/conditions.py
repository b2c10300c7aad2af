"""From the options to the list of conditions that a run works through."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from detattack.core.attack import Attack, resolve
from detattack.core.budgets import Budget, Linf
from detattack.core.defences import Defence
from detattack.data.images import folded
from detattack.errors import InputError

if TYPE_CHECKING:
    from detattack.runs.task import Task

SAVED = "saved"
"""Stands in the place of an attack where `eval` scores images that exist."""


@dataclass(frozen=True, eq=False)
class Condition:
    name: str
    attack: Attack | None
    """None for `auto`, which chooses among its `members`, and for saved images."""
    budget: Budget | None
    surrogates: tuple[int, ...] = ()
    """Positions in the task's models."""
    target: str | None = None
    defence: Defence | None = None
    aware: bool = True
    folder: PurePosixPath = PurePosixPath()
    members: tuple["Condition", ...] = ()
    probes: tuple["Condition", ...] = ()
    """`auto`'s checks: noise, and its first member at twice the budget. They are scored, but keep no images."""
    keeps_images: bool = True
    unaware: "Condition | None" = None

    @property
    def known_defence(self) -> Defence | None:
        return self.defence if self.aware else None

    def leaves(self) -> Iterator["Condition"]:
        """The conditions that have images made for them."""
        yield from (*self.members, *self.probes) if self.members else [self]
        if self.unaware:
            yield from self.unaware.leaves()

    def described(self, task: "Task") -> dict[str, Any]:
        unbounded = self.budget is None or self.budget == Linf(1.0)
        return {
            "attack": self.name,
            "eps": None if unbounded or self.budget is None else self.budget.eps,
            "norm": None if unbounded else task.options.norm,
            "steps": task.recipe(self).steps if self.attack and "steps" in self.attack.reads else None,
            "target": self.target,
            "defence": self.defence and self.defence.name,
            "surrogates": [task.model_names[i] for i in self.surrogates],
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
    return re.sub(r"[^\w+.-]+", "-", text).strip(".-")[:40] or "x"


def budget_text(eps: float | None, norm: str | None) -> str:
    if eps is None:
        return "-"
    return f"{round(eps * 255)}/255" if norm == "linf" else f"L2 {eps:g}"


def _surrogate_sets(ways: Sequence[str], count: int) -> list[tuple[int, ...]]:
    everyone = tuple(range(count))
    if "leave-one-out" in ways and count < 2:
        raise InputError("--surrogates leave-one-out needs at least two models")
    sets: dict[str, list[tuple[int, ...]]] = {
        "ensemble": [everyone],
        "each": [(i,) for i in everyone],
        "leave-one-out": [everyone[:i] + everyone[i + 1 :] for i in everyone],
    }
    return list(dict.fromkeys(members for way in ways for members in sets[way]))


def _placed(condition: Condition, folder: PurePosixPath, task: "Task") -> Condition:
    """The condition in its folder, with the conditions that hang on it."""
    condition = replace(condition, folder=folder)
    if condition.name == SAVED:
        return condition
    if condition.defence and condition.aware:
        condition = replace(condition, unaware=_placed(replace(condition, aware=False), folder / "unaware", task))
    if condition.attack is not None:
        return condition

    def part(name: str, place: str, **changes: Any) -> Condition:
        attack = resolve(task.attacks, name)
        return replace(condition, name=name, attack=attack, folder=folder / "auto" / place, unaware=None, **changes)

    assert condition.budget is not None
    doubled = type(condition.budget)(2 * condition.budget.eps)  # type: ignore[call-arg]
    probes = (
        part("noise", "noise", keeps_images=False),
        part(task.auto[0], "doubled", budget=doubled, keeps_images=False),
    )
    return replace(condition, members=tuple(part(name, name) for name in task.auto), probes=probes)


def plan(task: "Task") -> list[Condition]:
    options = task.options
    defences = task.defences or [None]
    if options.images:
        conditions = [Condition(SAVED, None, None, defence=defence) for defence in defences]
    else:
        attacks = {name: None if name == "auto" else resolve(task.attacks, name) for name in options.attack}
        options.refuse_unread(setting for attack in attacks.values() if attack for setting in attack.reads)
        sets = _surrogate_sets(options.surrogates, len(task.model_names))
        conditions = []
        for name, attack in attacks.items():
            bounds = attack or task.attacks["noise"]
            budgets = [bounds.budget(options.norm, eps, task.usual_eps) for eps in options.eps or [None]]
            targets = task.targets(bounds) if "target" in bounds.reads else [None]
            for budget, members, target, defence in product(
                {b.eps: b for b in budgets}.values(), sets, targets, defences
            ):
                conditions.append(Condition(name, attack, budget, members, target, defence))
    return [_placed(condition, folder, task) for condition, folder in zip(conditions, _folders(conditions, task))]


def _folders(conditions: list[Condition], task: "Task") -> list[PurePosixPath]:
    """One condition lives at the top. Several are named by whatever sets them apart."""
    if len(conditions) == 1:
        return [PurePosixPath()]
    labels = [
        [
            about["attack"],
            about["eps"] is not None and "eps" + budget_text(about["eps"], about["norm"]).removesuffix("/255"),
            "from-" + "+".join(about["surrogates"]),
            about["target"] and f"to-{about['target']}",
            about["defence"],
        ]
        for about in (condition.described(task) for condition in conditions)
    ]
    varies = [position == 0 or len(set(column)) > 1 for position, column in enumerate(zip(*labels))]
    names = ("_".join(slug(part) for part, kept in zip(row, varies) if kept and part) for row in labels)
    return [PurePosixPath(name) for name in unique(names)]
