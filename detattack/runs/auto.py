"""`auto`'s choice of each image's worst case, and the signs of a false sense of safety (Athalye et al. 2018)."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from detattack.runs.conditions import Condition, budget_text
from detattack.runs.ledger import Ledger, attacked_key, clean_key
from detattack.runs.task import Record, Task

_DOUBT = "The gradient may be masked, and the model weaker than it looks."


def mixture(task: Task, ledger: Ledger, condition: Condition) -> list[Condition]:
    """For each image, the member that leaves the least of the correct answer on the first victim."""
    victim = task.victims[0]
    found = {member: ledger.found(attacked_key(member, victim)) for member in condition.members}
    return [
        min(found, key=lambda member: task.survival(victim, position, found[member][position], clean))
        for position, clean in enumerate(ledger.found(clean_key(condition, victim)))
    ]


def zero_gradients(records: list[Record]) -> list[str]:
    count = sum(record.get("zero_gradient", False) for record in records)
    return [f"The gradient was zero on {count} of {len(records)} images. {_DOUBT}"] if count else []


def _clearly_above(higher: float, lower: float, clean: float) -> bool:
    return higher - lower > 0.05 * clean


def false_safety(clean: float, attacked: float, noise: float, single: float, doubled: float) -> list[str]:
    """`single` and `doubled` are what one attack leaves at the budget and at twice the budget."""
    warnings = []
    if _clearly_above(attacked, 0, clean) and not _clearly_above(noise, attacked, clean):
        warnings.append(f"Random noise does as well as the attack ({noise:.3f} against {attacked:.3f}). {_DOUBT}")
    if _clearly_above(doubled, single, clean):
        warnings.append(f"Twice the budget does less damage ({doubled:.3f} against {single:.3f}). {_DOUBT}")
    return warnings


def curves(rows: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """The groups of rows that differ in their budget alone, each by rising budget."""
    groups = defaultdict(list)
    for row in rows:
        if row["eps"] is not None:
            groups[row["attack"], row["target"], row["defence"], row["victim"], tuple(row["surrogates"])].append(row)
    return [sorted(group, key=lambda row: row["eps"]) for group in groups.values() if len(group) > 1]


def rising_curves(rows: list[dict[str, Any]], metric: str) -> list[str]:
    return [
        f"{large['attack']} does less damage to {large['victim']} at {budget_text(large['eps'], large['norm'])} "
        f"than at {budget_text(small['eps'], small['norm'])}. {_DOUBT}"
        for curve in curves(rows)
        for small, large in pairwise(curve)
        if large["attack"] != "noise"
        and large["victim"] in large["surrogates"]
        and _clearly_above(
            large["adversarial"][metric] or 0, small["adversarial"][metric] or 0, large["clean"][metric] or 0
        )
    ]
