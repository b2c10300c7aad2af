"""Hardening through the ultralytics trainer."""

import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detattack.core.boxes import extent
from detattack.hardening import yolos
from detattack.hardening.course import Course
from detattack.hardening.examples import Example
from detattack.runtime import cpu_threads
from detattack.trainers import adversarial_trainer

# isort: split
from ultralytics.engine import trainer as engine

_LOSS_SETTINGS = ("box", "cls", "dfl")
"""The weights of the loss's parts, which stay as the model was trained."""
_LEFT_TO_US = {"val": True, "save": False, "plots": False, "warmup_epochs": 0, "close_mosaic": 0, "patience": 0}
"""The course scores, stores and schedules, and its examples have no mosaics."""
_PLAIN = {"amp": False, "deterministic": False, "channels_last": False}
"""Mixed precision is tried on a model that ultralytics downloads, and would round a grey level away."""


def collate(examples: Sequence[Example]) -> dict[str, Any]:
    """Some `examples` as a batch of the kind that ultralytics' own data sets make."""
    images = torch.stack([torch.from_numpy(example.picture) for example in examples]).permute(0, 3, 1, 2)
    corners = torch.cat([torch.from_numpy(example.objects.boxes) for example in examples])
    return {
        "img": images,
        "bboxes": box_convert(corners, "xyxy", "cxcywh") / torch.tensor(extent((images.shape[2], images.shape[3]))),
        "cls": torch.cat([torch.from_numpy(example.objects.labels) for example in examples]).float()[:, None],
        "batch_idx": torch.cat([torch.full((len(each.objects),), float(row)) for row, each in enumerate(examples)]),
    }


def _trainer_class(course: Course, stored: Any) -> type:
    network, teacher = stored.network, yolos.set_up(stored, course.device, course.settings.distil)
    network.criterion = None  # a checkpoint may hold the inert record of an old one

    def add_penalty(model: nn.Module, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return output[0].sum() + teacher.penalty(output[0].sum()), output[1]

    network.register_forward_hook(add_penalty)

    class Trainer(adversarial_trainer(**course.attack_options)):  # type: ignore[misc]
        optimizer: Any
        train_loader: Any

        def get_dataset(self) -> dict[str, Any]:
            count = network.model[-1].nc  # which exceeds the names of some `single_cls` models
            return {"names": {label: str(label) for label in range(count)}, "nc": count}

        def _setup_train(self) -> None:
            self.model, self.device, self.world_size = network, course.device, 1
            super()._setup_train()
            self.model = course.in_parallel(network, nn.parallel.DistributedDataParallel)
            self.ema.enabled, self.world_size, self._batches_seen = False, course.ranks.count, course.step

        def _setup_ddp(self) -> None:
            """The process group is there already."""

        def _build_train_pipeline(self) -> None:
            if self.optimizer is not None:  # ultralytics comes here again to halve a batch that did not fit
                raise MemoryError
            self.train_loader = self.test_loader = course.loader(collate)
            self.optimizer, self.accumulate = course.begin(network), 1
            self._setup_scheduler()

        def resume_training(self, ckpt: Any) -> None:
            self.start_epoch = course.done
            network.criterion = network.init_criterion()
            for _ in range(course.done if hasattr(network.criterion, "update") else 0):
                network.criterion.update()  # which shifts the weight between a model's two heads

        def _model_train(self) -> None:
            super()._model_train()
            self.train_loader.sampler.set_epoch(self.epoch)

        def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
            teacher.look_at(batch["img"].to(self.device) / 255)
            batch = super().preprocess_batch(batch)
            return batch | {"img": yolos.fed(stored, batch["img"])}

        def validate(self) -> tuple[dict[str, float], float]:
            course.end_epoch()
            return {}, 0.0

        def save_model(self) -> bool:
            return False

        def final_eval(self) -> None:
            """The closing audit takes its place."""

    return Trainer


def train(course: Course) -> None:
    """Run the epochs that are left of a `course`."""
    stored = yolos.source(course.settings.model)
    own = {name: stored.training[name] for name in _LOSS_SETTINGS if name in stored.training}
    own |= {"epochs": course.settings.epochs, "batch": course.batch * course.ranks.count, "seed": course.settings.seed}
    own |= {"device": str(course.device), "imgsz": course.detector.settings["imgsz"], "model": "hardened.pt"}
    with (
        tempfile.TemporaryDirectory(prefix="detattack-") as scratch,
        # Its integrations send analytics, and report to whichever experiment trackers are installed.
        mock.patch.object(engine.callbacks, "add_integration_callbacks"),
        mock.patch.object(engine.LOGGER, "disabled", True),
        mock.patch.object(engine, "TQDM", partial(engine.TQDM, disable=True)),
    ):
        with cpu_threads(torch.get_num_threads()):  # choosing the device changes them
            trainer = _trainer_class(course, stored)(overrides=own | _LEFT_TO_US | _PLAIN | {"save_dir": scratch})
        trainer.train()
