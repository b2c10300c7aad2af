"""The one way from a plan, detectors and a batch to attacked pixels, for runs, `Attacker`, hooks and trainers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import Capability, Plan, Weights
from detattack.core.boxes import Detections
from detattack.core.budgets import Linf
from detattack.core.loop import gradients_on
from detattack.core.pixels import Picture, Size
from detattack.core.transforms import Partners
from detattack.detection import defended
from detattack.detection.adapters.base import Detector, Layout, Predictor
from detattack.detection.canvas import Canvas, SampledCanvas, choose_canvas
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate
from detattack.detection.targets import attacked_labels, target_label, target_name
from detattack.errors import InputError

OBJECTS, BACKGROUND = "objects", "background"
"""Masks that come from the attack's targets: inside their boxes, or outside them."""
_LARGEST_FLOAT32_FRAME = 16_000_000
"""In pixels. A larger tiled frame is searched in float16, which holds an eighth of a grey level in half the memory."""


@dataclass(kw_only=True)
class Batch:
    """Pictures of one size to attack.

    Args:
        pictures: (height, width, 3) uint8 RGB arrays.
        names: one for each picture. With the seed, it decides the picture's random draws.
        resized: whether a framework has resized and padded the pictures already, so that they are the network's input.
        masks: for each picture, (height, width) and true where pixels may change.
        objects: returns, for the model at a position, what to aim at in each picture. By default it is the model's
            own clean detections.
        predicted: whether `objects` are those clean detections too, from a store, and may be left uncalled.
        partners: returns, for a canvas of a size, a way to draw other images of the data set.
        start: the same pictures as an attack with a smaller budget left them, for this one to go on from.
    """

    pictures: Sequence[Picture]
    names: Sequence[object]
    resized: bool = False
    masks: Sequence[np.ndarray] | None = None
    objects: Callable[[int], Sequence[Detections]] | None = None
    predicted: bool = False
    partners: Callable[[Size], Partners] | None = None
    start: Sequence[Picture] | None = None

    @property
    def size(self) -> Size:
        """The pictures' height and width."""
        return self.pictures[0].shape[0], self.pictures[0].shape[1]


def missing_capability(plan: Plan, model: Predictor) -> Capability | None:
    """The first thing that the attack needs and `model` does not give, if there is one."""
    by_parts = [Capability.LOSSES] if plan.settings.loss and "loss" in plan.attack.reads else []
    return next((need for need in (*plan.attack.needs, *by_parts) if need not in model.capabilities), None)


def check(plan: Plan, model: Predictor, name: str = "this model") -> None:
    """Refuse an attack that cannot work on a model, before any long work.

    Args:
        plan: the attack.
        model: one of the models that it would be made on.
        name: what the error calls the model.
    """
    settings = plan.settings
    if missing := missing_capability(plan, model):
        advice = "" if model.capabilities else "; it can only predict, so attack another model and make it the --victim"
        raise InputError(f"{plan.name} needs {missing.value}, which {name} does not give{advice}")
    attacked_labels(settings.classes, model.names)
    target_label(target_name(plan), model.names)
    if plan.attack.goal == "mislabel" and len(model.names) < 2:
        raise InputError(f"{plan.name} needs a model with at least two classes")
    if isinstance(model, Detector) and settings.loss and "loss" in plan.attack.reads:
        if absent := [part for part in settings.loss if part not in model.loss_parts]:
            raise InputError(f"--loss {absent[0]}: the loss of {name} has only {' and '.join(model.loss_parts)}")
        if plan.attack.goal == "vanishing" and set(settings.loss) == {"box"}:
            raise InputError(f"{plan.name} aims at no objects, so it has no box loss; choose another --loss")


def has_targets(plan: Plan, model: Predictor, found: Detections) -> bool:
    """Whether the attack has anything to aim at among one image's clean detections or labels."""
    return len(_targets(plan, model, found)) > 0


def _targets(plan: Plan, model: Predictor, found: Detections) -> Detections:
    wanted = np.isin(found.labels, attacked_labels(plan.settings.classes, model.names))
    return found[wanted].confident(plan.settings.conf)


@gradients_on()
def perturb(
    plan: Plan, models: Sequence[Predictor], batch: Batch, fitted: Weights | None = None
) -> tuple[list[Picture], list[dict[str, Any]]]:
    """Attack a batch. The result is checked against the budget and the masks on its way out.

    Args:
        plan: the attack, which `check` has passed for each model.
        models: one model, or an ensemble.
        batch: the pictures.
        fitted: what the attack's `fit` returned, if it has one.

    Returns:
        The attacked pictures, and a record of notes for each.
    """
    if batch.masks is None and plan.settings.masks is None and (filtered := plan.filtered(batch.pictures, batch.names)):
        return filtered, [{"idle": False} for _ in filtered]
    job, canvas = make_job(plan, models, batch)
    job.fitted = fitted or {}
    result = plan.run(job, batch.names)
    return canvas.restored(result.images), result.records()


def make_job(plan: Plan, models: Sequence[Predictor], batch: Batch) -> tuple[DetectionJob, Canvas]:
    """The job that `perturb` runs, and its canvas. Fitting draws its jobs from here too."""
    layouts = [_layout(model, batch) for model in models]
    masked = batch.masks is not None or plan.settings.masks is not None
    # A defence sees the original pixels, and noise of a given energy is spread over all of them.
    spread = not plan.attack.needs and not isinstance(plan.budget, Linf)
    tiled = any(isinstance(model, Detector) and model.tiles(batch.size) for model in models)
    if tiled or masked or spread or plan.attack.native_size or plan.defence:
        plain = isinstance(plan.budget, Linf) and plan.attack.needs and plan.recipe.is_plain and not plan.attack.fit
        halved = tiled and plain and len(models) == 1 and math.prod(batch.size) > _LARGEST_FLOAT32_FRAME
        canvas = Canvas(batch.pictures, models[0].device, torch.float16 if halved else torch.float32)
    else:
        canvas = choose_canvas(batch.pictures, layouts, plan.budget, models[0].device)
    fields = plan.job_fields(canvas.clean, batch.names, batch.pictures[0].size)

    @cache
    def find(position: int) -> Sequence[Detections]:
        if batch.objects:
            return batch.objects(position)
        return defended.predict(models[position], batch.pictures, plan.defence, plan.settings.seed, batch.names)

    surrogates = [
        Surrogate(
            detector=model,
            layout=layout,
            size=batch.size,
            clean=canvas.clean,
            find=partial(find, position),
            settings=plan.settings,
            rng=fields["rng"],
            shown=canvas.shown,
            sees_itself=(batch.predicted or not batch.objects) and not tiled,
        )
        for position, (model, layout) in enumerate(zip(models, layouts))
        if isinstance(model, Detector)
    ]
    job = DetectionJob(
        **fields,
        surrogates=surrogates,
        sampled=canvas if isinstance(canvas, SampledCanvas) else None,
        start=canvas.holding(batch.start) if batch.start else None,
        mask=_mask(plan, models[0], batch, partial(find, 0)) if masked else None,
        partners=batch.partners((canvas.clean.shape[2], canvas.clean.shape[3])) if batch.partners else None,
    )
    return job, canvas


def _layout(model: Predictor, batch: Batch) -> Layout:
    if isinstance(model, Detector) and not batch.resized:
        return model.layout(batch.size)
    return Layout(batch.size, batch.size)


def _mask(plan: Plan, model: Predictor, batch: Batch, find: Callable[[], Sequence[Detections]]) -> Tensor:
    masks = np.ones((len(batch.pictures), *batch.size), bool) if batch.masks is None else np.stack(batch.masks) != 0
    if plan.settings.masks in (OBJECTS, BACKGROUND):
        for mask, found in zip(masks, find()):
            inside = _targets(plan, model, found).painted(batch.size)
            mask &= inside if plan.settings.masks == OBJECTS else ~inside
    return torch.from_numpy(masks)[:, None].to(model.device)
