"""From a task's settings to the conditions that its run works through."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePosixPath

from detattack.core.attack import Plan, refuse_unread, resolve
from detattack.errors import InputError
from detattack.runs.condition import AUTO, AWARE, CONTROL, SAVED, UNAWARE, Condition, budget_text, slug, unique
from detattack.runs.task import Task
from detattack.settings import USUAL_SEVERITY


def plan_run(task: Task) -> list[Condition]:
    """One condition for each attack, budget, set of surrogates, target and defence. What cannot work is refused."""
    settings, defences = task.settings, task.defences or [None]
    if settings.saved_images:
        conditions = [Condition(name=SAVED, defence=defence) for defence in defences]
    else:
        named = [resolve(task.attacks, name) for name in settings.attacks if name != AUTO]
        refuse_unread(
            settings.attack, settings.attacks, named, fit_data=settings.fit_data, severity=settings.severities
        )
        sets, conditions = _surrogate_sets(settings.surrogates, len(settings.models)), []
        for name in settings.attacks:
            attack = resolve(task.attacks, CONTROL if name == AUTO else name)
            budgets = [attack.budget(settings.attack.norm, eps, task.usual_eps) for eps in settings.budgets or [None]]
            distinct = {budget.eps: budget for budget in budgets}.values()
            targets = task.targets(attack) if "target" in attack.reads else [None]
            severities = (settings.severities or [USUAL_SEVERITY]) if "severity" in attack.reads else [None]
            conditions += [
                Condition(
                    name=name, budget=budget, norm=settings.attack.norm, surrogates=s, target=t, severity=v, defence=d
                )
                for budget, s, t, v, d in product(distinct, sets, targets, severities, defences)
            ]
    placed = [replace(condition, folder=folder) for condition, folder in zip(conditions, _folders(conditions, task))]
    return placed if settings.saved_images else [_filled(condition, task) for condition in placed]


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


def _folders(conditions: list[Condition], task: Task) -> list[PurePosixPath]:
    """One condition lives at the top. Several are named by whatever sets them apart."""
    if len(conditions) == 1:
        return [PurePosixPath()]
    labels = [
        [
            about["attack"],
            about["eps"] is not None and "eps" + budget_text(about["eps"], about["norm"]).removesuffix("/255"),
            "from-" + "+".join(about["surrogates"]),
            about["target"] and f"to-{about['target']}",
            about["severity"] and f"severity{about['severity']}",
            about["defence"],
        ]
        for about in (condition.described(task.names) for condition in conditions)
    ]
    varies = [position == 0 or len(set(column)) > 1 for position, column in enumerate(zip(*labels))]
    names = ("_".join(slug(part) for part, kept in zip(row, varies) if kept and part) for row in labels)
    return [PurePosixPath(name) for name in unique(names)]


def _filled(condition: Condition, task: Task) -> Condition:
    """The condition with its plan, or with the members that it is the worst case of."""
    if condition.defence is None or condition.severity:  # a corruption is the same whatever it knows
        return _with_attacks(condition, task, aware=False)
    members = {
        name: _with_attacks(replace(condition, folder=condition.folder / name), task, aware=name == AWARE)
        for name in (AWARE, UNAWARE)
    }
    return replace(condition, members=members)


def _with_attacks(condition: Condition, task: Task, *, aware: bool) -> Condition:
    def plan_of(name: str) -> Plan:
        assert condition.budget is not None
        settings = replace(task.settings.attack, target=condition.target, severity=condition.severity)
        return Plan(name, resolve(task.attacks, name), condition.budget, settings, condition.defence if aware else None)

    if condition.name != AUTO:
        task.check(plan := plan_of(condition.name), condition.surrogates)
        return replace(condition, plan=plan)
    members = {}
    for plan in map(plan_of, (*task.auto, CONTROL)):
        if reason := task.obstacle(plan, condition.surrogates):
            task.notes.append(f"auto left out {plan.name}: {reason}.")
        else:
            task.check(plan, condition.surrogates)
            members[plan.name] = replace(
                condition, name=plan.name, plan=plan, folder=condition.folder / AUTO / plan.name
            )
    first = next(iter(members.values()))
    assert first.plan is not None
    twice = replace(first.plan, budget=first.plan.budget.scaled(2))
    doubled = replace(
        first, plan=twice, budget=twice.budget, folder=first.folder.with_name("doubled"), keeps_images=False
    )
    return replace(condition, members=members, doubled=doubled)
