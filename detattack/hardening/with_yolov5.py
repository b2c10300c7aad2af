"""Hardening an anchor-based YOLOv5. Its repository is no library, so the loop is ours, on the adapter's loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from detattack.core.boxes import Objects
from detattack.core.modules import borrowed
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Detector, Layout
from detattack.detection.adapters.yolo.loading import adapt_anchors_in_training
from detattack.hardening import yolos
from detattack.hardening.course import Course
from detattack.hardening.examples import Example
from detattack.hardening.teacher import Teacher
from detattack.in_loop import Hardening


class _Loss(nn.Module):
    """The network with its loss as one module, which is what several ranks need to share its gradient."""

    def __init__(self, network: nn.Module, detector: Detector, teacher: Teacher) -> None:
        super().__init__()
        self.network, self._detector, self._teacher = network, detector, teacher

    def forward(self, inputs: Tensor, examples: Sequence[Example]) -> Tensor:
        size = inputs.shape[2], inputs.shape[3]
        layout = Layout(size, size)
        targets = [
            Objects.as_fractions(each.objects, size, inputs.device).mapped(layout.to_network) for each in examples
        ]
        parts = self._detector.losses(inputs, layout, targets, Randomness.seeded(0, range(len(inputs))))
        loss = torch.stack(list(parts.values())).sum()
        return loss + self._teacher.penalty(loss)


def train(course: Course) -> None:
    """Run the epochs that are left of a `course`."""
    settings, device, stored = course.settings, course.device, yolos.source(course.settings.model)
    network = stored.network.to(device, torch.float32).eval()
    with borrowed(network):
        detector = adapt_anchors_in_training(stored, settings.model)
    teacher, attack = yolos.set_up(stored, device, settings.distil), Hardening(**course.attack_options)
    optimiser, loader = course.begin(network), course.loader(list)
    loss = course.in_parallel(_Loss(network, detector, teacher), nn.parallel.DistributedDataParallel)
    for epoch in range(course.done, settings.epochs):
        loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
        for step, examples in enumerate(loader, course.step):
            pictures, objects = [each.picture for each in examples], [each.objects for each in examples]
            teacher.look_at(to_tensor(pictures, device))
            with borrowed(network):
                everywhere = [np.ones(picture.shape[:2], bool) for picture in pictures]
                attacked = attack.harden(detector, pictures, objects, everywhere, step, course.ranks.rank)
            optimiser.zero_grad()
            loss(to_tensor(attacked, device), examples).backward()
            optimiser.step()
        course.end_epoch()
