"""The signs of a false sense of safety (Athalye et al. 2018), and the refusal of an attack that could not work."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from detattack.analysis.worst_case import Analysis
from detattack.runs.condition import AWARE, Condition, budget_text

_DOUBT = "The gradient may be masked, and the model weaker than it looks."
_CLEAR_DIFFERENCE = 0.05
"""As a share of the clean figure."""


def _clearly_above(higher: float, lower: float, clean: float) -> bool:
    return higher - lower > _CLEAR_DIFFERENCE * clean


def require_effect(analysis: Analysis, condition: Condition) -> None:
    """Refuse a condition whose attack had no effect on any image, although a victim had something to lose."""
    leaf = condition.members.get(AWARE, condition)
    if leaf.plan is None:
        return
    idle = [record.get("idle", record["linf"] == 0) for record in analysis.ledger.records_of(leaf)]
    for victim, scorer in analysis.scorers.items() if all(idle) else ():
        result = analysis.result(leaf, victim)
        all_of_target_class = scorer.task == "classification" and result.success.figures["asr"] is None
        if result.attacked.figures[scorer.metric] and not all_of_target_class:
            leaf.plan.require_effect(idle)


def has_no_gradient(analysis: Analysis, condition: Condition) -> bool:
    """Whether every attack of the condition that follows a gradient found none on any image."""
    records = [record for leaf in condition.leaves() for record in analysis.ledger.records_of(leaf)]
    followed = [record for record in records if "zero_gradient" in record]
    return any(record["zero_gradient"] for record in followed) and all(record.get("idle") for record in followed)


def zero_gradients(analysis: Analysis, leaves: Sequence[Condition]) -> list[str]:
    """A warning if any of the `leaves` met a loss without a gradient."""
    by_image = list(zip(*map(analysis.ledger.records_of, leaves)))
    count = sum(any(record.get("zero_gradient") for record in records) for records in by_image)
    return [f"The gradient was zero on {count} of {len(by_image)} images. {_DOUBT}"] if count else []


def about_result(analysis: Analysis, condition: Condition, victim: int) -> list[str]:
    """The warnings for one condition on one victim. Those for an attack behind a defence are its `aware` member's."""
    if AWARE in condition.members:
        return []
    leaves = [leaf for leaf in condition.leaves() if leaf is not condition.doubled]
    warnings, records = zero_gradients(analysis, leaves), analysis.ledger.records_of(leaves[0])
    if condition.plan and condition.plan.budget.eps > 0 and all(record["linf"] == 0 for record in records):
        warnings.append(f"{condition.name} left every image as it was, so its figures are those of the clean images.")
    if condition.doubled and len(condition.members) > 1 and victim in condition.surrogates:
        metric, result = analysis.scorers[victim].metric, analysis.result(condition, victim)
        *attacks, noise = (analysis.result(part, victim).attacked.figures[metric] or 0 for part in leaves)
        doubled = analysis.result(condition.doubled, victim).attacked.figures[metric] or 0
        worst = result.attacked.figures[metric] or 0
        warnings += false_safety(result.clean.figures[metric] or 0, worst, noise, attacks[0], doubled)
    return warnings


def false_safety(clean: float, attacked: float, noise: float, single: float, doubled: float) -> list[str]:
    """`auto`'s checks on itself.

    Args:
        clean: the clean figure.
        attacked: what the worst case leaves of it.
        noise: what random noise leaves.
        single: what the first attack leaves.
        doubled: what that attack leaves at twice the budget.
    """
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
            groups[
                row["attack"],
                row["norm"],
                row.get("severity"),
                row["target"],
                row["defence"],
                row["victim"],
                tuple(row["surrogates"]),
            ].append(row)
    return [sorted(group, key=lambda row: row["eps"]) for group in groups.values() if len(group) > 1]


def rising_curves(rows: list[dict[str, Any]], metric: str) -> list[str]:
    """A warning wherever a white-box attack leaves more of `metric` at a larger budget."""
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
