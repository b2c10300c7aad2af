"""Adversarial training for the ultralytics trainer."""

from typing import Any

import torch
from torchvision.ops import box_convert

from detattack.attacker import Hardening
from detattack.core.modules import borrowed
from detattack.core.pixels import whole_levels
from detattack.detection.adapters import ultralytics_import  # noqa: F401  (before anything imports ultralytics)
from detattack.detection.adapters.anchor_free import AnchorFreeDetector
from detattack.detection.adapters.base import Inference
from detattack.errors import InputError

# isort: split
from ultralytics.models.yolo.detect import DetectionTrainer


def adversarial_trainer(ratio: float = 0.5, **options: Any) -> type:
    """A trainer class for `YOLO.train(trainer=...)` that attacks a share (`ratio`) of each training batch.

    The keywords and defaults are those of `AdversarialTrainingHook`.
    """
    hardening = Hardening(ratio, options)

    class AdversarialTrainer(DetectionTrainer):
        _batches_seen = 0

        def train(self) -> None:
            if getattr(self, "ddp", False):
                raise InputError(
                    "for several GPUs start this script with torchrun: ultralytics' own launcher drops the attack"
                )
            super().train()

        def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
            batch = super().preprocess_batch(batch)
            images = batch["img"]
            model: Any = getattr(self.model, "module", self.model)
            self._batches_seen += 1
            if not (rows := hardening.pick(len(images), self._batches_seen)):
                return batch
            detector = AnchorFreeDetector(
                model.model, list(model.names.values()), vars(self.args), Inference(), shared=True
            )
            hardening.chosen.check(detector)
            boxes = box_convert(batch["bboxes"], "cxcywh", "xyxy") * images.new_tensor(images.shape[:1:-1] * 2)
            objects = torch.cat([boxes, torch.ones_like(batch["cls"]), batch["cls"]], 1)
            clean = whole_levels(images[rows])
            unpadded = ((clean * 255).round() != 114).any(1, keepdim=True)  # ultralytics pads with this grey
            names = [(self._batches_seen, i) for i in rows]
            with borrowed(model), torch.autocast(images.device.type, enabled=False):
                attacked, _ = hardening.chosen.on_inputs(
                    detector, clean, [objects[batch["batch_idx"] == i] for i in rows], unpadded, names
                )
            images[rows] += attacked - clean
            return batch

    return AdversarialTrainer
