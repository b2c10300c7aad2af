"""report.html: one file, with its pictures and charts inside it."""

import base64
import math
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from detattack.core.pixels import Picture
from detattack.data.images import encode, read_picture
from detattack.options import FILE_OPTIONS
from detattack.runs import auto, table
from detattack.runs.conditions import Condition, budget_text
from detattack.runs.folder import RunFolder
from detattack.runs.ledger import Ledger, attacked_key, clean_key, image_path
from detattack.runs.task import Task

Row = dict[str, Any]
_WIDTH = 720
_MOST_CLASSES = 40


def _embedded(picture: Picture, interpolation: int) -> str:
    scale = _WIDTH / max(picture.shape[:2])
    if scale < 1:
        size = [max(round(length * scale), 1) for length in picture.shape[1::-1]]
        picture = np.atleast_3d(cv2.resize(picture, size, interpolation=interpolation))
    kind = "png" if picture.size < 100_000 else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encode(picture, '.' + kind)).decode()}"


def examples(task: Task, folder: RunFolder, ledger: Ledger, condition: Condition) -> list[dict[str, Any]]:
    """The two images that lost the most of their correct answer, and the two that kept the most."""
    victim = task.victims[0]
    clean, found = (ledger.found(key(condition, victim)) for key in (clean_key, attacked_key))
    before = [task.survival(victim, i, rows, rows) for i, rows in enumerate(clean)]
    after = [task.survival(victim, i, rows, clean[i]) for i, rows in enumerate(found)]
    candidates = [i for i, score in enumerate(before) if score > 0.5] or list(range(len(before)))
    most = sorted(candidates, key=lambda i: after[i] - before[i])[: min(2, (len(candidates) + 1) // 2)]
    least = sorted(set(candidates) - set(most), key=lambda i: (-after[i] / (before[i] or 1), i))[:2]
    shown = []
    for title, position in [*(("Most damaged", i) for i in most), *(("Least damaged", i) for i in least)]:
        item, original = task.items[position], task.picture(position)
        attacked = read_picture(folder.root / image_path(condition, item.name), colour=original.shape[2] == 3)
        change = attacked.astype(np.int16) - original
        gain = 127 / max(int(np.abs(change).max()), 1)
        amplified = (128 + change * np.float32(gain)).astype(np.uint8)
        panels = [
            ("Clean", _embedded(original, cv2.INTER_AREA), *task.caption(victim, clean[position])),
            ("Perturbation", _embedded(amplified, cv2.INTER_NEAREST), f"amplified {gain:.3g} times", []),
            ("Attacked", _embedded(attacked, cv2.INTER_AREA), *task.caption(victim, found[position])),
        ]
        shown.append({"title": title, "name": item.name, "size": item.size, "panels": panels})
    return shown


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


def _charts(rows: list[Row], metric: str) -> list[dict[str, Any]]:
    """Each has a title, axis names, and named series of points."""
    charts = []
    if "detections_by_confidence" in rows[0]["clean"]:
        series = {
            name: [(float(threshold), count) for threshold, count in rows[0][key]["detections_by_confidence"].items()]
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
    for curve in auto.curves(rows):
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


def _grids(rows: list[Row], metric: str) -> list[dict[str, Any]]:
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
    if confusion := rows[0]["adversarial"].get("confusion"):
        shares = {
            true: {name: n / sum(counts.values()) for name, n in counts.items()} for true, counts in confusion.items()
        }
        shares = {true: dict.fromkeys(confusion, 0.0) | line for true, line in shares.items()}
        grids.append((f"Confusion matrix, {_label(rows[0])}", "true / predicted", shares))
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
        is_path = name in FILE_OPTIONS and isinstance(value, str)
        return Path(value).name or value if is_path else f"{value:.4g}" if isinstance(value, float) else str(value)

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
    rows, metric = report["results"], report["metric"]
    boxed = (name for example in shown for *_, boxes in example["panels"] for _, name in boxes)
    page = _template().render(
        report=report,
        settings=_settings(report["settings"]),
        hues={name: round(position * 137.5) for position, name in enumerate(dict.fromkeys(boxed))},
        first=rows[0],
        heading=_label(rows[0]),
        metric=metric,
        label=table.LABELS[metric],
        drop=table.drop(rows[0], metric),
        columns=table.columns(report),
        examples=shown,
        charts=_charts(rows, metric),
        grids=_grids(rows, metric),
    )
    return page.encode(errors="backslashreplace")
