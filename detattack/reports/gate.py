"""The verdict of `fail_under`."""

from typing import Any

from detattack.reports.table import LABELS


def gate(report: dict[str, Any], fail_under: float) -> dict[str, Any]:
    """Whether a report passes, as its `gate` block: `fail_under`, `passed`, and a `reason` in words.

    A figure that could not be computed, or that comes from attacks without a gradient, passes no gate above 0.
    """
    metric, rows = report["metric"], report["results"]
    lowest = min(row["adversarial"][metric] or 0 for row in rows)
    passed = lowest >= fail_under
    reason = f"the lowest attacked {LABELS[metric]}, {lowest:.4f}, is {'not ' * passed}under {fail_under:g}"
    if passed and fail_under and any(row.get("no_gradient") for row in rows):
        passed, reason = False, f"the attacks found no gradient, so the attacked {LABELS[metric]} shows nothing"
    return {"fail_under": fail_under, "passed": passed, "reason": reason}
