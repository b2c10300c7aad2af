"""One pass of a validation or test loop under attack, in which every image is scored both clean and attacked."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from mmengine import dist
from mmengine.runner import Runner, autocast

from detattack.analysis.outcomes import Tally, success_rates
from detattack.core.pixels import Picture
from detattack.detection import defended, perturb
from detattack.detection.adapters.mmdet import batches, compat
from detattack.detection.adapters.mmdet.base import MMDetector
from detattack.detection.adapters.mmdet.batches import Frame, FramePredictor
from detattack.detection.adapters.mmdet.evaluators import scores_masks, second_evaluator, with_zeros
from detattack.detection.adapters.mmdet.loading import adapter_for, class_names, private_copy
from detattack.detection.targets import attacked_labels, target_label, target_name
from detattack.errors import InputError
from detattack.hooks.dataset import EvaluatedData
from detattack.hooks.output import Entry, HookOutput
from detattack.in_loop import LoopAttack


@dataclass
class _Attacked:
    """An image between the attack and the loop's own step. `result` is None if that step is to give it."""

    frame: Frame
    picture: Picture
    record: dict[str, Any]
    aimed: bool
    seconds: float
    clean: Any
    result: Any


class Evaluation:
    """The loop's evaluator scores one side, clean or attacked, and a copy of it scores the other.

    Args:
        runner: mmengine's.
        loop: its validation or test loop.
        step: the method of the model that the loop calls.
        attack: the hook's.
        training: whether this is validation during training, where the loop's own side is the clean one.
    """

    def __init__(self, runner: Runner, loop: Any, step: str, attack: LoopAttack, *, training: bool) -> None:
        self._runner, self._loop, self._step, self._attack, self._training = runner, loop, step, attack, training
        self._network, self._options = batches.network_of(runner), attack.options
        self._data = EvaluatedData(loop.dataloader.dataset, self._options)
        self._tag = "adv" if training else "clean"
        self._second = second_evaluator(loop.evaluator, self._tag)
        self._pending: list[_Attacked] = []
        self._results: list[tuple[Counter[str], bool | None, Entry | None]] = []
        out = self._options.out
        self._output = out and HookOutput(out / f"iter-{runner.iter}" if training else out, numbered=training)

    @cached_property
    def _detector(self) -> MMDetector:
        """Made on the first batch, when EMA's weights are in place."""
        own = private_copy(self._network, next(self._network.parameters()).device)
        kind = adapter_for(own)
        names = class_names(kind.class_count(own), [self._data.classes])
        return kind(own, names, self._data.pipeline, self._options.precision)

    def attack(self, batch: dict[str, Any]) -> None:
        """Attack a batch, score the side that the loop will not, and leave the loop's side in the batch.

        Args:
            batch: the loop's, before its step. It is changed in place.
        """
        detector, data = self._detector, self._data
        frames = data.frames(batch)
        pictures, names = [frame.picture for frame in frames], [data.name(frame) for frame in frames]
        self._attack.start(detector, pictures[0])
        plan, clean = self._attack.plan, self._predict(frames, pictures)
        if self._options.ground_truth:
            objects = [data.labels(frame) for frame in frames]
        else:
            objects = [frame.predicted(result) for frame, result in zip(frames, clean)]
        start = time.perf_counter()
        attacked, records = self._attack(detector, pictures, objects, [data.mask(frame) for frame in frames], names)
        seconds = (time.perf_counter() - start) / len(frames)
        results = self._predict(frames, attacked) if self._training or plan.defence else [None] * len(frames)
        self._second.process(data_samples=results if self._training else clean, data_batch=batch)
        if not self._training:
            batches.show(batch, frames, attacked)
        if plan.defence:  # whose boxes may have been moved or voted on, so that no input would give them
            compat.answer_once(self._runner.model, self._step, clean if self._training else results)
        self._pending = [
            _Attacked(frame, picture, record, perturb.has_targets(plan, detector, found), seconds, before, after)
            for frame, picture, record, found, before, after in zip(frames, attacked, records, objects, clean, results)
        ]

    def _predict(self, frames: Sequence[Frame], pictures: Sequence[Picture]) -> list:
        """The runner's model on pictures that stand for the frames', behind the defence if there is one."""
        with autocast(enabled=getattr(self._loop, "fp16", False)):
            if self._attack.plan.defence is None:
                return batches.run_model(self._runner.model, frames, pictures)
            return [self._defended(frame, picture) for frame, picture in zip(frames, pictures)]

    def _defended(self, frame: Frame, picture: Picture) -> Any:
        defence, model = self._attack.plan.defence, FramePredictor(self._runner.model, self._detector.names, frame)
        (found,) = defended.predict(model, [picture], defence, self._options.seed, [self._data.name(frame)])
        if len(model.results) == 1 and np.array_equal(found.boxes, frame.predicted(model.results[0]).boxes):
            return model.results[0]  # whole, with its masks
        if scores_masks(self._loop.evaluator):
            raise InputError(
                "this defence moves or pools the boxes, and the masks cannot follow; "
                "set the evaluator's `metric` to 'bbox'"
            )
        return frame.as_result(found)

    def record(self, outputs: Sequence[Any]) -> None:
        """Count what became of the batch's objects, and save its images.

        Args:
            outputs: what the loop's step returned.
        """
        plan, names = self._attack.plan, self._detector.names
        for image, output in zip(self._pending, outputs):
            frame, record, entry = image.frame, image.record, None
            clean = frame.predicted(image.clean)
            attacked = frame.predicted(output if image.result is None else image.result)
            tally = Tally(names, attacked_labels(plan.settings.classes, names), plan.settings.conf)
            meant = record["assigned"][0] if "assigned" in record else target_label(target_name(plan), names)
            tally.add(clean, attacked, frame.size, meant)
            if self._output:
                name = self._data.name(frame)
                record |= self._output.save(name, frame.picture, image.picture)
                entry = Entry(name, frame.size, self._data.truth(frame), clean, attacked, record, image.seconds)
            self._results.append((tally.total(), record["idle"] if image.aimed else None, entry))

    def finish(self, metrics: dict[str, Any]) -> None:
        """Add the other side's metrics and the success rate, and write the report.

        Args:
            metrics: the loop's own. They are added to in place.
        """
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
            self._output.report(entries, plan, self._options, type(self._network).__name__, self._detector.names)
