"""Classifiers and chips, as the run loop sees them."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.classification import metrics
from detattack.classification.attacks import ATTACKS, AUTO, USUAL_COLOUR_EPS, USUAL_EPS
from detattack.classification.classifier import BATCH_PIXELS
from detattack.classification.job import ChipJob
from detattack.classification.zoo import load_classifier
from detattack.core.attack import Attack
from detattack.core.defences import Defence
from detattack.core.pixels import Picture, Size, to_pictures, to_tensor
from detattack.data.chips import USUAL_SIDE, Chips, load_chips
from detattack.data.class_names import find_class, position
from detattack.errors import InputError, some
from detattack.options import Options
from detattack.runs.conditions import Condition
from detattack.runs.task import Batch, Prediction, Record, Scores, Task, identity


class ClassificationTask(Task):
    kind = "classification"
    metric = "accuracy"
    attacks = ATTACKS
    auto = AUTO

    def __init__(self, options: Options, device: torch.device) -> None:
        sources = [*options.model, *options.victim]
        super().__init__(options, device, [identity(source) for source in sources])
        assert options.data is not None
        chips = load_chips(
            options.data, split=options.split, limit=options.limit, per_class=options.per_class, seed=options.seed
        )
        self.models = [load_classifier(sources[i], device) for i in self.loaded]
        trained_on = max(model.preprocessing.chip or 0 for model in self.models)
        resizes = all(model.preprocessing.resize for model in self.models)
        self._side = options.imgsz or trained_on or (None if resizes or chips.colour else USUAL_SIDE)
        self.chips = chips.cropped(self._side)
        counts = [model.prepare(3 if chips.colour else 1, *self.chips.items[0].size) for model in self.models]
        self.classes = self._class_names(counts[0])
        self._orders = [self._order(i, count) for i, count in enumerate(counts)]
        self._use(self.chips, options.data)
        self.usual_eps = USUAL_COLOUR_EPS if chips.colour else USUAL_EPS
        self.notes = []

    def _class_names(self, count: int) -> list[str]:
        """The names of the first model's outputs."""
        named = next((model.classes for model in self.models if model.classes), None)
        if named or self.chips.indexed:
            return named or [str(i) for i in range(count)]
        found = self.chips.classes
        ambiguous = all(name.isdecimal() for name in found) and found != sorted(found, key=int)
        if len(found) != count or ambiguous:
            raise InputError(
                f"the model has {count} unnamed outputs, which cannot be matched with certainty to the {len(found)} "
                f"classes of {self.options.data}; name them with detattack.Classifier(model, classes)"
            )
        return found

    def _order(self, model: int, count: int) -> Tensor:
        """Which of a model's outputs stands for each of the run's classes."""
        own = self.models[model].classes
        order = (
            list(range(count)) if own in (None, self.classes) else [position(name, own or []) for name in self.classes]
        )
        if count != len(self.classes) or None in order:
            raise InputError(
                f"{self.names[model]} does not have the same classes as the other models ({some(self.classes)})"
            )
        return torch.tensor(order, device=self.device)

    def _use(self, chips: Chips, path: Path) -> None:
        present = sorted(set(chips.labels))
        labels = {name: position(name, self.classes) for name in present}
        if chips.indexed and None in labels.values():
            labels = {name: int(name) if int(name) < len(self.classes) else None for name in present}
        if strangers := [name for name, label in labels.items() if label is None]:
            raise InputError(
                f"{path}: its classes {some(strangers)} are not among the model's ({some(self.classes, 12)})"
            )
        self.chips, self.items = chips, chips.items
        self.labels = np.array([labels[name] for name in chips.labels])

    def with_data(self, data: Path) -> "ClassificationTask":
        other = copy.copy(self)
        other._use(load_chips(data).cropped(self._side), data)
        return other

    def labels_state(self) -> Any:
        return self.labels.tolist(), self.classes

    def models_state(self) -> Any:
        return [(model.digest, model.classes, vars(model.preprocessing)) for model in self.models]

    def used_settings(self) -> dict[str, Any]:
        return {"imgsz": self._side}

    def usual_batch(self, size: Size) -> int:
        pixels = max(size[0] * size[1], *((model.preprocessing.crop or 0) ** 2 for model in self.models))
        return min(max(BATCH_PIXELS // pixels // (2 if self.device.type == "cpu" else 1), 1), 64)

    def targets(self, attack: Attack) -> Sequence[str | None]:
        if self.options.target == "all" and "all" not in self.classes:
            return [self.classes[label] for label in np.unique(self.labels)]
        return [self.options.target]

    def _target(self, condition: Condition) -> int | None:
        name = condition.target
        if name and name.isdecimal() and position(name, self.classes) is None and int(name) < len(self.classes):
            return int(name)
        return None if name is None else find_class(name, self.classes)

    def check(self, condition: Condition) -> None:
        self._target(condition)

    def picture(self, position: int) -> Picture:
        return self.chips.picture(self.items[position])

    def _logits(self, model: int, images: Tensor) -> Tensor:
        return self.models[model](images)[:, self._orders[model]]

    def _labels(self, batch: Batch) -> Tensor:
        return torch.tensor(self.labels[batch.positions], device=self.device)

    @torch.no_grad()
    def predict(self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        images = to_tensor(pictures, self.device)
        shown = (view.images for view in defence.views(images, batch.rng("defence"))) if defence else [images]
        logits = torch.stack([self._logits(model, each) for each in shown])
        shares = (
            logits[0].softmax(1) if len(logits) == 1 else F.one_hot(logits.argmax(2), logits.shape[2]).float().mean(0)
        )
        return metrics.verdicts(shares, self._labels(batch))

    def job(self, condition: Condition, batch: Batch) -> tuple[ChipJob, Callable[[Tensor], list[Picture]]]:
        assert condition.budget is not None
        clean, defence = to_tensor(batch.pictures, self.device), condition.known_defence

        def phases() -> Tensor:
            return torch.from_numpy(np.stack([self.chips.phase(self.items[i]) for i in batch.positions]))[:, None].to(
                clean
            )

        job = ChipJob(
            clean=clean,
            budget=condition.budget,
            recipe=self.recipe(condition),
            rng=batch.rng("attack"),
            partners=self.partners(batch, clean, self.labels),
            model=lambda images: torch.stack([self._logits(i, images) for i in condition.surrogates]).mean(0),
            labels=self._labels(batch),
            target=self._target(condition),
            defence=defence.stages if defence else (),
            phases=phases,
            options=self.options,
        )
        return job, to_pictures

    def quality(self, victim: int, found: list[Prediction], clean: list[Prediction]) -> dict[str, Any]:
        return metrics.accuracy(found, self.labels, self.classes)

    def survival(self, victim: int, position: int, found: Prediction, clean: Prediction) -> float:
        return float(found[0] == self.labels[position]) + float(found[2])

    def success(
        self, condition: Condition, victim: int, clean: list[Prediction], found: list[Prediction], records: list[Record]
    ) -> Scores:
        changed = [record["changed_pixels"] for record in records]
        rates, flags = metrics.success(clean, found, self.labels, self._target(condition), self.classes, changed)
        return Scores(rates, [{"success": flag} for flag in flags])

    def results(self, victim: int, position: int, found: Prediction) -> list[Record]:
        label, predicted = self.classes[self.labels[position]], self.classes[int(found[0])]
        return [
            {"image_id": self.items[position].name, "label": label, "predicted": predicted, "score": float(found[1])}
        ]

    def caption(self, victim: int, found: Prediction) -> tuple[str, list[tuple[list[float], str]]]:
        return f"{self.classes[int(found[0])]} ({found[1]:.2f})", []
