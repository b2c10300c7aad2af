"""report.html: one file, with its pictures and charts inside it."""

import math
from collections import defaultdict
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2

from detattack.analysis.warnings import curves
from detattack.reports import table
from detattack.runs.condition import budget_text

Row = dict[str, Any]
_MOST_CLASSES = 40
_FILE_SETTINGS = ("model", "victim", "config", "model_code", "data", "image_root", "images", "fit_data", "masks")
_GOLDEN_ANGLE = 137.5
"""Successive hues this far apart stay distinct, however many there are."""


def _label(row: Row, *, without: tuple[str, ...] = ()) -> str:
    parts = {
        "attack": row["attack"],
        "eps": row["eps"] is not None and f"at {budget_text(row['eps'], row['norm'])}",
        "target": row["target"] and f"to {row['target']}",
        "defence": row["defence"] and f"behind {row['defence']}",
        "surrogates": row["surrogates"] not in ([], [row["victim"]]) and f"from {'+'.join(row['surrogates'])}",
        "victim": f"on {row['victim']}",
    }
    return " ".join(text for key, text in parts.items() if text and key not in without)


def _charts(rows: list[Row], headline: Row, metric: str) -> list[dict[str, Any]]:
    """Each has a title, axis names, and named series of points."""
    charts = []
    if "detections_by_confidence" in headline["clean"]:
        series = {
            name: [(float(threshold), count) for threshold, count in headline[key]["detections_by_confidence"].items()]
            for name, key in (("clean", "clean"), ("attacked", "adversarial"))
        }
        charts.append(
            {
                "title": "Detections against the confidence threshold",
                "x": "confidence",
                "y": "detections",
                "series": series,
            }
        )
    by_victim: dict[str, dict[str, list]] = defaultdict(dict)
    linf = rows[0]["norm"] != "l2"
    for curve in curves(rows):
        points = [(row["eps"] * (255 if linf else 1), row["adversarial"][metric] or 0) for row in curve]
        by_victim[curve[0]["victim"]][_label(curve[0], without=("eps", "victim"))] = [
            (0, curve[0]["clean"][metric] or 0),
            *points,
        ]
    axis = "budget in grey levels" if linf else "L2 budget"
    for victim, series in by_victim.items():
        charts.append(
            {"title": f"Robustness curve of {victim}", "x": axis, "y": table.LABELS[metric], "series": series}
        )
    return charts


def _grids(rows: list[Row], headline: Row, metric: str) -> list[dict[str, Any]]:
    """Heat maps. Each has a title and cells by row and column name."""
    transfer: dict[str, dict] = defaultdict(lambda: defaultdict(dict))
    targeted: dict[str, dict] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        lost = row["clean"][metric] and 1 - row["adversarial"][metric] / row["clean"][metric]
        transfer[_label(row, without=("surrogates", "victim"))]["+".join(row["surrogates"])][row["victim"]] = lost
        for source, rate in row["asr_per_class"].items() if row["target"] else ():
            targeted[_label(row, without=("target",))][source][row["target"]] = rate
    label = table.LABELS[metric]
    grids = [
        *((f"Transfer, {name}: share of {label} lost", "made on / victim", cells) for name, cells in transfer.items()),
        *((f"Success by class, {name}", "source / target", cells) for name, cells in targeted.items()),
    ]
    if confusion := headline["adversarial"].get("confusion"):
        shares = {
            true: {name: n / sum(counts.values()) for name, n in counts.items()} for true, counts in confusion.items()
        }
        shares = {true: dict.fromkeys(confusion, 0.0) | line for true, line in shares.items()}
        grids.append((f"Confusion matrix, {_label(headline)}", "true / predicted", shares))
    found = []
    for title, corner, cells in grids:
        names = list(dict.fromkeys(name for line in cells.values() for name in line))
        names = [name for name in cells if name in names] + [name for name in names if name not in cells]
        is_transfer = title.startswith("Transfer")
        if (len(names) > 1 or (is_transfer and len(cells) > 1)) and max(len(names), len(cells)) <= _MOST_CLASSES:
            found.append({"title": title, "corner": corner, "columns": names, "cells": cells})
    return found


def _axis_end(highest: float) -> float:
    """A round number that divides into four round steps."""
    unit = 10 ** math.floor(math.log10(highest or 1))
    return next(unit * factor for factor in (1, 2, 4, 6, 8, 10) if unit * factor >= highest)


def _settings(settings: dict[str, Any]) -> dict[str, str]:
    """The page is made to be passed on, so it names files without their folders."""

    def text(name: str, value: Any) -> str:
        if name in ("eps", "step_size") and settings.get("norm") == "linf":
            return f"{value * 255:.3g}/255"
        is_path = name in _FILE_SETTINGS and isinstance(value, str)
        return (
            PureWindowsPath(value).name or value
            if is_path
            else f"{value:.4g}"
            if isinstance(value, float)
            else str(value)
        )

    return {
        name: ", ".join(text(name, part) for part in (value if isinstance(value, list) else [value]))
        for name, value in settings.items()
        if value not in (None, []) and value is not False and name not in ("quiet", "out")
    }


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = table.figure
    environment.filters["axis_end"] = _axis_end
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))


def render(report: dict[str, Any], shown: list[dict[str, Any]]) -> bytes:
    """The page of a `report`, with the examples `shown`."""
    rows, metric = report["results"], report["metric"]
    headline = rows[report.get("headline", 0)]
    defences = list(dict.fromkeys(row["defence"] for row in rows if row["defence"]))
    boxed = (name for example in shown for *_, boxes in example["panels"] for _, name in boxes)
    page = _template().render(
        report=report,
        settings=_settings(report["settings"] | {"defence": defences}),
        hues={name: round(position * _GOLDEN_ANGLE) for position, name in enumerate(dict.fromkeys(boxed))},
        headline=headline,
        heading=_label(headline),
        metric=metric,
        label=table.LABELS[metric],
        drop=table.drop(headline, metric),
        columns=table.columns(report),
        examples=shown,
        charts=_charts(rows, headline, metric),
        grids=_grids(rows, headline, metric),
    )
    return page.encode(errors="backslashreplace")
