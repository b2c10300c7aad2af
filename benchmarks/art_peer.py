"""The peer: ART's PGD on an ultralytics model, at network size, on every core or on a GPU."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.analysis.matching import ScoredClass
from detattack.analysis.precision import Matches
from detattack.core.boxes import Detections
from detattack.core.pixels import resize, to_tensor
from detattack.data.class_names import pair_up
from detattack.data.detection_sets import load_detection_set
from detattack.data.images import read_picture
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import Detector, predictions
from detattack.detection.adapters.yolo.compat import tasks
from detattack.settings import Model

CPU = torch.device("cpu")
BATCHES = {"cpu": (1, 4), "cuda": (8, 32)}
"""The peer is given whichever is faster."""


class Peer:
    """ART on the checkpoint `weights` and the labelled `data`, whose images must share one aspect ratio."""

    def __init__(self, weights: Path, data: Path, device: torch.device = CPU) -> None:
        from art.estimators.object_detection import PyTorchYolo

        threads = torch.get_num_threads()
        model = tasks.load_checkpoint(str(weights), device=device)[0]
        native_loss = model.loss

        def loss(batch: dict[str, Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            total, parts = native_loss(batch)
            return total, list(parts.values())  # ART indexes what ultralytics 8.4 returns as a dict

        model.loss = loss
        self.weights, self.data, self.device = weights, load_detection_set(data), device
        detector = load_detector(weights, device)
        assert isinstance(detector, Detector)
        self.layouts = [detector.layout(item.size) for item in self.data.items]
        if len({layout.padded for layout in self.layouts}) > 1:
            raise SystemExit(f"{data}: ART takes inputs of one size, so give images of one aspect ratio")
        self.estimator = PyTorchYolo(
            model,
            input_shape=(3, *self.layouts[0].padded),
            clip_values=(0, 1),
            attack_losses=("loss_total",),
            device_type="cpu" if device == CPU else "gpu",
            is_ultralytics=True,
            model_name="yolov5nu",
        )
        torch.set_num_threads(threads)
        inputs, self.labels = [], []
        for item, layout in zip(self.data.items, self.layouts):
            picture = read_picture(item.path)
            inputs.append(layout.place(to_tensor([resize(picture, layout.size)])))
            rows = torch.from_numpy(predictions(detector, [picture])[0].rows())
            rows = rows[rows[:, 4] >= 0.25]
            boxes = layout.to_network(rows[:, :4] / torch.tensor(item.size[::-1] * 2))
            self.labels.append(
                {"boxes": boxes.numpy(), "labels": rows[:, 5].long().numpy(), "scores": rows[:, 4].numpy()}
            )
        self.inputs = torch.cat(inputs).contiguous().numpy()
        batches = BATCHES[device.type]
        self.batch = min(batches, key=lambda n: min(self._generate(1 / 255, 2, n, max(batches))[1] for _ in range(2)))

    def _generate(self, eps: float, steps: int, batch: int, count: int | None = None) -> tuple[np.ndarray, float]:
        from art.attacks.evasion import ProjectedGradientDescent

        attack = ProjectedGradientDescent(
            self.estimator,
            eps=eps,
            eps_step=eps / 4,
            max_iter=steps,
            num_random_init=0,
            batch_size=batch,
            verbose=False,
        )
        start = time.perf_counter()
        images = attack.generate(self.inputs[:count], self.labels[:count])
        return images, time.perf_counter() - start

    def attack(self, levels: int) -> tuple[np.ndarray, float]:
        """Ten steps: the images in 8 bits, and the seconds that `generate` took."""
        images, spent = self._generate(levels / 255, 10, self.batch)
        return (images * 255).round().astype(np.uint8).transpose(0, 2, 3, 1), spent

    def score(self, images: np.ndarray, max_det: int = 500) -> dict[str, Any]:
        """At network size, with the attacked padding left in, which favours the peer."""
        detector = load_detector(Model(self.weights, max_det=max_det), self.device)
        found = []
        for image, item, layout in zip(images, self.data.items, self.layouts):
            rows = torch.from_numpy(predictions(detector, [np.ascontiguousarray(image)])[0].rows())
            rows[:, :4] = layout.to_fractions(rows[:, :4]).clamp(0, 1) * torch.tensor(item.size[::-1] * 2)
            found.append(Detections.of(rows))
        classes = [ScoredClass(str(pair), *pair) for pair in pair_up(detector.names, self.data.classes, ())]
        return Matches.of(found, self.data.truths or [], classes).figures()
