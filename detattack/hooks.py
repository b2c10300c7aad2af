"""The mmdetection face: hooks in mmengine's registry. Importing this module also lets mmdet run on mmcv-lite."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detattack.attacker import Chosen, Hardening
from detattack.core.modules import borrowed, frozen_copy
from detattack.core.pixels import Size, same_size_batches
from detattack.data.class_names import find_class, position
from detattack.detection.adapters import mmengine_files
from detattack.detection.adapters.base import Inference
from detattack.detection.adapters.mmdet_base import MMDetector, as_rows, content_size
from detattack.detection.adapters.mmdet_loading import adapt
from detattack.detection.outcomes import Tally, success_rates
from detattack.errors import InputError

# isort: split
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import HOOKS
from mmengine.runner import Runner

_AP_KEYS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


def _network(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _class_names(loader: Any) -> list[str]:
    return list(loader.dataset.metainfo["classes"])


def _unpadded(image: Tensor, sample: Any) -> Tensor:
    """A mask of what lies inside the resized picture. What lies outside it is padding only if it is of one colour."""
    height, width = content_size(sample)
    mask = torch.zeros_like(image[:1], dtype=torch.bool)
    mask[:, :height, :width] = True
    return mask if ((image == image[:, -1:, -1:]) | mask).all() else torch.ones_like(mask)


def _scaled(rows: Tensor, sample: Any) -> Tensor:
    """From the original picture's pixels to the batch's."""
    return rows * rows.new_tensor([*sample.get("scale_factor", (1, 1))[:2]] * 2 + [1, 1])


def _attack_batch(
    chosen: Chosen, detector: MMDetector, batch: dict[str, Any], objects: Sequence[Tensor], names: Sequence[object]
) -> list[dict[str, Any]]:
    """Replace the batch's BGR images with attacked ones, in place, and return each image's notes."""
    images, samples = list(batch["inputs"]), batch["data_samples"]
    notes: list[dict[str, Any]] = [{} for _ in images]
    sizes: list[Size] = [tuple(image.shape[1:]) for image in images]
    for rows in same_size_batches(sizes, lambda size: len(images)):
        clean = torch.stack([images[i] for i in rows]).to(detector.device).flip(1)
        # A pipeline may leave fractions of a level, or values out of range. Only the change is ours.
        levels = clean.float().round().clamp(0, 255)
        mask = torch.stack([_unpadded(image, samples[i]) for image, i in zip(clean, rows)])
        attacked, found = chosen.on_inputs(
            detector, levels / 255, [objects[i] for i in rows], mask, [names[i] for i in rows]
        )
        for row, (i, image) in enumerate(zip(rows, (clean + ((attacked * 255).round() - levels)).flip(1))):
            batch["inputs"][i] = image.to(images[i]).contiguous()
            notes[i] = {key: values[row] for key, values in found.items()}
    return notes


def _annotates_after_resizing(dataset: Any) -> bool:
    """Test pipelines load their boxes after `Resize`, so those boxes are still in the original's pixels."""
    while not hasattr(dataset, "pipeline"):
        dataset = dataset.dataset if hasattr(dataset, "dataset") else dataset.datasets[0]
    steps = [type(step).__name__ for step in dataset.pipeline.transforms]
    loads = [i for i, name in enumerate(steps) if "Annotations" in name]
    if not loads:
        raise InputError("ground_truth=True needs LoadAnnotations in the test pipeline")
    resizes = [i for i, name in enumerate(steps) if "Resize" in name]
    if resizes and resizes[0] < loads[0] < resizes[-1]:
        raise InputError(
            "ground_truth=True needs LoadAnnotations before every resize of the pipeline, or after them all"
        )
    return bool(resizes) and loads[0] > resizes[-1]


def _with_zeros(metrics: dict[str, Any], evaluator: Any) -> dict[str, Any]:
    """CocoMetric reports nothing at all when there are no detections. That is an AP of 0."""
    for metric in evaluator.metrics:
        if hasattr(metric, "_coco_api") and "bbox" in metric.metrics:
            for key in metric.metric_items or _AP_KEYS:
                metrics.setdefault(f"{metric.prefix}/bbox_{key}", 0.0)
    return metrics


@HOOKS.register_module()
class AttackHook(Hook):
    """Attack every batch of `Runner.test()` and `Runner.val()`, and score it with the config's own evaluator.

    The usual metrics are then those under attack, and `clean/` ones are added. During training it is the other
    way round: the usual metrics stay clean, so `save_best` keeps its meaning, and `adv/` ones are added.
    The keywords are the command's options: attack, eps, steps, target, classes, ground_truth, and so on.
    """

    # Before the hooks that record and log metrics. The model is copied on the first batch, after EMA's swap.
    priority = "HIGHEST"

    def __init__(self, **options: Any) -> None:
        if foreign := {"imgsz", "iou", "max_det", "multi_label", "device", "threads"} & set(options):
            raise InputError(f"AttackHook does not take {foreign.pop()}: the config and the runner decide that")
        self._chosen = Chosen(options)
        self._training = self._trained = self._loaded = False
        self._misfit: InputError | None = None
        self._detector: MMDetector | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded, self._misfit = True, None
        try:
            mmengine_files.load_weights(
                frozen_copy(_network(runner), torch.device("cpu")), checkpoint, "the checkpoint"
            )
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
        if not self._trained and self._misfit:
            raise self._misfit
        if not self._trained and not self._loaded:
            runner.logger.warning("AttackHook: no checkpoint was loaded; the model's present weights are attacked")
        options, self._loop, self._detector = self._chosen.options, loop, None
        self._second = copy.deepcopy(loop.evaluator)
        self._names = _class_names(loop.dataloader)
        self._rescale = options.ground_truth and _annotates_after_resizing(loop.dataloader.dataset)
        self._wanted = [find_class(name, self._names) for name in options.classes] or range(len(self._names))
        self._counts: list[Counter[str]] = []

    def _before_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train") -> None:
        if mode == "train":
            return
        options = self._chosen.options
        if self._detector is None:
            network = _network(runner)
            own = revert_sync_batchnorm(frozen_copy(network, next(network.parameters()).device)).eval()
            self._detector = adapt(own, self._names, None, Inference.of(options))
            self._chosen.check(self._detector)
        self._clean = self._predict(runner, data_batch)
        samples = data_batch["data_samples"]
        if options.ground_truth:
            objects = [
                _scaled(as_rows(s.gt_instances), s) if self._rescale else as_rows(s.gt_instances) for s in samples
            ]
        else:
            objects = [_scaled(as_rows(result.pred_instances), result) for result in self._clean]
        attacked = {**data_batch, "inputs": list(data_batch["inputs"])} if self._training else data_batch
        names = [sample.get("img_id", sample.get("img_path")) for sample in samples]
        self._notes = _attack_batch(self._chosen, self._detector, attacked, objects, names)
        self._shapes = [image.shape[1:] for image in attacked["inputs"]]
        other = self._predict(runner, attacked) if self._training else self._clean
        self._second.process(data_samples=other, data_batch=attacked)
        self._attacked = other if self._training else None

    @staticmethod
    def _predict(runner: Runner, batch: dict[str, Any]) -> list:
        # Predictions are written into the samples, and the runner's own pass must not overwrite these.
        return runner.model.test_step({**batch, "data_samples": [sample.clone() for sample in batch["data_samples"]]})

    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None, mode: str = "train"
    ) -> None:
        if mode == "train":
            return
        options = self._chosen.options
        label = position(options.target, self._names) if options.target else None
        for before, after, notes, shape in zip(self._clean, self._attacked or outputs, self._notes, self._shapes):
            tally = Tally(self._names, self._wanted, options.conf)
            clean, attacked = (
                _scaled(as_rows(result.pred_instances), result).cpu().numpy() for result in (before, after)
            )
            tally.add(clean, attacked, tuple(shape), notes["assigned"][0] if "assigned" in notes else label)
            self._counts.append(tally.total())

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        assert metrics is not None
        size, prefix = len(self._loop.dataloader.dataset), "adv" if self._training else "clean"
        _with_zeros(metrics, self._loop.evaluator)
        second = _with_zeros(self._second.evaluate(size), self._second)
        # Gathered as the metrics are, which drops the images that pad the last rank's share.
        counts = dist.collect_results(self._counts, size, "cpu")
        rates = [success_rates(sum(counts, Counter()))[self._chosen.attack.goal] if dist.is_main_process() else None]
        dist.broadcast_object_list(rates)
        metrics.update({f"{prefix}/{key}": value for key, value in second.items()})
        if rates[0] is not None:
            metrics["adv/asr"] = rates[0]
        self._detector = None

    after_test_epoch = after_val_epoch


@HOOKS.register_module()
class AdversarialTrainingHook(Hook):
    """Replace a share (`ratio`) of each training batch with images attacked under the current weights.

    The attack runs in evaluation mode with frozen weights, so BatchNorm statistics and the optimiser see only the
    training step. The other keywords are the command's options; the defaults are eps=2/255 and steps=2.
    """

    def __init__(self, ratio: float = 0.5, **options: Any) -> None:
        self._hardening = Hardening(ratio, options)

    def before_train(self, runner: Runner) -> None:
        names = _class_names(runner.train_dataloader)
        self._detector = adapt(_network(runner), names, None, Inference(), shared=True)
        self._hardening.chosen.check(self._detector)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        rows = self._hardening.pick(len(data_batch["inputs"]), runner.iter)
        part = {key: [data_batch[key][i] for i in rows] for key in ("inputs", "data_samples")}
        objects = [as_rows(sample.gt_instances) for sample in part["data_samples"]]
        with borrowed(self._detector.model):
            _attack_batch(
                self._hardening.chosen, self._detector, part, objects, [(runner.iter, runner.rank, i) for i in rows]
            )
        for i, image in zip(rows, part["inputs"]):
            data_batch["inputs"][i] = image
