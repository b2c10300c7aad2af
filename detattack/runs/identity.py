"""A run's identity in format 1: the content of `state/run.json`.

Every key and every hashed value is spelled out here, and must stay as it is, or stored runs would not resume. A new
setting may be added if it is left out at its default. Files count by their content, so a run may move with its data.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detattack.classification.zoo import STORED_PREPROCESSING
from detattack.data.annotations import Truth
from detattack.data.images import Item
from detattack.runs.classification_task import ClassificationTask
from detattack.runs.detection_task import DetectionTask
from detattack.runs.folder import FORMAT
from detattack.runs.task import Task

_MODEL_SETTINGS = {
    "imgsz": None,
    "iou": None,
    "max_det": None,
    "multi_label": False,
    "precision": "auto",
    "like_val": False,
    "head": None,
    "tile": None,
    "tile_overlap": None,
}
"""With the default at which each is left out."""


def digest(value: Any) -> str:
    """The hash of plain Python values."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def identity(task: Task, fitting: Sequence[Item], saved: Sequence[Item]) -> dict[str, Any]:
    """Everything about a run that can be named. What cannot, such as a model's code, `reuse` checks by trying it.

    Args:
        task: the run's models and data.
        fitting: the other images that its attacks are fitted on.
        saved: the attacked images that `eval` scores.
    """
    assert isinstance(task, DetectionTask | ClassificationTask)
    models, labels = _detection(task) if isinstance(task, DetectionTask) else _classification(task)
    found = {
        "format": FORMAT,
        "settings": _settings(task),
        "model": digest(models),
        "defence": digest([defence and "" for defence in task.defences]),
        "images": digest([(item.name, item.digest) for item in (*task.items, *fitting)]),
        "labels": digest(labels),
    }
    if saved:
        found["attacked images"] = digest([item.digest for item in saved])
    if isinstance(task, DetectionTask) and task.masks:
        found["masks"] = digest([item.digest for item in task.masks.items.values()])
    return found


def _settings(task: Task) -> dict[str, Any]:
    """By the options' names. One that has its default is left out."""
    run, data, attack = task.settings, task.settings.data, task.settings.attack
    with_defaults = {
        "surrogates": (run.surrogates, ("ensemble",)),
        "split": (data.split, None),
        "limit": (data.limit, None),
        "sample": (data.sample, None),
        "per_class": (data.per_class, None),
        "every": (data.every, None),
        "full_scale": (data.full_scale, None),
        "attack": (run.attacks, ()),
        "eps": (run.budgets, ()),
        "severity": (run.severities, ()),
        "audit": (run.audit, False),
        "norm": (attack.norm, "linf"),
        "steps": (attack.steps, None),
        "step_size": (attack.step_size, None),
        "target": (attack.target, None),
        "classes": (attack.classes, ()),
        "loss": (attack.loss, ()),
        "ground_truth": (attack.ground_truth, False),
        "masks": ("folder" if isinstance(attack.masks, Path) else attack.masks, None),
        "queries": (attack.queries, None),
        "energy": (attack.energy, None),
        "pixels": (attack.pixels, None),
        "conf": (attack.conf, 0.25),
        "imgsz": (data.crop, None),
        "protocol": (run.scoring.protocol, "coco"),
        "seed": (attack.seed, 0),
        "batch": (run.batch, None),
    }
    settings: dict[str, Any] = {name: value for name, (value, default) in with_defaults.items() if value != default}
    for name, default in _MODEL_SETTINGS.items():
        values = [getattr(model, name) for model in task.models]
        if given := {value for value in values if value is not None and value != default}:
            settings[name] = given.pop() if len(given) == 1 else values
    if any(pairs := [model.class_pairs for model in task.models]):
        settings["class_map"] = pairs
    return settings | {
        "device": task.device.type,
        "defence": [defence and defence.name for defence in task.defences],
        "victim": task.victims,
    }


def _truth(truth: Truth) -> str:
    arrays = truth.boxes, truth.labels, truth.crowd, truth.areas, truth.regions
    turned = [] if truth.oriented is None else [truth.oriented.tolist()]
    return digest([*(array.tolist() for array in arrays), truth.degenerate, *turned])


def _detection(task: DetectionTask) -> tuple[Any, Any]:
    folders = dict.fromkeys(Path(model.model_code) for model in task.models if model.model_code)
    code = [source.read_bytes() for folder in folders for source in sorted(folder.glob("models/**/*.py"))]
    models = [(detector.digest, detector.names, dict(detector.settings)) for detector in task.detectors]
    data = task.data
    return (code, models), (
        [_truth(truth) for truth in data.truths or []],
        data.classes,
        data.class_ids,
        data.image_ids,
    )


def _classification(task: ClassificationTask) -> tuple[Any, Any]:
    models = []
    for model in task.classifiers:
        steps = model.preprocessing
        described = {name: getattr(steps, name) for name in STORED_PREPROCESSING}
        mode = {} if steps.crop_mode == "center" else {"crop_mode": steps.crop_mode}
        models.append((model.digest, model.classes, described | mode))
    return models, (task.labels.tolist(), task.classes)
