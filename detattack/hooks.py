"""Hooks in mmengine's registry. Importing this module also lets mmdet run on mmcv-lite."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from detattack.analysis.outcomes import Tally, success_rates
from detattack.core.boxes import Detections, as_xywh
from detattack.core.modules import borrowed, frozen_copy
from detattack.core.pixels import Picture
from detattack.data.annotations import Row, Truth
from detattack.data.counterparts import files_by_name
from detattack.data.files import folded, name_files
from detattack.detection import defended, perturb
from detattack.detection.adapters.mmdet import checkpoints
from detattack.detection.adapters.mmdet.base import MMDetector, as_detections, content_size
from detattack.detection.adapters.mmdet.batches import (
    Frame,
    FramePredictor,
    labels_need_scaling,
    pipeline_of,
    run_model,
)
from detattack.detection.adapters.mmdet.evaluators import second_evaluator, with_zeros
from detattack.detection.adapters.mmdet.loading import adapt
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.detection.masks import read_mask
from detattack.detection.targets import attacked_labels, target_label, target_name
from detattack.errors import InputError
from detattack.hook_output import Entry, HookOutput, free_folder
from detattack.in_loop import Hardening, LoopAttack
from detattack.options import Options, documented
from detattack.settings import Model

# isort: split
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import HOOKS
from mmengine.runner import Runner


def _network(runner: Runner) -> Any:
    network = runner.model.module if is_model_wrapper(runner.model) else runner.model
    if isinstance(network, BaseTTAModel):
        raise InputError("AttackHook does not support test-time augmentation; leave out --tta")
    return network


def _class_names(loader: Any) -> list[str]:
    return list(loader.dataset.metainfo["classes"])


def _frames(batch: dict[str, Any], scale: PipelineScale) -> list[Frame]:
    return [Frame(output, sample, scale) for output, sample in zip(batch["inputs"], batch["data_samples"])]


def _show(batch: dict[str, Any], frames: Sequence[Frame], pictures: Sequence[Picture]) -> None:
    """Put `pictures` in the batch, in place."""
    for i, (frame, picture) in enumerate(zip(frames, pictures)):
        batch["inputs"][i] = frame.showing(picture)


@HOOKS.register_module()
class AttackHook(Hook):
    """Attack every batch of `Runner.test()` and `Runner.val()`, and score it with the config's own evaluator.

    The usual metrics are then those under attack, and `clean/` ones are added. During training it is the other
    way round: the usual metrics stay clean, so `save_best` keeps its meaning, and `adv/` ones are added.
    """

    # Before the hooks that record and log metrics. The model is copied on the first batch, after EMA's swap.
    priority = "HIGHEST"

    @documented("hook")
    def __init__(self, **options: Any) -> None:
        """The config and the runner decide how the model predicts, and where it runs."""
        self._options = Options.of("hook", options)
        self._attack = LoopAttack(self._options)
        self._training = self._trained = self._loaded = False
        self._misfit: InputError | None = None
        self._detector: MMDetector | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded, self._misfit = True, None
        network = frozen_copy(_network(runner), torch.device("cpu"))
        try:
            checkpoints.load_weights(network, checkpoint, "the checkpoint")
        except InputError as error:
            self._misfit = error  # usual when fine-tuning, and an error only if these weights are then attacked

    def before_train(self, runner: Runner) -> None:
        self._training = self._trained = True

    def after_train(self, runner: Runner) -> None:
        self._training = False

    def before_val_epoch(self, runner: Runner) -> None:
        self._begin(runner, runner.val_loop)

    def before_test_epoch(self, runner: Runner) -> None:
        self._begin(runner, runner.test_loop)

    def _begin(self, runner: Runner, loop: Any) -> None:
        _network(runner)
        if not self._trained and self._misfit:
            raise self._misfit
        if not self._trained and not self._loaded:
            runner.logger.warning("AttackHook: no checkpoint was loaded; the model's present weights are attacked")
        options, self._loop, self._detector = self._options, loop, None
        self._tag = "adv" if self._training else "clean"
        self._second = second_evaluator(loop.evaluator, self._tag)
        self._classes, self._pipeline = _class_names(loop.dataloader), pipeline_of(loop.dataloader.dataset)
        self._scales_labels = labels_need_scaling(self._pipeline)
        if options.ground_truth and self._scales_labels is None:
            raise InputError(
                "ground_truth=True needs LoadAnnotations before every resize of the pipeline, or after all"
            )
        self._results: list[tuple[Counter[str], bool | None, Entry | None]] = []
        self._masks = files_by_name(options.masks) if isinstance(options.masks, Path) else None
        self._names = _image_names(loop.dataloader.dataset)
        self._output = None
        if options.out:
            place = options.out / f"iter-{runner.iter}" if self._training else options.out
            chosen = [free_folder(place, numbered=self._training)]
            dist.broadcast_object_list(chosen)  # no rank writes before it has heard from the first
            self._output = HookOutput(*chosen[0], runner.rank)

    def _before_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train") -> None:
        if mode == "train":
            return
        self._frames = frames = _frames(data_batch, PipelineScale.of(self._pipeline))
        pictures = [frame.picture for frame in frames]
        if self._detector is None:
            network = _network(runner)
            own = revert_sync_batchnorm(frozen_copy(network, next(network.parameters()).device)).eval()
            self._detector = adapt(own, self._classes, self._pipeline, Model(own, precision=self._options.precision))
            self._attack.start(self._detector, pictures[0])
        self._clean = self._predict(runner, pictures)
        found = [frame.resized(result.pred_instances) for frame, result in zip(frames, self._clean)]
        self._objects = [self._labels(frame) for frame in frames] if self._options.ground_truth else found
        start, masks, names = time.perf_counter(), list(map(self._mask, frames)), list(map(self._name, frames))
        self._pictures, self._records = self._attack(self._detector, pictures, self._objects, masks, names)
        self._seconds = (time.perf_counter() - start) / len(frames)
        # The loop scores the clean side in training and the attacked one otherwise. We score the other side.
        defence = self._attack.plan.defence
        self._attacked = self._predict(runner, self._pictures) if self._training or defence else None
        self._second.process(data_samples=self._attacked if self._training else self._clean, data_batch=data_batch)
        if not self._training:
            _show(data_batch, frames, self._pictures)
        if defence:
            _answer_once(runner.model, f"{mode}_step", self._clean if self._training else self._attacked)

    def _name(self, frame: Frame) -> str:
        return self._names.get(frame.sample.get("img_path"), frame.name)

    def _predict(self, runner: Runner, pictures: Sequence[Picture]) -> list:
        """The runner's model on pictures that stand for the batch's, behind the defence if there is one."""
        if (defence := self._attack.plan.defence) is None:
            return run_model(runner.model, self._frames, pictures)
        results = []
        for frame, picture in zip(self._frames, pictures):
            model = FramePredictor(runner.model, self._classes, frame)
            (found,) = defended.predict(model, [picture], defence, self._options.seed, [self._name(frame)])
            results.append(frame.as_result(found))
        return results

    def _labels(self, frame: Frame, key: str = "gt_instances") -> Detections:
        instances = frame.sample.get(key)
        return frame.resized(instances) if self._scales_labels else as_detections(instances)

    def _mask(self, frame: Frame) -> np.ndarray:
        allowed = frame.unpadded
        if self._masks is not None:
            if (path := self._masks.get(folded(self._name(frame)))) is None:
                raise InputError(f"{self._options.masks}: has no image for {self._name(frame)}")
            if (drawn := read_mask(path)).shape != tuple(frame.sample.ori_shape):
                raise InputError(f"{path}: does not have the size of its image")
            height, width = content_size(frame.sample)
            resized = cv2.resize(drawn.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            allowed[:height, :width] &= resized > 0
        return allowed

    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None, mode: str = "train"
    ) -> None:
        if mode == "train":
            return
        assert self._detector is not None
        plan, classes = self._attack.plan, self._classes
        for i, (frame, record) in enumerate(zip(self._frames, self._records)):
            clean, attacked = (
                frame.resized(side[i].pred_instances) for side in (self._clean, self._attacked or outputs)
            )
            tally = Tally(classes, attacked_labels(plan.settings.classes, classes), plan.settings.conf)
            meant = record["assigned"][0] if "assigned" in record else target_label(target_name(plan), classes)
            tally.add(clean, attacked, frame.picture.shape[:2], meant)
            aimed = perturb.has_targets(plan, self._detector, self._objects[i])
            entry = None
            if self._output:
                record |= self._output.save(self._name(frame), frame.picture, self._pictures[i])
                size, truth = frame.picture.shape[:2], self._truth(frame)
                entry = Entry(self._name(frame), size, truth, clean, attacked, record, self._seconds)
            self._results.append((tally.total(), record["idle"] if aimed else None, entry))

    def _truth(self, frame: Frame) -> Truth | None:
        if self._scales_labels is None:
            return None
        rows = []
        for key in (key for key in ("gt_instances", "ignored_instances") if "bboxes" in frame.sample.get(key, ())):
            found = self._labels(frame, key)
            for box, label in zip(as_xywh(found.boxes).tolist(), found.labels.tolist()):
                rows.append(Row(box[0], box[1], box[2], box[3], label, crowd=key == "ignored_instances"))
        return Truth.of(rows, frame.name)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        assert metrics is not None
        size, plan = len(self._loop.dataloader.dataset), self._attack.plan
        with_zeros(metrics, self._loop.evaluator)
        second = with_zeros(self._second.evaluate(size), self._second)
        metrics.update({f"{self._tag}/{key}": value for key, value in second.items()})
        # Gathered as the metrics are, which drops the images that pad the last rank's share.
        gathered = dist.collect_results(self._results, size, "cpu")
        shared: list[Any] = [None, None]
        if dist.is_main_process():
            counts, idle, entries = zip(*gathered)
            shared = [success_rates(sum(counts, Counter()))[plan.attack.goal], [i for i in idle if i is not None]]
        dist.broadcast_object_list(shared)
        rate, idle = shared
        plan.require_effect(idle)
        if rate is not None:
            metrics["adv/asr"] = rate
        if self._output and dist.is_main_process():
            self._output.report(entries, plan, self._options, type(_network(runner)).__name__, self._classes)
        self._detector = None

    after_test_epoch = after_val_epoch


def _image_names(dataset: Any) -> dict[str, str]:
    """For each image's path, the name that a run on the same images would give it."""
    paths = list(dict.fromkeys(dataset.get_data_info(i).get("img_path") for i in range(len(dataset))))
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return {}
    return {paths[position]: name for name, position in name_files([Path(path) for path in paths]).items()}


def _answer_once(model: Any, method: str, outputs: Any) -> None:
    """Make the loop's next call of `method` return `outputs`, which a defence has moved or voted on."""

    def answer(batch: Any) -> Any:
        del vars(model)[method]
        return outputs

    vars(model)[method] = answer


@HOOKS.register_module()
class AdversarialTrainingHook(Hook):
    """Replace a share of each training batch with images that are attacked under the current weights.

    The attack runs in evaluation mode with frozen weights, so BatchNorm statistics and the optimiser see only the
    training step.
    """

    @documented("training")
    def __init__(self, ratio: float = 0.5, **options: Any) -> None:
        """`ratio` is the share of the images that are attacked. The defaults here are eps=2/255 and steps=2."""
        self._hardening = Hardening(ratio, options)

    def before_train(self, runner: Runner) -> None:
        network, self._pipeline = _network(runner), pipeline_of(runner.train_dataloader.dataset)
        self._detector = adapt(
            network, _class_names(runner.train_dataloader), self._pipeline, Model(network), shared=True
        )
        perturb.check(self._hardening.plan, self._detector)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        frames = _frames(data_batch, PipelineScale.of(self._pipeline))
        pictures, masks = [frame.picture for frame in frames], [frame.unpadded for frame in frames]
        objects = [as_detections(frame.sample.gt_instances) for frame in frames]
        with borrowed(self._detector.model):
            shown = self._hardening.harden(self._detector, pictures, objects, masks, runner.iter, runner.rank)
        _show(data_batch, frames, shown)
