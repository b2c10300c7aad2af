"""The commands as functions. Every keyword is a command-line option, with underscores for hyphens."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detattack import resolving
from detattack.analysis.classification import ClassificationScorer
from detattack.analysis.detection import DetectionScorer
from detattack.analysis.scorer import Scorer
from detattack.analysis.worst_case import Analysis
from detattack.classification import zoo
from detattack.classification.attacks import DEFAULT as DEFAULT_FOR_CLASSIFIERS
from detattack.classification.classifier import Classifier
from detattack.classification.training import USUAL_BATCH, train
from detattack.data import demo as scenes
from detattack.data.chips import USUAL_SIDE
from detattack.detection.adapters import family
from detattack.detection.attacks import DEFAULT as DEFAULT_FOR_DETECTORS
from detattack.errors import GateFailed, InputError, refuse_existing
from detattack.hardening import run as hardening
from detattack.options import Options, documented
from detattack.reports.audit import AuditWriter, ImagesGone
from detattack.reports.gate import gate
from detattack.reports.report import About, ReportWriter
from detattack.reports.result import Report
from detattack.reports.stored import load_run
from detattack.runs.classification_task import ClassificationTask, read_chips
from detattack.runs.condition import SAVED, slug
from detattack.runs.detection_task import DetectionTask
from detattack.runs.folder import write_atomically
from detattack.runs.ladder import AuditPlanner
from detattack.runs.ranks import Ranks
from detattack.runs.run import run
from detattack.runtime import choose_device, cpu_threads
from detattack.settings import DataSettings, Model

_DEMO_SCENES = 24
_DEMO_AUDIT_SCENES = 12
"""An audit costs about a dozen runs, and the demo should end within a minute on two cores."""
_DEMO_NOTE = "The demo's scenes are synthetic and its detector is a toy: these figures say nothing about real models."


@documented("det")
def attack_detector(model: Any = None, data: str | Path | None = None, **options: Any) -> Report:
    """Attack a detector on a data set, write the run folder, and return the content of its report.json.

    `model` may also be a live model, a `Model`, a `Predictor` or a list of them. It is copied, and not changed.
    """
    return execute("det", Options.of("det", {"model": model, "data": data, **options}))


@documented("cls")
def attack_classifier(model: Any = None, data: str | Path | None = None, **options: Any) -> Report:
    """Attack a classifier on a data set, write the run folder, and return the content of its report.json.

    `model` may also be a `Classifier`, or an `nn.Module` that maps images in [0, 1] to logits. It is not changed.
    """
    return execute("cls", Options.of("cls", {"model": model, "data": data, **options}))


@documented("eval")
def evaluate(
    model: Any = None, data: str | Path | None = None, images: str | Path | None = None, **options: Any
) -> Report:
    """Score a detector or a classifier on the images that a run saved, and return the new report.json's content."""
    return execute("eval", Options.of("eval", {"model": model, "data": data, "images": images, **options}))


@documented("audit")
def audit(model: Any = None, data: str | Path | None = None, **options: Any) -> Report:
    """Measure how robust each model is, where it is weak, and whether another is better. No setting is needed.

    `model` is a detector or a classifier, in any form that their attacks take, or a list of them to compare. The result
    is the content of report.json, whose `audit` block has the breaking points.
    """
    return execute("audit", Options.of("audit", {"model": model, "data": data, **options}))


@documented("harden")
def harden(model: Any = None, data: str | Path | None = None, val: str | Path | None = None, **options: Any) -> Report:
    """Fine-tune a detector against an attack, write it as a checkpoint of its own framework, and audit the change.

    `model` is an ultralytics, YOLOv5 or mmdet model, and is not changed. The result is the audit's report, with a
    `hardening` block that names the new `checkpoint` and says whether anything was `gained`.
    """
    return execute("harden", Options.of("harden", {"model": model, "data": data, "val": val, **options}))


@documented("demo")
def demo(**options: Any) -> Report:
    """Attack the embedded detector on generated scenes, with no network, and return the content of report.json."""
    return execute("demo", Options.of("demo", options))


@documented("train-cls")
def train_classifier(data: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Train an architecture of the zoo on chips. Returns `out`, `classes`, `held_out_accuracy` and `seconds`."""
    return execute("train-cls", Options.of("train-cls", {"data": data, **options}))


def execute(command: str, options: Options) -> Any:
    """Carry out a command whose options are parsed already. The functions above and the command line both end here."""
    with cpu_threads(options.threads), torch.inference_mode(False):
        if command == "train-cls":
            return _train_classifier(options)
        if command == "harden":
            return _harden(options)
        if command != "demo":
            options.require("model", "data", *(["images"] if command == "eval" else []))
            return _run(command, options)
        with tempfile.TemporaryDirectory(prefix="detattack-demo-") as folder:
            usual = _DEMO_AUDIT_SCENES if options.audit else _DEMO_SCENES
            data = scenes.write_scenes(Path(folder), options.limit or usual)
            options = replace(options, model=(Model(str(scenes.DETECTOR)),), data=data)
            if not options.audit:
                return _run("det", replace(options, attack=options.attack or ("vanishing",)), is_demo=True)
            options = replace(options, audit=False)
            options.refuse_others("audit")
            return _run("audit", options, is_demo=True)


def _is_classifier(model: Model) -> bool:
    """A file says what it is. A live module is a classifier unless a detector's loader recognises it."""
    if isinstance(model.source, str):
        return zoo.names_classifier(model.source)
    return isinstance(model.source, Classifier) or (isinstance(model.source, torch.nn.Module) and not family(model))


def _run(command: str, options: Options, *, is_demo: bool = False) -> Report:
    started, ranks = time.perf_counter(), Ranks.from_environment()
    device, models = choose_device(options.device, ranks.local), resolving.built([*options.model, *options.victim])
    chips = command == "cls" or (command in ("eval", "audit") and _is_classifier(models[0]))
    if command in ("eval", "audit"):
        options.refuse_others("cls" if chips else "det", but=("images", "min_breaking_point", "keep_all"))
    else:
        usual = DEFAULT_FOR_CLASSIFIERS if chips else DEFAULT_FOR_DETECTORS
        options = replace(options, attack=options.attack or (usual,))
    task: ClassificationTask | DetectionTask
    scorers: dict[int, Scorer]
    if chips:
        settings = resolving.run_settings(options, resolving.classifier_models(options, models), chips=True)
        task = ClassificationTask(settings, device)
        scorer = ClassificationScorer([item.name for item in task.items], task.labels, task.classes)
        scorers, used = dict.fromkeys(task.victims, scorer), {victim: {"imgsz": task.crop} for victim in task.victims}
    else:
        if wrong := [model.source for model in models if isinstance(model.source, str) and _is_classifier(model)]:
            raise InputError(f"{wrong[0]}: is a classifier; attack it with `detattack cls`")
        settings = resolving.run_settings(options, resolving.detector_models(options, models), chips=False)
        task = DetectionTask(settings, device)
        scorers = {
            i: DetectionScorer(task.data, task.detectors[i].names, task.class_groups(i), settings.scoring, i)
            for i in task.victims
        }
        used = {i: json.loads(json.dumps(dict(task.detectors[i].settings), default=str)) for i in task.victims}
    task.notes += [_DEMO_NOTE] if is_demo else []
    name = "demo" if is_demo else command if command == "audit" else slug("+".join(options.attack) or SAVED)
    planner, writer = None, ReportWriter
    if command == "audit":
        task.settings = replace(task.settings, audit=True)
        ladders = AuditPlanner(task, lambda model, *images: scorers[model].figure(*images), shared=ranks.count > 1)
        planner, writer = ladders.conditions, AuditWriter
    about = About(
        image_names=[item.name for item in task.items],
        picture=task.picture,
        model_names=task.names,
        settings=options.plain(command) | {"device": str(device)},
        model_settings=used,
        notes=task.notes,
        started=started,
        fail_under=options.fail_under,
        min_breaking_point=options.min_breaking_point,
    )

    def finish(*, afresh: bool) -> Report:
        with run(task, ranks, name, planner, afresh=afresh) as finished:
            if ranks.count == 1 or not (finished.folder.root / "report.json").exists():  # one rank writes it for all
                writer(finished, Analysis(finished.ledger, scorers), about).write()
            return load_run(finished.folder.root)

    try:
        report = finish(afresh=False)
    except ImagesGone:
        report = finish(afresh=True)
    if (verdict := gate(report, options.fail_under, options.min_breaking_point)) and not verdict["passed"]:
        raise GateFailed(verdict["reason"], report)
    return report


def _harden(options: Options) -> Report:
    options.require("model", "data")
    settings, ranks = resolving.hardening_settings(options), Ranks.from_environment()
    if isinstance(settings.model.source, str) and _is_classifier(settings.model):
        raise InputError(f"{settings.model.source}: is a classifier, and harden takes detectors")

    def closing_audit(models: tuple[Model, ...], val: DataSettings, out: Path) -> Report:
        same = {name: getattr(val, name) for name in ("split", "image_root", "sample", "full_scale", "seed")}
        return _run(
            "audit", Options(model=models, data=val.path, out=out, device=options.device, quiet=options.quiet, **same)
        )

    return hardening.harden(settings, choose_device(options.device, ranks.local), ranks, closing_audit)


def _train_classifier(options: Options) -> dict[str, Any]:
    options.require("data")
    out = options.out or Path(f"{options.arch}.pt")
    refuse_existing(out)
    chips = read_chips(resolving.data_settings(options, chips=True)).cropped(options.imgsz or USUAL_SIDE)
    if len(chips.classes) < 2:
        raise InputError(f"{options.data}: has one class only ({chips.classes[0]}); a classifier needs two")
    scratch = out.with_name(f".{out.name}.part")
    write_atomically(scratch, [], scratch)  # fails now, not after the training, if `out` cannot be written
    started = time.perf_counter()
    trained = train(
        options.arch,
        torch.from_numpy(np.stack([chips.picture(item) for item in chips.items])).permute(0, 3, 1, 2),
        torch.tensor([chips.classes.index(label) for label in chips.labels]),
        len(chips.classes),
        epochs=options.epochs,
        batch=options.batch or USUAL_BATCH,
        seed=options.seed,
        device=choose_device(options.device),
        progress=not options.quiet,
    )
    content = zoo.serialise(trained.network, options.arch, chips.classes, trained.preprocessing)
    write_atomically(out, [content], scratch)
    seconds = time.perf_counter() - started
    return {"out": str(out), "classes": chips.classes, "held_out_accuracy": trained.accuracy, "seconds": seconds}
