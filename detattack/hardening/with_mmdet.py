"""Hardening through mmengine's runner and our training hook."""

import io
import multiprocessing
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor, nn

from detattack.core.modules import frozen_copy
from detattack.detection.adapters.mmdet import checkpoints, configs
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.errors import InputError
from detattack.hardening.course import Course
from detattack.hardening.examples import Example
from detattack.hardening.optimiser import keep_statistics
from detattack.hardening.teacher import Teacher
from detattack.hooks import AdversarialTrainingHook
from detattack.settings import Model

# isort: split
from mmdet.structures import DetDataSample
from mmengine import DefaultScope
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmengine.structures import InstanceData

_LEFT_TO_US = dict.fromkeys(("timer", "logger", "param_scheduler", "checkpoint"))
"""The runner's default hooks whose work the course does."""
_OF_THE_MODEL = ("dataset_meta", "CLASSES", "cfg", "config")
"""The entries of a checkpoint's `meta` that stay true. The others describe the training that made it."""


def save_live(model: Model, folder: Path) -> Model:
    """A live `model` as one whose source is a checkpoint in `folder`, with a config file."""
    live, path, config = model.source, folder / "original.pth", model.config or folder / "config.py"
    if not model.config:
        if not hasattr(live, "cfg"):
            raise InputError("a live mmdet model needs its config: set `model.cfg`, or pass config=")
        live.cfg.dump(config)
    torch.save({"meta": {"dataset_meta": getattr(live, "dataset_meta", {})}, "state_dict": live.state_dict()}, path)
    return replace(model, source=str(path), config=config)


def serialise(model: Model, weights: Mapping[str, Tensor], record: dict[str, Any]) -> bytes:
    """A checkpoint that fits a model's config, with other weights.

    Args:
        model: the original.
        weights: the new state dict.
        record: how it was made. It goes under the key `detattack` of `meta`.
    """
    meta = checkpoints.load_from_local(model.source).get("meta") or {}
    kept = {key: meta[key] for key in _OF_THE_MODEL if key in meta}
    torch.save({"meta": kept | {"detattack": record}, "state_dict": weights}, content := io.BytesIO())
    return content.getvalue()


def _collate(scale: PipelineScale, examples: Sequence[Example]) -> dict[str, Any]:
    """A batch as a training pipeline makes it."""
    inputs, samples = [], []
    for example in examples:
        size, objects = example.picture.shape[:2], example.objects
        sample = DetDataSample(metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)})
        sample.gt_instances = InstanceData(
            bboxes=torch.from_numpy(objects.boxes), labels=torch.from_numpy(objects.labels)
        )
        inputs.append(scale.from_levels(torch.from_numpy(example.picture).permute(2, 0, 1).float()).contiguous())
        samples.append(sample)
    return {"inputs": inputs, "data_samples": samples}


class _CourseHook(AdversarialTrainingHook):
    """The training hook, on the examples of a `course`, which stand for the output of the test `pipeline`."""

    def __init__(self, course: Course, pipeline: Any, teacher: Teacher) -> None:
        super().__init__(**course.attack_options)
        self._course, self._test_pipeline, self._teacher = course, pipeline, teacher

    def _about_data(self, runner: Runner) -> tuple[Any, Any]:
        return self._course.detector.names, self._test_pipeline

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._teacher.look_at(data_batch)
        super().before_train_iter(runner, batch_idx, data_batch)

    def after_train_epoch(self, runner: Runner) -> None:
        self._course.end_epoch()


def _set_up(network: Any, distil: float) -> Teacher:
    """Make a network ready for training, in place, and return the teacher that watches it."""
    original = frozen_copy(network, next(network.parameters()).device)
    teacher = Teacher(lambda batch: original.extract_feat(original.data_preprocessor(batch, False)["inputs"]), distil)
    last = network.neck if network.with_neck else network.backbone
    last.register_forward_hook(lambda module, inputs, maps: teacher.watch(maps))

    def add_penalty(model: nn.Module, inputs: Any, losses: dict[str, Any]) -> dict[str, Any]:
        return losses | {"loss_distil": teacher.penalty(network.parse_losses(losses)[0])}

    network.register_forward_hook(add_penalty)
    network.data_preprocessor.batch_augments = None  # they would resize the pictures after the attack
    keep_statistics(network)
    for module in network.backbone.modules():
        if hasattr(module, "frozen_stages"):  # most configs freeze the first layers, which matter most here
            module.frozen_stages = -1
    network.backbone.requires_grad_(True)
    return teacher


def _refuse_more_than_boxes(network: Any, course: Course) -> None:
    name = type(network).__name__
    if any(getattr(module, "mask_head", None) is not None for module in network.modules()):
        raise InputError(f"{name} also predicts masks, and harden trains boxes only, which would spoil them")
    if not course.detector.loss_parts or not hasattr(network, "backbone"):
        raise InputError(
            f"{name} cannot be trained on boxes alone: its config has no `train_cfg`, or its loss needs more"
        )


def train(course: Course) -> None:
    """Run the epochs that are left of a `course`."""
    model = course.settings.model
    path = configs.located(model.config or "")
    with configs.finding_custom_imports(path):
        config = configs.read(path)
        with (
            DefaultScope.overwrite_default_scope(config.get("default_scope") or "mmdet"),
            tempfile.TemporaryDirectory(prefix="detattack-") as scratch,
        ):
            network = configs.build_model(config)
            checkpoints.load_weights(network, checkpoints.load_from_local(model.source), model.source)
            _refuse_more_than_boxes(network, course)
            _runner(
                course, revert_sync_batchnorm(network).to(course.device), configs.build_pipeline(config), Path(scratch)
            ).train()


def _runner(course: Course, network: Any, pipeline: Any, work_dir: Path) -> Runner:
    class CourseRunner(Runner):
        def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
            return course.in_parallel(model, MMDistributedDataParallel)

        def _init_model_weights(self) -> None:
            """They are loaded already, and a backbone's `init_cfg` would download others."""

        def _log_env(self, env_cfg: Any) -> None:
            """Describing the machine takes seconds, for a log that nobody keeps."""

    teacher = _set_up(network, course.settings.distil)
    unchanged = {"mp_start_method": multiprocessing.get_start_method(), "opencv_num_threads": cv2.getNumThreads()}
    runner = CourseRunner(
        model=network,
        work_dir=str(work_dir),
        train_dataloader=course.loader(partial(_collate, pipeline.scale)),
        train_cfg={"by_epoch": True, "max_epochs": course.settings.epochs},
        optim_wrapper=OptimWrapper(course.begin(network)),
        default_hooks=_LEFT_TO_US,
        custom_hooks=[_CourseHook(course, pipeline, teacher)],
        env_cfg={"mp_cfg": unchanged},
        log_level="ERROR",
        default_scope=None,
        randomness={"seed": course.settings.seed},
        experiment_name=work_dir.name,
    )
    runner.train_loop._epoch, runner.train_loop._iter = course.done, course.step  # as its own `resume` does
    return runner
