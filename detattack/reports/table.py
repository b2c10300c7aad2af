"""A report's figures as tables of text, for the terminal and the page."""

from typing import Any

from detattack.runs.condition import budget_text

type Row = dict[str, Any]
type Table = dict[str, list[str]]
"""Each heading's cells."""

LABELS = {"ap50": "AP50", "ap": "AP", "accuracy": "accuracy"}


def figure(value: float | None, digits: int = 3) -> str:
    """A number with `digits` decimals, or a dash for None."""
    return "-" if value is None else f"{value:.{digits}f}"


def with_interval(block: Row, key: str, digits: int = 3, *, words: bool = False, unit: str = "") -> str:
    """The figure `block[key]`, followed by its `unit` and by its interval if the block has one, in `words` or short."""
    text, interval = figure(block[key], digits) + unit, block.get(f"{key}_interval", block.get("interval"))
    if not interval:
        return text
    low, high = (figure(value, digits) for value in interval)
    return f"{text} ({'95% interval ' * words}{low} to {high})"


def drop(row: Row, metric: str) -> str:
    """The share of a row's clean `metric` that the attack took."""
    before, after = row["clean"][metric], row["adversarial"][metric]
    return f"{1 - after / before:.1%}" if before else "-"


def as_table(lines: list[dict[str, str]]) -> Table:
    """Lines that have the same keys, by column. A column with nothing to say is left out."""
    return (
        {name: column for name in lines[0] if set(column := [line[name] for line in lines]) != {"-"}} if lines else {}
    )


def columns(report: dict[str, Any]) -> Table:
    """The table of a run's rows."""
    rows, metric = report["results"], report["metric"]
    label, detection = LABELS[metric], report["task"] == "detection"
    transfer = any(row["surrogates"] != [row["victim"]] for row in rows)

    def cells(row: Row) -> dict[str, str]:
        return {
            "attack": row["attack"],
            "eps": budget_text(row["eps"], row["norm"]),
            "severity": str(row.get("severity") or "-"),
            "target": row["target"] or "-",
            "defence": row["defence"] or "-",
            "made on": (transfer and "+".join(row["surrogates"])) or "-",
            "victim": row["victim"],
            f"clean {label}": figure(row["clean"][metric], 4),
            **{
                side: figure(row[side]["adversarial"][metric], 4) if side in row else "-"
                for side in ("unaware", "aware")
            },
            f"attacked {label}": with_interval(row["adversarial"], metric, 4),
            "drop": drop(row, metric),
            "clean AP": figure(row["clean"].get("ap"), 4),
            "attacked AP": figure(row["adversarial"].get("ap"), 4),
            "ASR": with_interval(row, "asr"),
            "fabricated": str(row["outcomes"]["fabricated"]) if detection else "-",
            "pixels": figure(row["changed_pixels"], 0) if row["eps"] is None and not row.get("severity") else "-",
            "queries": figure(row["queries"], 0),
            "SSIM": figure(row["ssim"]),
            "s/image": figure(row["seconds"]["attack"] / row["images"] or None),
        }

    return as_table([cells(row) for row in rows])


def audit_columns(report: dict[str, Any]) -> Table:
    """The table of an audit's models."""
    metric = report["metric"]

    def cells(model: Row) -> dict[str, str]:
        point, corruptions = model["breaking_point"], model["corruptions"]
        return {
            "model": model["name"],
            f"clean {LABELS[metric]}": with_interval({**model, "interval": model["clean_interval"]}, f"clean_{metric}"),
            "breaking point, dB": with_interval(point, "psnr", 1),
            "RMS, grey levels": figure(point["rms"] and point["rms"] * 255),
            **{f"at {budget_text(row['eps'], 'linf')}": figure(row[metric]) for row in model["linf"]},
            "mPC": figure(corruptions["mpc"]),
            "rPC": "-" if corruptions["rpc"] is None else f"{corruptions['rpc']:.1%}",
        }

    return as_table([cells(model) for model in report["audit"]["models"]])


def as_text(table: Table) -> list[str]:
    """The lines of a table, with its columns aligned."""
    padded = [[cell.ljust(max(map(len, (name, *cells)))) for cell in (name, *cells)] for name, cells in table.items()]
    return ["  ".join(line).rstrip() for line in zip(*padded)]
