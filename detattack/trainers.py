"""Adversarial training for the ultralytics trainer."""

import os
from typing import Any

import torch
from torchvision.ops import box_convert

from detattack.core.boxes import Detections, extent
from detattack.core.modules import borrowed
from detattack.core.pixels import to_pictures, to_tensor
from detattack.detection.adapters.base import YOLO_GREY
from detattack.detection.adapters.yolo.loading import adapt_in_training
from detattack.errors import InputError
from detattack.in_loop import Hardening
from detattack.options import documented

# isort: split
from ultralytics.models.yolo.detect import DetectionTrainer


@documented("training")
def adversarial_trainer(ratio: float = 0.5, **options: Any) -> type:
    """A trainer class for `YOLO.train(trainer=...)` that attacks a share (`ratio`) of each training batch.

    The defaults here are eps=2/255 and steps=2.
    """
    hardening = Hardening(ratio, **options)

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
            images, rank = batch["img"], int(os.environ.get("RANK", 0))
            model: Any = getattr(self.model, "module", self.model)
            self._batches_seen += 1
            boxes = box_convert(batch["bboxes"], "cxcywh", "xyxy") * images.new_tensor(extent(images.shape[2:]))
            labels = Detections(boxes, torch.ones(len(boxes)), batch["cls"].flatten())
            objects = [labels[batch["batch_idx"].cpu().numpy() == i] for i in range(len(images))]
            pictures = to_pictures(images)
            masks = [(picture != round(YOLO_GREY * 255)).any(2) for picture in pictures]
            with borrowed(model), torch.autocast(images.device.type, enabled=False):
                detector = adapt_in_training(model, vars(self.args))
                shown = hardening.harden(detector, pictures, objects, masks, self._batches_seen, rank)
            images += to_tensor(shown, images.device) - to_tensor(pictures, images.device)
            return batch

    return AdversarialTrainer
