"""The page's line charts and heat maps, as numbers that its templates draw."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from detattack.analysis.warnings import curves
from detattack.reports.findings import row_title
from detattack.reports.table import LABELS, Row

_MOST_CLASSES = 40
_MOST_TICKS = 7
_AXES = {"linf": ("budget in grey levels", 255), "rms": ("RMS budget in grey levels", 255), "l2": ("L2 budget", 1)}


class Point(NamedTuple):
    """A point of a line, with the 95% interval of `y` if it has one."""

    x: float
    y: float
    interval: list[float] | None = None


@dataclass(frozen=True)
class Chart:
    """A line chart.

    Args:
        title: its heading.
        x: the name of the horizontal axis.
        y: the name of the vertical one, which starts at 0.
        series: the points of each line, by its name.
        marks: for some lines, a point to ring.
        falling: whether the horizontal axis runs from high to low, and not from 0.
    """

    title: str
    x: str
    y: str
    series: dict[str, list[Point]]
    marks: dict[str, Point] = field(default_factory=dict)
    falling: bool = False

    @property
    def x_ticks(self) -> list[float]:
        """From left to right."""
        xs = [point.x for line in self.series.values() for point in line]
        return _ticks(min(xs), max(xs))[::-1] if self.falling else _ticks(0, max(xs))

    @property
    def y_ticks(self) -> list[float]:
        """From bottom to top."""
        return _ticks(0, max(max(point.interval or [point.y]) for line in self.series.values() for point in line))


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers at equal steps that span `low` to `high`."""
    least = (high - low or 1) / (_MOST_TICKS - 1)
    unit = 10 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    first = math.floor(low / step)
    return [round(step * i, 12) for i in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def audit_charts(models: list[Row], metric: str) -> list[Chart]:
    """Every model's headline figure, and its objects, against the PSNR."""
    label, axis = LABELS[metric], "PSNR in dB; the change grows to the right"
    figures = {m["name"]: [Point(rung["psnr"], rung[metric], rung["interval"]) for rung in m["curve"]] for m in models}
    points = {m["name"]: (m["breaking_point"]["psnr"], m[f"clean_{metric}"]) for m in models}
    marks = {name: Point(psnr, clean / 2) for name, (psnr, clean) in points.items() if psnr is not None}
    charts = [Chart(f"{label} under attack", axis, label, figures, marks, falling=True)]
    kept = {m["name"]: [Point(rung["psnr"], rung["objects_kept"] or 0) for rung in m["curve"]] for m in models}
    return charts + ([Chart("Objects kept", axis, "share of objects", kept, falling=True)] if metric == "ap50" else [])


def run_charts(rows: list[Row], headline: Row, metric: str) -> list[Chart]:
    """The robustness curves of the `rows`, and the `headline` row's detections."""
    by_axes: dict[str, dict[str, list[Point]]] = defaultdict(dict)
    for curve in curves(rows):
        scale, key = _AXES[curve[0]["norm"]][1], f"{metric}_interval"
        blocks = [(0, curve[0]["clean"]), *((row["eps"] * scale, row["adversarial"]) for row in curve)]
        points = [Point(x, block[metric] or 0, block.get(key)) for x, block in blocks]
        by_axes[curve[0]["norm"]][row_title(curve[0], without=("eps",))] = points
    charts = [Chart("Robustness curve", _AXES[norm][0], LABELS[metric], series) for norm, series in by_axes.items()]
    if "detections_by_confidence" in headline["clean"]:
        series = {
            name: [Point(float(least), count) for least, count in headline[key]["detections_by_confidence"].items()]
            for name, key in (("clean", "clean"), ("attacked", "adversarial"))
        }
        charts.append(Chart("Detections against the confidence threshold", "confidence", "detections", series))
    return charts


def heat_maps(rows: list[Row], headline: Row, metric: str) -> list[dict[str, Any]]:
    """Of transfer, of targeted success and of confusion. Each has a title and cells by row and column name."""
    transfer: dict[str, dict] = defaultdict(lambda: defaultdict(dict))
    targeted: dict[str, dict] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        lost = row["clean"][metric] and 1 - row["adversarial"][metric] / row["clean"][metric]
        transfer[row_title(row, without=("surrogates", "victim"))]["+".join(row["surrogates"])][row["victim"]] = lost
        for source, rate in row["asr_per_class"].items() if row["target"] else ():
            targeted[row_title(row, without=("target",))][source][row["target"]] = rate
    label = LABELS[metric]
    grids = [
        *((f"Transfer, {name}: share of {label} lost", "made on / victim", cells) for name, cells in transfer.items()),
        *((f"Success by class, {name}", "source / target", cells) for name, cells in targeted.items()),
    ]
    if confusion := headline["adversarial"].get("confusion"):
        shares = {
            true: {name: n / sum(counts.values()) for name, n in counts.items()} for true, counts in confusion.items()
        }
        shares = {true: dict.fromkeys(confusion, 0.0) | line for true, line in shares.items()}
        grids.append((f"Confusion matrix, {row_title(headline)}", "true / predicted", shares))
    found = []
    for title, corner, cells in grids:
        names = list(dict.fromkeys(name for line in cells.values() for name in line))
        names = [name for name in cells if name in names] + [name for name in names if name not in cells]
        is_transfer = title.startswith("Transfer")
        if (len(names) > 1 or (is_transfer and len(cells) > 1)) and max(len(names), len(cells)) <= _MOST_CLASSES:
            found.append({"title": title, "corner": corner, "columns": names, "cells": cells})
    return found
