"""A report's rows as a table of text, for the terminal and the page."""

from typing import Any

from detattack.runs.condition import budget_text

LABELS = {"ap50": "AP50", "ap": "AP", "accuracy": "accuracy"}


def figure(value: float | None, digits: int = 3) -> str:
    """A number with `digits` decimals, or a dash for None."""
    return "-" if value is None else f"{value:.{digits}f}"


def drop(row: dict[str, Any], metric: str) -> str:
    """The share of a row's clean `metric` that the attack took."""
    before, after = row["clean"][metric], row["adversarial"][metric]
    return f"{1 - after / before:.1%}" if before else "-"


def columns(report: dict[str, Any]) -> dict[str, list[str]]:
    """Each heading's cells. A column with nothing to say is left out."""
    rows, metric = report["results"], report["metric"]
    label, detection = LABELS[metric], report["task"] == "detection"
    transfer = any(row["surrogates"] != [row["victim"]] for row in rows)

    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            "attack": row["attack"],
            "eps": budget_text(row["eps"], row["norm"]),
            "target": row["target"] or "-",
            "defence": row["defence"] or "-",
            "made on": (transfer and "+".join(row["surrogates"])) or "-",
            "victim": row["victim"],
            f"clean {label}": figure(row["clean"][metric], 4),
            **{
                side: figure(row[side]["adversarial"][metric], 4) if side in row else "-"
                for side in ("unaware", "aware")
            },
            f"attacked {label}": figure(row["adversarial"][metric], 4),
            "drop": drop(row, metric),
            "clean AP": figure(row["clean"].get("ap"), 4),
            "attacked AP": figure(row["adversarial"].get("ap"), 4),
            "ASR": figure(row["asr"]),
            "fabricated": str(row["outcomes"]["fabricated"]) if detection else "-",
            "pixels": figure(row["changed_pixels"], 0) if row["eps"] is None else "-",
            "queries": figure(row["queries"], 0),
            "SSIM": figure(row["ssim"]),
            "s/image": figure(row["seconds"]["attack"] / row["images"] or None),
        }

    table = [cells(row) for row in rows]
    return {heading: column for heading in table[0] if set(column := [row[heading] for row in table]) != {"-"}}


def summary(report: dict[str, Any]) -> str:
    """What the command prints: the table, the notes and warnings, and where the page is."""
    padded = [
        [cell.ljust(max(map(len, (name, *cells)))) for cell in (name, *cells)]
        for name, cells in columns(report).items()
    ]
    lines = ["  ".join(line).rstrip() for line in zip(*padded)]
    remarks = [f"note: {note}" for note in report["notes"]] + [f"warning: {warning}" for warning in report["warnings"]]
    seconds = report["seconds"]
    closing = f"{report['images']} images in {seconds['total']:.1f} s ({seconds['attack']:.1f} s attacking)"
    return "\n".join([*lines, *remarks, f"{closing}; see {report['settings']['out']}/report.html"])
