"""The hook that trains a detector on attacked images."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from detattack.core.modules import borrowed
from detattack.detection import perturb
from detattack.detection.adapters.mmdet import batches
from detattack.detection.adapters.mmdet.base import as_detections
from detattack.detection.adapters.mmdet.loading import adapter_for, class_names
from detattack.detection.adapters.mmdet.pipeline import Pipeline
from detattack.in_loop import Hardening
from detattack.options import documented


@HOOKS.register_module()
class AdversarialTrainingHook(Hook):
    """Replace a share of each training batch with images that are attacked under the current weights.

    The attack runs in evaluation mode with frozen weights, so BatchNorm statistics and the optimiser see only the
    training step.
    """

    @documented("training")
    def __init__(self, ratio: float = 0.5, **options: Any) -> None:
        """`ratio` is the share of the images that are attacked. The defaults here are eps=2/255 and steps=2."""
        self._hardening = Hardening(ratio, **options)

    def _about_data(self, runner: Runner) -> tuple[Any, Pipeline]:
        """The classes of the training data, and the pipeline that its batches come from."""
        dataset = runner.train_dataloader.dataset
        return dataset.metainfo.get("classes"), Pipeline(batches.steps_of(dataset))

    def before_train(self, runner: Runner) -> None:
        network, (classes, self._pipeline) = batches.network_of(runner), self._about_data(runner)
        kind = adapter_for(network)
        names = class_names(kind.class_count(network), [classes])
        self._detector = kind(network, names, self._pipeline, shared=True)
        perturb.check(self._hardening.plan, self._detector)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        frames = batches.frames_of(data_batch, self._pipeline.scale)
        pictures, masks = [frame.picture for frame in frames], [frame.unpadded for frame in frames]
        objects = [as_detections(frame.sample.gt_instances) for frame in frames]
        with borrowed(self._detector.model):
            shown = self._hardening.harden(self._detector, pictures, objects, masks, runner.iter, runner.rank)
        batches.show(data_batch, frames, shown)
