"""Detectors and detection data, as the run loop sees them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from detattack.core.attack import Attack, Job, Plan, Weights
from detattack.core.boxes import Detections
from detattack.core.defences import Defence
from detattack.core.pixels import Picture, Size
from detattack.data.annotations import DetectionSet
from detattack.data.class_names import Group, pair_up
from detattack.data.detection_sets import load_detection_set
from detattack.detection import defended, perturb
from detattack.detection.adapters import load_detector
from detattack.detection.attacks import ATTACKS, AUTO, LADDER, USUAL_EPS
from detattack.detection.masks import MaskFolder
from detattack.detection.targets import attacked_labels, default_target
from detattack.errors import InputError, some
from detattack.runs.ledger import Prediction, Record
from detattack.runs.task import Batch, Task
from detattack.settings import DataSettings, RunSettings


class DetectionTask(Task):
    """A run on detectors.

    Attributes:
        data: the data set.
        detectors: the adapter of each of `models`.
        masks: the folder of masks, if the user gave one.
    """

    attacks = ATTACKS
    auto = AUTO
    ladder = LADDER
    usual_eps = USUAL_EPS
    data: DetectionSet

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.read(settings.data)
        if settings.attack.ground_truth and self.data.truths is None:
            raise InputError(f"{settings.data.path}: --ground-truth needs labels, and this data has none")
        folder = settings.attack.masks
        self.masks = MaskFolder(folder, self.items) if isinstance(folder, Path) else None
        self.detectors = [load_detector(model, device) for model in self.models]
        self.notes += self.data.remarks()
        for victim in self.victims:
            self._check_classes(victim)

    def read(self, data: DataSettings) -> None:
        self.masks = None  # they belong to the scored images alone
        self.data = load_detection_set(
            data.path,
            split=data.split,
            image_root=data.image_root,
            limit=data.limit,
            sample=data.sample,
            seed=data.seed,
            every=data.every,
            full_scale=data.full_scale,
        )
        self.items = self.data.items

    def with_weights(self, checkpoint: Path) -> DetectionTask:
        """The same data and settings, with the first model alone, loaded from another `checkpoint`."""
        other = copy.copy(self)
        other.detectors = [load_detector(replace(self.models[0], source=str(checkpoint)), self.device)]
        return other

    def class_groups(self, model: int) -> list[Group]:
        """Which of a model's classes are scored as which of the data's. Without labels, each is scored as itself."""
        names = self.detectors[model].names
        if self.data.truths is None:
            return [([label], [label]) for label in range(len(names))]
        return pair_up(names, self.data.classes, self.models[model].class_pairs)

    def _check_classes(self, victim: int) -> None:
        name, own, groups = self.names[victim], self.detectors[victim].names, self.class_groups(victim)
        attacked_labels(self.settings.attack.classes, own)
        if self.data.truths is None:
            return
        theirs = self.data.classes
        if not groups:
            raise InputError(
                f"{name} ({some(own)}) and {self.settings.data.path} ({some(theirs)}) share no class name; "
                "pair them with --class-map MODEL_CLASS=DATA_CLASS"
            )
        pairs = [("+".join(own[i] for i in model), "+".join(theirs[i] for i in data)) for model, data in groups]
        if renamed := [f"{ours} as {other}" for ours, other in pairs if ours != other]:
            self.notes.append(f"{name}: scored {', '.join(renamed)}.")
        for side, whose, names in ((1, "the data's", theirs), (0, "the model's", own)):
            paired = {i for group in groups for i in group[side]}
            if alone := [label for i, label in enumerate(names) if i not in paired]:
                self.notes.append(f"{name}: not in AP for want of a partner, {whose} {', '.join(alone)}.")

    def picture(self, position: int) -> Picture:
        return self.data.picture(position)

    def usual_batch(self, size: Size) -> int:
        return min(detector.usual_batch(size) for detector in self.detectors)

    def targets(self, attack: Attack) -> Sequence[str | None]:
        return [self.settings.attack.target or default_target(attack)]

    def obstacle(self, plan: Plan, surrogates: Sequence[int]) -> str | None:
        lacking = ((self.names[i], perturb.missing_capability(plan, self.detectors[i])) for i in surrogates)
        return next((f"{name} does not give {need.value}" for name, need in lacking if need), None)

    def check(self, plan: Plan, surrogates: Sequence[int]) -> None:
        for i in surrogates:
            perturb.check(plan, self.detectors[i], self.names[i])

    def predict(self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        found = defended.predict(self.detectors[model], pictures, defence, self.settings.attack.seed, batch.names)
        return [each.packed() for each in found]

    def job(self, plan: Plan, surrogates: Sequence[int], batch: Batch) -> Job:
        return perturb.make_job(plan, [self.detectors[i] for i in surrogates], self._batch(plan, surrogates, batch))[0]

    def attack(
        self, plan: Plan, surrogates: Sequence[int], batch: Batch, fitted: Weights, start: list[Picture] | None
    ) -> tuple[list[Picture], list[Record]]:
        models = [self.detectors[i] for i in surrogates]
        return perturb.perturb(plan, models, replace(self._batch(plan, surrogates, batch), start=start), fitted)

    def _batch(self, plan: Plan, surrogates: Sequence[int], batch: Batch) -> perturb.Batch:
        def objects(member: int) -> list[Detections]:
            if plan.settings.ground_truth:
                return [self.labels(surrogates[member], position) for position in batch.positions]
            return [Detections.unpacked(table) for table in batch.clean(surrogates[member], plan.defence)]

        return perturb.Batch(
            pictures=batch.pictures,
            names=batch.names,
            masks=[self.masks.read(name) for name in batch.names] if self.masks else None,
            objects=objects,
            predicted=not plan.settings.ground_truth,
            partners=partial(self.partners, batch, np.arange(len(self.items))),
        )

    def labels(self, model: int, position: int) -> Detections:
        """The labelled objects of the image at `position`, in the classes of the model at `model`."""
        assert self.data.truths is not None
        truth, as_model = self.data.truths[position], np.full(len(self.data.classes), -1)
        for model_labels, data_labels in self.class_groups(model):
            as_model[data_labels] = model_labels[0]
        labels = as_model[truth.labels]
        return Detections(truth.boxes, np.ones(len(labels)), labels, truth.oriented)[(labels >= 0) & ~truth.crowd]
