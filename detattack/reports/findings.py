"""A report in plain sentences: what was found, and against which threat."""

from typing import Any

from detattack.reports.table import LABELS, Row, drop, figure, with_interval
from detattack.runs.condition import budget_text


def row_title(row: Row, *, without: tuple[str, ...] = ()) -> str:
    """What a row is of, such as "vanishing at 8/255 on best", less the keys in `without`."""
    parts = {
        "attack": row["attack"],
        "eps": row["eps"] is not None and f"at {budget_text(row['eps'], row['norm'])}",
        "severity": row.get("severity") and f"at severity {row['severity']}",
        "target": row["target"] and f"to {row['target']}",
        "defence": row["defence"] and f"behind {row['defence']}",
        "surrogates": row["surrogates"] not in ([], [row["victim"]]) and f"from {'+'.join(row['surrogates'])}",
        "victim": f"on {row['victim']}",
    }
    return " ".join(text for key, text in parts.items() if text and key not in without)


def findings(report: dict[str, Any]) -> list[str]:
    """The paragraphs that a report opens with."""
    if "audit" not in report:
        return _of_attacks(report)
    models, label = report["audit"]["models"], LABELS[report["metric"]]
    return [
        *([_of_hardening(report)] if "hardening" in report else []),
        *(_of_model(model, report["metric"], label) for model in models),
        *map(_of_pair, report["audit"]["comparisons"]),
    ]


def hardening_change(audit: dict[str, Any], eps: float) -> tuple[Row, Row]:
    """The L∞ rows of the original and of the hardened model at the largest of the audit's budgets within `eps`."""
    before, after = ([row for row in model["linf"] if row["eps"] <= eps * (1 + 1e-4)][-1] for model in audit["models"])
    return before, after


def why_no_gain(audit: dict[str, Any], eps: float) -> str | None:
    """Why an audit of an original and a hardened model shows no gain at the budget `eps`. None if it shows one.

    A breaking point alone will not do: it is relative to a model's own clean figure, which hardening may have ruined.
    """
    (_, hardened), (pair,) = audit["models"], audit["comparisons"]
    before, after = hardening_change(audit, eps)
    if hardened["no_gradient"] or hardened["warnings"]:
        return "the attacks may not have worked on the hardened model, as the warnings say"
    if (after["ap50"] or 0) <= (before["ap50"] or 0):
        return "the hardened model does no better under attack"
    apart = before["interval"] and after["interval"] and after["interval"][0] > before["interval"][1]
    if apart or (pair["interval"] and pair["interval"][0] > 0):
        return None
    return "on these images the change under attack could be chance"


def _of_hardening(report: dict[str, Any]) -> str:
    about, audit = report["hardening"], report["audit"]
    before, after = hardening_change(audit, about["settings"]["eps"])
    clean_before, clean_after = (model["clean_ap50"] for model in audit["models"])
    verdict = "Hardening made the model more robust."
    if not about["gained"]:
        verdict = f"Nothing was gained: {about['reason']}. Keep the original."
    return (
        f"{verdict} On {report['images']} images that it was not trained on, the AP50 under attack at "
        f"{budget_text(after['eps'], 'linf')} goes from {figure(before['ap50'])} to {figure(after['ap50'])}, and the "
        f"clean AP50 from {figure(clean_before)} to {figure(clean_after)}"
        + (f", which is {(clean_after or 0) / clean_before:.0%} of what it was." if clean_before else ".")
        + f" {about['checkpoint']} holds epoch {about['best_epoch']} of {about['settings']['epochs']}."
    )


def _of_attacks(report: dict[str, Any]) -> list[str]:
    metric, paragraphs = report["metric"], []
    label = LABELS[metric]
    for victim in dict.fromkeys(row["victim"] for row in report["results"]):
        rows = [row for row in report["results"] if row["victim"] == victim and row["adversarial"][metric] is not None]
        if not rows:
            paragraphs.append(f"{victim} could not be scored: the images hold no object of its classes.")
            continue
        worst, *_, mildest = sorted([*rows, rows[0]], key=lambda row: row["adversarial"][metric])
        left = with_interval(worst["adversarial"], metric, words=True)
        text = (
            f"{'At worst, under' if len(rows) > 1 else 'Under'} {row_title(worst, without=('victim',))}, "
            f"the {label} of {victim} goes from {figure(worst['clean'][metric])} to {left}"
            + (f", a drop of {drop(worst, metric)}." if worst["clean"][metric] else ".")
        )
        if len(rows) > 1:
            halved = sum(row["adversarial"][metric] <= row["clean"][metric] / 2 for row in rows)
            text += f" It loses half or more under {halved} of {len(rows)} conditions. The mildest, "
            text += f"{row_title(mildest, without=('victim',))}, leaves {figure(mildest['adversarial'][metric])}."
        paragraphs.append(text)
    return paragraphs


def _of_model(model: dict[str, Any], metric: str, label: str) -> str:
    point, name = model["breaking_point"], model["name"]
    if model["no_gradient"]:
        return f"The attacks found no gradient in {name}, so this audit does not show that it is robust."
    if point["psnr"] is None:
        text = f"No breaking point was found for {name}: {point['reason']}."
    else:
        cause = "random noise" if model["linf"][0]["attack"] == "noise" else "an attack"
        text = (
            f"{name} loses half of its clean {label} of {figure(model[f'clean_{metric}'])} when {cause} changes the "
            f"pixels by {point['rms'] * 255:.2g} grey levels (RMS), a PSNR of "
            f"{with_interval(point, 'psnr', 1, words=True, unit=' dB')}."
        )
    if (share := model["corruptions"]["rpc"]) is not None:
        text += f" Under common corruptions it keeps {share:.0%} of its {LABELS[model['corruptions']['metric']]}."
    return text


def _of_pair(pair: dict[str, Any]) -> str:
    (first, second), difference, interval = pair["models"], pair["difference"], pair["interval"]
    if difference is None:
        return f"{first} and {second} cannot be compared, since one has no breaking point."
    if interval is None or interval[0] <= 0 <= interval[1]:
        return (
            f"These images do not show a difference between {first} and {second}: their breaking points are "
            f"{with_interval(pair, 'difference', 1, words=True, unit=' dB')} apart."
        )
    tougher, frailer = (first, second) if difference < 0 else (second, first)
    low, high = sorted(map(abs, interval))
    return (
        f"{tougher} is more robust than {frailer}: it takes {10 ** (abs(difference) / 20):.2f} times as large a "
        f"change, or {abs(difference):.1f} dB (95% interval {low:.1f} to {high:.1f})."
    )


def threat_model(report: dict[str, Any]) -> str:
    """What the attacker knows and may do, and what the figures therefore mean."""
    rows, settings = report["results"], report["settings"]
    if rows[0]["attack"] == "saved":
        return "The model is scored on images that were attacked earlier. The figures bound its robustness from above."
    knowledge = "has the model's weights and gradients (white box)"
    if "audit" not in report and all(row["victim"] not in row["surrogates"] for row in rows):
        knowledge = "has other models, and no access to the one that is scored (transfer)"
    if any(row["defence"] for row in rows):
        knowledge += ", knows of the defence,"
    budgets = list(dict.fromkeys(budget_text(row["eps"], row["norm"]) for row in rows if row["eps"] is not None))
    where = "the pixels that the masks allow" if settings.get("masks") else "any pixel"
    limit = "by as much as each attack's own limit allows"
    if "audit" in report:
        limit = "by a limited amount"
    elif budgets:
        limit = (
            f"by at most {' or '.join(budgets)} of full scale"
            if rows[0]["norm"] == "linf"
            else f"within {' or '.join(budgets)}"
        )
    return (
        f"The attacker {knowledge} and changes {where} of the 8-bit image, {limit}. The attack is digital: nothing "
        f"here models printing or cameras. Every figure is the model's ordinary prediction on {report['images']} such "
        "images. A stronger attack could do more, so the figures bound the robustness from above."
    )
