"""`vanishing` for DETR and its like, whose queries share a softmax with "no object".

Pressure on a query's class score only makes it change its class, so the pressure is on its objectness. A sure query
hardly responds in the last decoder layer, so the earlier layers are pressed too. The last object comes and goes from
step to step, so the search is longer, and an image is finished as soon as the model's own prediction is empty.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.loop import Objective, Perturbed, Stop
from detattack.core.pixels import to_pictures
from detattack.core.recipes import shrinking
from detattack.core.transforms import View
from detattack.detection.adapters.base import predictions
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate

# Chosen on DETR-R50 and COCO.
MOST_STEPS = 20
_SCHEDULE = shrinking(0.8, 0.1)
_VANISHED_OBJECTNESS = -3
"""The logit of 0.05, under which the pressure on a query fades."""


def suits(job: DetectionJob) -> bool:
    """Whether every attacked model has such queries, and the user has chosen neither classes nor a native loss."""
    chosen = job.settings.classes or job.settings.loss
    return not chosen and all(surrogate.detector.whole_frame.softmax_queries for surrogate in job.surrogates)


def _pressure(surrogate: Surrogate) -> Objective:
    """Its value is zero where no score reaches the threshold, but its gradient stays."""

    def loss(view: View) -> Tensor:
        head = surrogate.heads(view)[0]
        assert head.objectness is not None
        objectness = torch.cat([head.objectness, *head.earlier], 1)
        pressure = F.softplus(objectness - _VANISHED_OBJECTNESS).square().sum(1)
        return pressure - pressure.detach() * (head.logits.amax((1, 2)).sigmoid() < surrogate.settings.conf)

    return loss


def _when_empty(job: DetectionJob) -> Stop:
    """A zero loss is checked by a prediction, since the attack's own pass may be in bfloat16.

    An image that had no confident detection to begin with gets every step, since its low scores count in AP.
    """
    had_detections = torch.zeros(len(job.clean), dtype=torch.bool, device=job.clean.device)
    finished = torch.zeros_like(had_detections)

    def stop(images: Tensor, losses: Tensor) -> Tensor:
        had_detections.logical_or_(losses != 0)
        for row in (had_detections & (losses == 0) & ~finished).nonzero()[:, 0].tolist():
            found = (predictions(each.detector, to_pictures(each.shown(images[[row]])))[0] for each in job.surrogates)
            finished[row] = not any(len(each.confident(job.settings.conf)) for each in found)
        return finished

    return stop


def blind(job: DetectionJob) -> Perturbed:
    """Remove every detection, for a job that `suits`. Behind a defence or a random transform, every step is taken."""
    recipe = replace(job.recipe, steps=MOST_STEPS, schedule=_SCHEDULE)
    job = replace(job, recipe=recipe.overridden(job.settings.steps, job.settings.step_size))
    return job.descend(job.objective(_pressure), stop=None if recipe.transforms else _when_empty(job))
