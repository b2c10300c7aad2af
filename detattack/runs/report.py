"""Scoring a finished run, and its report.json files."""

import platform
import sys
import time
from dataclasses import dataclass, fields
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors import safe_open

import detattack
from detattack.runs import auto, page
from detattack.runs.conditions import Condition, slug, unique
from detattack.runs.folder import FORMAT, RunFolder
from detattack.runs.ledger import ATTACK, Ledger, attacked_key, clean_key, image_path
from detattack.runs.task import Record, Task
from detattack.runs.worker import fitted_file

_LIBRARIES = ("torch", "torchvision", "numpy", "pycocotools", "ultralytics", "mmdet", "mmengine", "timm")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, Path):
        return str(value)
    return value if value is None or isinstance(value, int | float | str) else type(value).__name__


def _mean(records: list[Record], key: str) -> float | None:
    values = [record[key] for record in records if record.get(key) is not None]
    return fmean(values) if values else None


@dataclass
class Reporter:
    task: Task
    folder: RunFolder
    ledger: Ledger
    started: float

    def __post_init__(self) -> None:
        self._qualities: dict[str, dict[str, Any]] = {}
        self._fitting_seconds = 0.0

    def quality(self, condition: Condition, victim: int, *, clean: bool = False) -> dict[str, Any]:
        key = (clean_key if clean else attacked_key)(condition, victim)
        if key not in self._qualities:
            reference = self.ledger.found(clean_key(condition, victim))
            self._qualities[key] = self.task.quality(victim, self.ledger.found(key), reference)
        return self._qualities[key]

    def write(self, conditions: list[Condition]) -> None:
        for name, content in self.task.extra_files(self.folder.root).items():
            self.folder.write_json(name, content)
        rows = [row for condition in conditions for row in self._condition(condition, several=len(conditions) > 1)]
        self._report(conditions[0], rows, Path(), self.ledger.seconds[ATTACK] + self._fitting_seconds)

    def _condition(self, condition: Condition, *, several: bool) -> list[dict[str, Any]]:
        """Write one condition's files, and return a row for each victim."""
        task = self.task
        unaware = condition.unaware and self._condition(condition.unaware, several=True)
        chosen = self._choose(condition) if condition.members else {}
        records = self.ledger.records_of(condition)
        per_image = [{"name": item.name, **record, "victims": {}} for item, record in zip(task.items, records)]
        seconds = self._seconds(condition)
        rows = []
        for position, (victim, place) in enumerate(
            zip(task.victims, unique(slug(task.names[v]) for v in task.victims))
        ):
            clean, found = (self.ledger.found(key(condition, victim)) for key in (clean_key, attacked_key))
            scores = task.success(condition, victim, clean, found, records)
            for record, outcome in zip(per_image, scores.per_image):
                record["victims"][task.names[victim]] = outcome
            files = condition.folder / "victims" / place if position else condition.folder
            for name, predictions in (("clean.json", clean), ("adversarial.json", found)):
                self.folder.write_list(files / name, (task.results(victim, i, p) for i, p in enumerate(predictions)))
            rows.append(
                {
                    **condition.described(task),
                    "victim": task.names[victim],
                    "folder": str(condition.folder),
                    "images": len(task.items),
                    "clean": self.quality(condition, victim, clean=True),
                    "adversarial": self.quality(condition, victim),
                    **scores.figures,
                    "linf": max(record["linf"] for record in records),
                    **{key: _mean(records, key) for key in ("ssim", "l2", "changed_pixels", "gradients", "queries")},
                    "seconds": seconds,
                    "warnings": auto.zero_gradients(records),
                }
            )
            if unaware:
                rows[-1]["unaware"] = {key: unaware[position][key] for key in ("adversarial", "asr", "folder")}
        if chosen:
            rows[0]["warnings"] += chosen.pop("warnings")
            rows[0]["auto"] = chosen
        self.folder.write_json(condition.folder / "per_image.json", per_image)
        if several:
            self._report(condition, rows, Path(condition.folder), seconds["attack"])
        return rows

    def _seconds(self, condition: Condition) -> dict[str, float]:
        attack = sum(
            self.ledger.seconds[str(part.folder)] for part in (condition, *condition.members, *condition.probes)
        )
        fitting = 0.0
        if condition.attack and condition.attack.fit:
            with safe_open(self.folder.root / fitted_file(condition), "np") as file:
                fitting = float(file.metadata()["seconds"])
        self._fitting_seconds += fitting
        return {"attack": attack + fitting, "fit": fitting, "total": time.perf_counter() - self.started}

    def _choose(self, condition: Condition) -> dict[str, Any]:
        """Fill an `auto` condition with the images, records and predictions of the members that it takes."""
        task, ledger = self.task, self.ledger

        def headline(part: Condition, *, clean: bool = False) -> float:
            return self.quality(part, task.victims[0], clean=clean)[task.metric] or 0.0

        def take(members: list[Condition]) -> None:
            for position, member in enumerate(members):
                record = ledger.records[str(member.folder)][position]
                ledger.records[str(condition.folder)][position] = {**record, "attack": member.name}
                for victim in task.victims:
                    found = ledger.predictions[attacked_key(member, victim)][position]
                    ledger.predictions[attacked_key(condition, victim)][position] = found
            self._qualities.pop(attacked_key(condition, task.victims[0]), None)

        take(choice := auto.mixture(task, ledger, condition))
        figures = {"mixture": headline(condition), **{member.name: headline(member) for member in condition.members}}
        best = min(figures, key=figures.__getitem__)
        if best != "mixture":
            take(choice := [member for member in condition.members if member.name == best] * len(choice))
        for item, member in zip(task.items, choice):
            content = (self.folder.root / image_path(member, item.name)).read_bytes()
            self.folder.write(image_path(condition, item.name), content)
        noise, doubled = map(headline, condition.probes)
        warnings = auto.false_safety(
            headline(condition, clean=True), figures[best], noise, figures[task.auto[0]], doubled
        )
        return {"chosen": best, task.metric: {**figures, "noise": noise, "doubled": doubled}, "warnings": warnings}

    def _report(self, first: Condition, rows: list[dict[str, Any]], place: Path, attack_seconds: float) -> None:
        task, options = self.task, self.task.options
        command = "eval" if options.images else {"detection": "det", "classification": "cls"}[task.kind]
        settings = {
            f.name: _plain(getattr(options, f.name)) for f in fields(options) if command in f.metadata["commands"]
        }
        # What all rows share is reported as it was really used: the floored budget, the attack's own step count.
        settings |= {
            key: rows[0][key] for key in ("attack", "eps", "steps", "target") if len({row[key] for row in rows}) == 1
        }
        settings |= {"device": str(task.device), "out": str(self.folder.root), **task.used_settings()}
        versions = {
            name: str(getattr(sys.modules[name], "__version__", None) or metadata.version(name))
            for name in _LIBRARIES
            if name in sys.modules
        }
        report: dict[str, Any] = {
            "format": FORMAT,
            "task": task.kind,
            "metric": task.metric,
            "images": len(task.items),
            "settings": settings,
            "versions": {"detattack": detattack.__version__, "python": platform.python_version(), **versions},
            "notes": task.notes,
            "warnings": list(dict.fromkeys(w for row in rows for w in row["warnings"]))
            + auto.rising_curves(rows, task.metric),
            **{
                key: rows[0][key]
                for key in ("clean", "adversarial", "unaware", "asr", "outcomes", "ssim", "linf")
                if key in rows[0]
            },
            "seconds": {"attack": attack_seconds, "total": time.perf_counter() - self.started},
            "results": rows,
        }
        self.folder.write(
            place / "report.html", page.render(report, page.examples(task, self.folder, self.ledger, first))
        )
        report["seconds"]["total"] = time.perf_counter() - self.started
        self.folder.write_json(place / "report.json", report, indent=1)
