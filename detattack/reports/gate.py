"""The verdict of `fail_under` and `min_breaking_point`."""

from typing import Any

from detattack.reports.table import LABELS


def gate(report: dict[str, Any], fail_under: float | None, min_breaking_point: float | None) -> dict[str, Any] | None:
    """A report's `gate` block: the two limits, whether it `passed`, and the `reason` in words. None without a limit.

    A figure that could not be computed, or that comes from attacks without a gradient, passes no limit above 0.
    """
    verdicts = [] if fail_under is None else [_lowest_figure(report, fail_under)]
    if min_breaking_point is not None:
        verdicts += [_breaking_point(model, min_breaking_point) for model in report["audit"]["models"]]
    if not verdicts:
        return None
    if (fail_under or min_breaking_point) and any(row.get("no_gradient") for row in report["results"]):
        verdicts.append((False, "the attacks found no gradient, so their figures show nothing"))
    passed = all(verdict for verdict, _ in verdicts)
    reason = "; ".join(text for verdict, text in verdicts if verdict == passed)
    return {"fail_under": fail_under, "min_breaking_point": min_breaking_point, "passed": passed, "reason": reason}


def _lowest_figure(report: dict[str, Any], least: float) -> tuple[bool, str]:
    metric = report["metric"]
    lowest = min(row["adversarial"][metric] or 0 for row in report["results"])
    return (
        lowest >= least,
        f"the lowest attacked {LABELS[metric]}, {lowest:.4f}, is {'not ' * (lowest >= least)}under {least:g}",
    )


def _breaking_point(model: dict[str, Any], least: float) -> tuple[bool, str]:
    point, limit = model["breaking_point"], f"an RMS of {least * 255:.3g}/255"
    if model["linf"][0]["attack"] == "noise":
        return not least, f"{model['name']} could be given only noise, which shows nothing about {limit}"
    if point["rms"] is None:
        passed = not least or (point["beyond"] and model["curve"][-1]["rms"] >= least)
        return passed, f"{model['name']} is to hold to {limit}, and {point['reason']}"
    passed = point["rms"] >= least
    return passed, f"{model['name']} breaks at {point['rms'] * 255:.3g}/255, which is {'not ' * passed}under {limit}"
