"""Writing a finished run's report.json, and the files beside it."""

import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import numpy as np

from detattack import __version__
from detattack.analysis import warnings
from detattack.analysis.worst_case import Analysis, Result
from detattack.core.pixels import Picture
from detattack.reports import examples, page
from detattack.reports.gate import gate
from detattack.runs.condition import AWARE, Condition, slug, unique
from detattack.runs.finished import FinishedRun
from detattack.runs.folder import FORMAT
from detattack.runs.ledger import ATTACK, Record, image_path

type Row = dict[str, Any]

_LIBRARIES = (
    "torch",
    "torchvision",
    "numpy",
    "pycocotools",
    "ultralytics",
    "mmdet",
    "mmengine",
    "timm",
    "transformers",
)
_HEADLINE_KEYS = ("clean", "adversarial", "aware", "unaware", "asr", "asr_interval", "outcomes", "ssim", "linf")


@dataclass(frozen=True, kw_only=True)
class About:
    """What a report says about its run, besides the figures.

    Args:
        image_names: in the run's order.
        picture: reads the clean picture at a position, for the page.
        model_names: of all the run's models.
        settings: the options, as plain values.
        model_settings: for each victim's position, how it predicts.
        notes: what the reader should know.
        started: a `perf_counter` reading from the start of the run.
        fail_under: the least attacked figure that passes the gate, if there is one.
        min_breaking_point: the same for an audit's breaking points, as an RMS.
    """

    image_names: Sequence[str]
    picture: Callable[[int], Picture]
    model_names: list[str]
    settings: dict[str, Any]
    model_settings: dict[int, dict[str, Any]]
    notes: Sequence[str]
    started: float
    fail_under: float | None = None
    min_breaking_point: float | None = None


class ReportWriter:
    """Writes the files of a finished `run`, from its `analysis` and what it is `about`."""

    def __init__(self, run: FinishedRun, analysis: Analysis, about: About) -> None:
        self.run, self.folder, self.analysis, self.about = run, run.folder, analysis, about
        self.victims = list(analysis.scorers)
        self.scorer = analysis.scorers[self.victims[0]]

    def write(self) -> dict[str, Any]:
        """Write everything, and return the content of the top report.json."""
        conditions = self.run.conditions
        rows: list[Row] = []
        shown: list[dict[str, Any]] = []
        for condition in conditions:
            warnings.require_effect(self.analysis, condition)
        for condition in conditions:
            own_rows, own_examples = self._condition(condition, reported=len(conditions) > 1)
            rows += own_rows
            shown = own_examples if any(rows[self._headline(rows)] is row for row in own_rows) else shown
            if len(conditions) > 1 and condition is conditions[0]:
                self._label_files(self.analysis.result(condition, self.victims[0]), self.victims[0], PurePosixPath())
            self.analysis.forget()
        fitting = sum(self.run.fitting_seconds(condition) for condition in conditions)
        return self._report(rows, shown, PurePosixPath(), self.run.ledger.seconds[ATTACK] + fitting)

    def _headline(self, rows: list[Row]) -> int:
        """The position of the worst case: the first row with the lowest attacked figure."""
        figures = [row["adversarial"][self.scorer.metric] for row in rows]
        return min(range(len(rows)), key=lambda i: (figures[i] is None, figures[i] or 0))

    def _condition(self, condition: Condition, *, reported: bool) -> tuple[list[Row], list[dict[str, Any]]]:
        """Write one condition's files, with a report of its own if `reported`. Return its rows and its examples."""
        sides = condition.members if AWARE in condition.members else {}
        side_rows = {name: self._condition(side, reported=True)[0] for name, side in sides.items()}
        results = [self.analysis.result(condition, victim) for victim in self.victims]
        places = self._places(condition, self.victims)
        rows: list[Row] = []
        for position, (victim, result, place) in enumerate(zip(self.victims, results, places)):
            self._victim_files(condition, victim, result, place)
            row = self._row(condition, victim, result)
            row["files"] = str(place)
            for name, side in side_rows.items():
                row[name] = {key: side[position][key] for key in ("adversarial", "asr", "folder")}
            row["warnings"] += side_rows[AWARE][position]["warnings"] if sides else []
            rows.append(row)
        self._per_image(condition, self.victims)
        worst = self._headline(rows)
        shown = self._examples(condition, self.victims[worst], results[worst])
        if reported:
            self._report(rows, shown, condition.folder, rows[0]["seconds"]["attack"])
        return rows, shown

    def _per_image(self, condition: Condition, victims: Sequence[int]) -> None:
        results = {self.about.model_names[victim]: self.analysis.result(condition, victim) for victim in victims}
        first, per_image = next(iter(results.values())), []
        for image, name in enumerate(self.about.image_names):
            outcomes = {victim: result.success.per_image[image] for victim, result in results.items()}
            source = {"attack": first.sources[image].name} if condition.members else {}
            per_image.append({"name": name, **first.records[image], **source, "victims": outcomes})
        self.folder.write_json(condition.folder / "per_image.json", per_image)

    def _victim_files(self, condition: Condition, victim: int, result: Result, place: PurePosixPath) -> None:
        scorer = self.analysis.scorers[victim]
        for name, scored in (("clean.json", result.clean), ("adversarial.json", result.attacked)):
            self.folder.write_list(place / name, (scorer.results(*pair) for pair in enumerate(scored.predictions)))
        self._label_files(result, victim, place)
        for image, name in enumerate(self.about.image_names) if condition.members else ():
            self.folder.write(image_path(place, name), self._image(result, image, place))

    def _places(self, condition: Condition, victims: Sequence[int]) -> list[PurePosixPath]:
        """Where each victim's files go. The first's are in the condition's own folder."""
        names = unique(slug(self.about.model_names[victim]) for victim in victims)
        return [condition.folder, *(condition.folder / "victims" / name for name in names[1:])]

    def _image(self, result: Result, image: int, place: PurePosixPath) -> bytes:
        """The file that a worst case takes for one image, to be put in `place`."""
        return (self.folder.root / image_path(result.sources[image].folder, self.about.image_names[image])).read_bytes()

    def _label_files(self, result: Result, victim: int, place: PurePosixPath) -> None:
        files = self.analysis.scorers[victim].label_files(result.clean, result.attacked, self.folder.root / place)
        for name, content in files.items():
            self.folder.write_json(place / name, content)

    def _row(self, condition: Condition, victim: int, result: Result) -> Row:
        spent = sum(self.run.ledger.seconds[str(leaf.folder)] for leaf in condition.leaves())
        fitting = self.run.fitting_seconds(condition)
        row = {
            **condition.described(self.about.model_names),
            "victim": self.about.model_names[victim],
            "victim_settings": self.about.model_settings[victim],
            "folder": str(condition.folder),
            "images": len(result.records),
            "clean": result.clean.figures,
            "adversarial": result.attacked.figures,
            **result.success.figures,
            "linf": max(record["linf"] for record in result.records),
            **{key: _mean(result.records, key) for key in ("ssim", "l2", "changed_pixels", "gradients", "queries")},
            "seconds": {"attack": spent + fitting, "fit": fitting, "total": self._elapsed()},
            "warnings": warnings.about_result(self.analysis, condition, victim),
            "no_gradient": warnings.has_no_gradient(self.analysis, condition),
        }
        if condition.doubled:
            tried = {**result.candidates, "doubled": self.analysis.result(condition.doubled, victim)}
            figures = {name: each.attacked.figures[self.scorer.metric] or 0.0 for name, each in tried.items()}
            row["auto"] = {"chosen": result.chosen, self.scorer.metric: figures}
        return row

    def _examples(self, condition: Condition, victim: int, result: Result) -> list[dict[str, Any]]:
        scorer, clean = self.analysis.scorers[victim], result.clean.predictions
        before, after = (
            [scorer.survival(condition, i, *pair) for i, pair in enumerate(zip(side.predictions, clean))]
            for side in (result.clean, result.attacked)
        )
        objects = scorer.objects(result.clean)
        lost = objects[
            scorer.found_objects(result.clean, result.clean) & ~scorer.found_objects(result.clean, result.attacked)
        ]
        shown = []
        for title, image in examples.choose(before, after):
            own = lost[lost.images == image]
            zooms = own[np.argsort(-own.scores)[: examples.ZOOMS]].zooms(["lost"] * examples.ZOOMS)
            shown.append(self._example(title, image, victim, result, result.sources[image].folder, zooms))
        return shown

    def _example(
        self, title: str, image: int, victim: int, result: Result, place: PurePosixPath, zooms: list[examples.Zoom]
    ) -> dict[str, Any]:
        """The panels of one image, whose attacked file is in `place`."""
        scorer, name = self.analysis.scorers[victim], self.about.image_names[image]
        captions = examples.Captions(scorer.category_names(), self.about.settings.get("conf"))
        described = [
            captions.of(scorer.results(image, side.predictions[image])) for side in (result.clean, result.attacked)
        ]
        path = self.folder.root / image_path(place, name)
        return examples.example(title, name, self.about.picture(image), path, described, zooms)

    def _elapsed(self) -> float:
        return time.perf_counter() - self.about.started + self.run.earlier_seconds

    def _report(
        self,
        rows: list[Row],
        shown: list[dict],
        place: PurePosixPath,
        attacking: float,
        audit: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        metric, headline = self.scorer.metric, self._headline(rows)
        # What all rows share is reported as it was really used: the floored budget, the attack's own step count.
        used = {key: rows[0][key] for key in ("attack", "eps", "steps", "target") if len({r[key] for r in rows}) == 1}
        doubts = [warning for row in rows for warning in row["warnings"]] + warnings.rising_curves(rows, metric)
        doubts = [text for model in audit["models"] for text in model["warnings"]] if audit else doubts
        report: dict[str, Any] = {
            "format": FORMAT,
            "task": self.scorer.task,
            "metric": metric,
            "images": rows[0]["images"],
            "settings": self.about.settings | used | {"out": str(self.folder.root)} | rows[headline]["victim_settings"],
            "versions": _versions(),
            "notes": list(dict.fromkeys([*self.about.notes, *self.scorer.bootstrap.notes])),
            "warnings": list(dict.fromkeys(doubts)),
            "headline": headline,
            **{key: rows[headline][key] for key in _HEADLINE_KEYS if key in rows[headline]},
            "seconds": {"attack": attacking, "total": self._elapsed()},
            "results": rows,
        }
        report |= {"audit": audit} if audit else {}
        if verdict := gate(report, self.about.fail_under, self.about.min_breaking_point):
            report["gate"] = verdict
        self.folder.write_json(place / examples.FILE, shown)
        self.folder.write(place / "report.html", page.render(report, shown))
        self.folder.write_json(place / "report.json", report, indent=1)
        return report


def _mean(records: list[Record], key: str) -> float | None:
    values = [record[key] for record in records if record.get(key) is not None]
    return fmean(values) if values else None


def _versions() -> dict[str, str]:
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    libraries = {
        name: str(getattr(sys.modules[name], "__version__", None) or metadata.version(name)) for name in loaded
    }
    return {"detattack": __version__, "python": platform.python_version(), **libraries}
