"""OSFD, the published transfer attack that ours is compared with. No head runs: it distorts the backbone's features."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.devices import sent
from detattack.core.loop import Objective, Perturbed
from detattack.core.transforms import View
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate

# OSFD's published settings.
_AMPLIFICATION = 3
_DEGREES, _CENTRE_JITTER = 7, 10
"""The largest turn, and the most pixels by which its centre moves."""
_GROWTH_PER_BOX_SIDE, _MOST_GROWTH = 0.8, 1.1
_NOISE = 6 / 255


def _distortion(surrogate: Surrogate) -> Objective:
    """Move each stage's features away from a multiple of the clean ones: the strong ones fall, and the others rise."""
    with torch.no_grad():
        clean = [_AMPLIFICATION * stage for stage in surrogate.features(surrogate.clean_view)]

    def loss(view: View) -> Tensor:
        stages = zip(surrogate.features(view), clean)
        return -torch.stack([(now - view.rows(before)).square().mean((1, 2, 3)) for now, before in stages]).sum(0)

    return loss


def osfd(job: DetectionJob) -> Perturbed:
    """Object-aware significant feature distortion (Ding et al. 2024), reconstructed from its description."""
    whole = np.array([[0.0, 0.0, 1.0, 1.0]])
    boxes = [objects.boxes.cpu().numpy() for objects in job.surrogates[0].targets]
    pixel = 1 / np.array(job.surrogates[0].layout.size[::-1])

    def turn(own: np.ndarray, stream: np.random.Generator) -> np.ndarray:
        """About an object's centre or the image's, as an affine grid's matrix."""
        box = stream.choice(np.vstack([own, whole]))
        centre = box[:2] + box[2:] - 1 + 2 * pixel * stream.uniform(-_CENTRE_JITTER, _CENTRE_JITTER, 2)
        angle = math.radians(stream.uniform(-_DEGREES, _DEGREES))
        matrix = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        matrix *= pixel[:, None] / pixel  # the grid's axes both run from -1 to 1, whatever the picture's shape
        return np.column_stack([matrix, centre - matrix @ centre])

    def rescaling(own: np.ndarray, stream: np.random.Generator) -> np.ndarray:
        """Enlarging, padding at random to the largest size, and resizing back, as one such matrix."""
        box = stream.choice(own if len(own) else whole)
        largest = np.minimum(1 + _GROWTH_PER_BOX_SIDE * (box[2:] - box[:2]), _MOST_GROWTH)
        reach = largest / stream.uniform(1, largest)
        return np.column_stack([np.diag(reach), (reach - 1) * stream.uniform(-1, 1, 2)])

    def views(view: View) -> Iterator[View]:
        images = view.images
        for draw in (turn, rescaling):
            matrices = np.stack([draw(boxes[i], stream) for i, stream in zip(view.index, view.rng.streams)])
            grid = F.affine_grid(sent(matrices, images), list(images.shape), align_corners=False)
            images = F.grid_sample(images, grid, align_corners=False)
            yield view.showing(images)

    def noisy(view: View) -> Iterator[View]:
        yield view.showing((view.images + _NOISE * view.rng.normal(view.images)).clamp(0, 1))

    recipe = replace(job.recipe, transforms=(views, noisy, *job.recipe.transforms))
    return replace(job, recipe=recipe).descend(job.objective(_distortion))
