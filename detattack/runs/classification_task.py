"""Classifiers and chips, as the run loop sees them."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.classification.attacks import ATTACKS, AUTO, LADDER, USUAL_COLOUR_EPS, USUAL_EPS
from detattack.classification.classifier import BATCH_PIXELS
from detattack.classification.job import ChipJob
from detattack.classification.zoo import load_classifier
from detattack.core.attack import Attack, Plan, Weights
from detattack.core.defences import Defence
from detattack.core.pixels import Picture, Size, to_pictures, to_tensor
from detattack.core.randomness import Randomness
from detattack.data.chips import USUAL_SIDE, Chips, load_chips
from detattack.data.class_names import position
from detattack.data.labels import find_label
from detattack.errors import InputError, some
from detattack.runs.ledger import Prediction, Record
from detattack.runs.task import Batch, Task
from detattack.settings import DataSettings, RunSettings

_LONGEST_BATCH = 64


def read_chips(data: DataSettings) -> Chips:
    """The chips that the settings name, before any crop."""
    return load_chips(
        data.path,
        split=data.split,
        limit=data.limit,
        sample=data.sample,
        per_class=data.per_class,
        seed=data.seed,
        full_scale=data.full_scale,
    )


class ClassificationTask(Task):
    """A run on classifiers.

    Attributes:
        classifiers: each of `models`, loaded.
        classes: the names of the outputs, in the order of the first model that names them.
        labels: each chip's position in `classes`.
        crop: the side to which the chips are cut, or None if they stay whole.
    """

    attacks = ATTACKS
    auto = AUTO
    ladder = LADDER

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        chips = read_chips(settings.data)
        self.classifiers = [load_classifier(model.source, device) for model in self.models]
        trained_on = max(model.preprocessing.chip or 0 for model in self.classifiers)
        resizes = all(model.preprocessing.resize for model in self.classifiers)
        self.crop = settings.data.crop or trained_on or (None if resizes or chips.colour else USUAL_SIDE)
        size = chips.cropped(self.crop).items[0].size
        # The victims, which follow the attacked models, give no gradients and need no second copy.
        precisions = chain((model.precision for model in settings.models), repeat("float32"))
        counts = [
            classifier.prepare(3 if chips.colour else 1, *size, precision)
            for classifier, precision in zip(self.classifiers, precisions)
        ]
        self.classes = self._class_names(chips, counts[0])
        self._orders = [self._order(i, count) for i, count in enumerate(counts)]
        self._use(chips, settings.data)
        self.usual_eps = USUAL_COLOUR_EPS if chips.colour else USUAL_EPS
        self.notes += chips.remarks()

    def _class_names(self, chips: Chips, count: int) -> list[str]:
        named = next((model.classes for model in self.classifiers if model.classes), None)
        if named or chips.indexed:
            return named or [str(i) for i in range(count)]
        found = chips.classes
        ambiguous = all(name.isdecimal() for name in found) and found != sorted(found, key=int)
        if len(found) != count or ambiguous:
            raise InputError(
                f"the model has {count} unnamed outputs, which cannot be matched with certainty to the {len(found)} "
                f"classes of {self.settings.data.path}; name them with detattack.Classifier(model, classes)"
            )
        return found

    def _order(self, model: int, count: int) -> Tensor:
        """Which of a model's outputs stands for each of the run's classes."""
        own = self.classifiers[model].classes
        same = own in (None, self.classes)
        order = list(range(count)) if same else [position(name, own or []) for name in self.classes]
        if count != len(self.classes) or None in order:
            raise InputError(
                f"{self.names[model]} does not have the same classes as the other models ({some(self.classes)})"
            )
        return torch.tensor(order, device=self.device)

    def read(self, data: DataSettings) -> None:
        self._use(read_chips(data), data)

    def _use(self, chips: Chips, data: DataSettings) -> None:
        present = sorted(set(chips.labels))
        labels = {name: position(name, self.classes) for name in present}
        if chips.indexed and None in labels.values():
            labels = {name: int(name) if int(name) < len(self.classes) else None for name in present}
        for model_class, data_class in self.models[0].class_pairs:
            labels[chips.classes[find_label(data_class, chips.classes)]] = find_label(model_class, self.classes)
        if strangers := [name for name, label in labels.items() if label is None]:
            raise InputError(
                f"{data.path}: its classes {some(strangers)} are not among the model's ({some(self.classes, 12)}); "
                "pair them with --class-map MODEL_CLASS=DATA_CLASS"
            )
        self.chips = chips.cropped(self.crop)
        self.items, self.labels = self.chips.items, np.array([labels[name] for name in chips.labels])

    def picture(self, position: int) -> Picture:
        return self.chips.picture(self.items[position])

    def usual_batch(self, size: Size) -> int:
        pixels = max(size[0] * size[1], *((model.preprocessing.crop or 0) ** 2 for model in self.classifiers))
        return min(max(BATCH_PIXELS // pixels // (2 if self.device.type == "cpu" else 1), 1), _LONGEST_BATCH)

    def targets(self, attack: Attack) -> Sequence[str | None]:
        target = self.settings.attack.target
        if target == "all" and "all" not in self.classes:
            return [self.classes[label] for label in np.unique(self.labels)]
        return [target]

    def check(self, plan: Plan, surrogates: Sequence[int]) -> None:
        self._target(plan)

    def _target(self, plan: Plan) -> int | None:
        return None if plan.settings.target is None else find_label(plan.settings.target, self.classes)

    def _logits(self, models: Sequence[int], images: Tensor, *, fast: bool = False) -> Tensor:
        """The mean of the models' logits, in the order of `classes`. With `fast` they serve for gradients alone."""
        each = [
            (self.classifiers[i].fast_logits if fast else self.classifiers[i])(images).index_select(1, self._orders[i])
            for i in models
        ]
        return each[0] if len(each) == 1 else torch.stack(each).mean(0)

    @torch.no_grad()
    def predict(self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        """For each chip: the predicted class, its probability, and that of the true class. Votes are shares."""
        images = to_tensor(pictures, self.device)
        rng = Randomness.for_purpose("defence", self.settings.attack.seed, batch.names)
        shown = (view.images for view in defence.views(images, rng)) if defence else [images]
        logits = torch.stack([self._logits([model], each) for each in shown]).cpu()
        if not logits.isfinite().all():
            raise InputError(f"{self.names[model]} returns logits that are not finite for {some(batch.names)}")
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).float().mean(0)
        shares = logits[0].softmax(1) if len(logits) == 1 else votes
        confidence, predicted = shares.max(1)
        truth = shares[range(len(shares)), self.labels[batch.positions]]
        return list(torch.stack([predicted, confidence, truth], 1).numpy())

    def job(self, plan: Plan, surrogates: Sequence[int], batch: Batch) -> ChipJob:
        clean = to_tensor(batch.pictures, self.device)

        def phases() -> Tensor:
            angles = np.stack([self.chips.phase(self.items[i]) for i in batch.positions])
            return torch.from_numpy(angles)[:, None].to(clean)

        return ChipJob(
            **plan.job_fields(clean, batch.names, clean[0].numel()),
            partners=self.partners(batch, self.labels, (clean.shape[2], clean.shape[3])),
            model=partial(self._logits, surrogates),
            fast_model=partial(self._logits, surrogates, fast=True),
            labels=torch.tensor(self.labels[batch.positions], device=self.device),
            target=self._target(plan),
            defence=plan.defence.stages if plan.defence else (),
            phases=phases,
        )

    def attack(
        self, plan: Plan, surrogates: Sequence[int], batch: Batch, fitted: Weights, start: list[Picture] | None
    ) -> tuple[list[Picture], list[Record]]:
        if filtered := plan.filtered(batch.pictures, batch.names):
            return filtered, [{} for _ in filtered]
        job = self.job(plan, surrogates, batch)
        job.fitted, job.start = fitted, to_tensor(start, self.device) if start else None
        result = plan.run(job, batch.names)
        return to_pictures(result.images), result.records()
