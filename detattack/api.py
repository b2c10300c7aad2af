"""The Python face. Every keyword is a command-line option, with underscores for hyphens."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detattack.classification import zoo
from detattack.classification.attacks import DEFAULT as DEFAULT_FOR_CLASSIFIERS
from detattack.classification.training import train
from detattack.data import demo as scenes
from detattack.data.chips import USUAL_SIDE, load_chips
from detattack.detection.attacks import DEFAULT as DEFAULT_FOR_DETECTORS
from detattack.errors import InputError
from detattack.options import Options
from detattack.runs.classification_task import ClassificationTask
from detattack.runs.detection_task import DetectionTask
from detattack.runs.folder import default_root, write_atomically
from detattack.runs.ranks import Ranks
from detattack.runs.run import run
from detattack.runtime import choose_device, cpu_threads

Report = dict[str, Any]


def _run(kind: type[DetectionTask | ClassificationTask], options: Options, notes: tuple[str, ...] = ()) -> Report:
    options.require("model", "data")
    started, ranks = time.perf_counter(), Ranks.from_environment()
    with cpu_threads(options.threads), torch.inference_mode(False):
        task = kind(options, choose_device(options.device, ranks.local))
        task.notes += notes
        return run(task, ranks, started)


def _options(command: str, given: Mapping[str, Any], attack: str) -> Options:
    options = Options.of(command, given)
    return replace(options, attack=options.attack or (attack,))


def attack_detector(model: Any = None, data: str | Path | None = None, **options: Any) -> Report:
    """Attack a detector on a data set, write the run folder, and return the content of its report.json.

    `model` is a checkpoint, a `YOLO` object, a YOLOv5 module or an mmdet model, or a list of them. It is not changed.
    """
    checked = _options("det", {"model": model, "data": data, **options}, DEFAULT_FOR_DETECTORS)
    for source in (*checked.model, *checked.victim):
        if isinstance(source, str) and zoo.is_classifier(source):
            raise InputError(f"{source}: is a classifier; attack it with `detattack cls`")
    return _run(DetectionTask, checked)


def attack_classifier(model: Any = None, data: str | Path | None = None, **options: Any) -> Report:
    """The same for a classifier: a checkpoint, a `timm/` name, a `Classifier`, or an `nn.Module` on [0, 1] images."""
    return _run(ClassificationTask, _options("cls", {"model": model, "data": data, **options}, DEFAULT_FOR_CLASSIFIERS))


def evaluate(
    model: Any = None, data: str | Path | None = None, images: str | Path | None = None, **options: Any
) -> Report:
    """Score any model, of either kind, on the images that a run saved."""
    checked = Options.of("eval", {"model": model, "data": data, "images": images, **options})
    checked.require("model", "data", "images")
    command = "cls" if zoo.is_classifier(checked.model[0]) else "det"
    Options.of(command, options)  # refuses the other kind's options
    return _run(ClassificationTask if command == "cls" else DetectionTask, checked)


def demo(**options: Any) -> Report:
    """Attack the embedded detector on generated scenes, with no network."""
    checked = _options("demo", options, "vanishing")
    note = "The demo's scenes are synthetic and its detector is a toy: these figures say nothing about real models."
    out = checked.out or default_root("demo", {name: str(value) for name, value in options.items()})
    with tempfile.TemporaryDirectory(prefix="detattack-demo-") as folder:
        data = scenes.write_scenes(Path(folder), checked.limit or 24)
        return _run(DetectionTask, replace(checked, model=(str(scenes.DETECTOR),), data=data, out=out), (note,))


def train_classifier(data: str | Path | None = None, **options: Any) -> Report:
    """Train an architecture of the zoo on chips and write its checkpoint. Returns its path and held-out accuracy."""
    checked = Options.of("train-cls", {"data": data, **options})
    checked.require("data")
    assert checked.data is not None
    out = checked.out or Path(f"{checked.arch}.pt")
    if out.exists():
        raise InputError(f"{out}: exists already; choose another --out or remove it")
    chips = load_chips(checked.data, split=checked.split, per_class=checked.per_class, seed=checked.seed)
    chips = chips.cropped(checked.imgsz or USUAL_SIDE)
    if len(chips.classes) < 2:
        raise InputError(f"{checked.data}: has one class only ({chips.classes[0]}); a classifier needs two")
    scratch = out.with_name(f".{out.name}.part")
    write_atomically(scratch, [], scratch)  # fails now, not after the training, if `out` cannot be written
    started = time.perf_counter()
    with cpu_threads(checked.threads):
        trained = train(
            checked.arch,
            torch.from_numpy(np.stack([chips.picture(item) for item in chips.items])).permute(0, 3, 1, 2),
            torch.tensor([chips.classes.index(label) for label in chips.labels]),
            len(chips.classes),
            epochs=checked.epochs,
            batch=checked.batch or 32,
            seed=checked.seed,
            device=choose_device(checked.device),
            progress=not checked.quiet,
        )
    write_atomically(out, [zoo.serialise(trained.network, checked.arch, chips.classes, trained.preprocessing)], scratch)
    return {
        "out": str(out),
        "classes": chips.classes,
        "held_out_accuracy": trained.accuracy,
        "seconds": time.perf_counter() - started,
    }
