"""Detectors and detection data, as the run loop sees them."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import Attack
from detattack.core.defences import Defence
from detattack.core.pixels import Picture, Size
from detattack.data import class_names, coco
from detattack.data.annotations import DetectionSet, Truth, covered
from detattack.data.detection_sets import load_detection_set
from detattack.data.images import read_picture
from detattack.detection import defended, metrics
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import Inference
from detattack.detection.attacks import ATTACKS, AUTO, USUAL_EPS
from detattack.detection.canvas import Canvas
from detattack.detection.job import DetectionJob, check
from detattack.detection.metrics import Scored
from detattack.detection.outcomes import Tally
from detattack.detection.surrogate import RANKED_TARGETS, as_fractions
from detattack.errors import InputError, some
from detattack.options import Options
from detattack.runs.conditions import Condition
from detattack.runs.task import Batch, Prediction, Record, Scores, Task, digest, identity

THRESHOLDS = [round(0.05 * step, 2) for step in range(1, 20)]


def _configs(sources: Sequence[Any], configs: Sequence[Path]) -> list[Path | None]:
    """The configs go, in order, to the `.pth` files and to live mmdet models that carry none."""

    def takes_config(source: Any) -> bool:
        if isinstance(source, str):
            return source.lower().endswith(".pth")
        return hasattr(source, "data_preprocessor") and not hasattr(source, "cfg")

    takers = [identity(source) for source in sources if takes_config(source)]
    if not takers and len(sources) == 1:
        takers = [identity(sources[0])]
    if (configs and len(configs) not in (1, len(takers), len(set(takers)))) or (configs and not takers):
        raise InputError(
            f"{len(configs)} configs for {len(takers)} mmdet checkpoints: give one --config for each .pth file"
        )
    keys = takers if len(configs) == len(takers) else list(dict.fromkeys(takers))
    paired = dict(zip(keys, [*configs] * len(keys)))
    return [paired.get(identity(source)) for source in sources]


class DetectionTask(Task):
    kind = "detection"
    metric = "ap50"
    attacks = ATTACKS
    auto = AUTO
    usual_eps = USUAL_EPS

    def __init__(self, options: Options, device: torch.device) -> None:
        sources = [*options.model, *options.victim]
        super().__init__(options, device, [identity(source) for source in sources])
        assert options.data is not None
        self._read(options.data, split=options.split, image_root=options.image_root, limit=options.limit)
        if options.ground_truth and self.data.truths is None:
            raise InputError(f"{options.data}: --ground-truth needs labels, and this data has none")
        configs = _configs(sources, options.config)
        self.detectors = [
            load_detector(sources[i], device, Inference.of(options), config=configs[i], model_code=options.model_code)
            for i in self.loaded
        ]
        self.notes = self.data.remarks()
        for victim in self.victims:
            self._note_classes(victim)

    def _read(self, path: Path, **settings: Any) -> None:
        self.data: DetectionSet = load_detection_set(path, **settings)
        self.items = self.data.items

    def with_data(self, data: Path) -> "DetectionTask":
        other = copy.copy(self)
        other._read(data)
        return other

    @cached_property
    def classes(self) -> list[list[Scored]]:
        """For each model, the classes that are scored."""
        if self.data.truths is None:
            return [[Scored(name, [i], [i]) for i, name in enumerate(d.names)] for d in self.detectors]
        pairs = (class_names.pair_up(detector.names, self.data.classes) for detector in self.detectors)
        return [
            [Scored("+".join(self.data.classes[i] for i in data), model, data) for model, data in groups]
            for groups in pairs
        ]

    def _note_classes(self, victim: int) -> None:
        name, own, scored = self.names[victim], self.detectors[victim].names, self.classes[victim]
        for wanted in self.options.classes:
            class_names.find_class(wanted, own)
        if not scored:
            raise InputError(
                f"{name} ({some(own)}) and {self.options.data} ({some(self.data.classes)}) share no class name; "
                "classes are never matched by index"
            )
        if self.data.truths is None:
            return
        if renamed := [f"{own[s.model[0]]} as {s.name}" for s in scored if own[s.model[0]] != s.name]:
            self.notes.append(f"{name}: scored {', '.join(renamed)}.")
        for side, names, paired in (
            ("the data's", self.data.classes, {i for s in scored for i in s.data}),
            ("the model's", own, {i for s in scored for i in s.model}),
        ):
            if alone := [label for i, label in enumerate(names) if i not in paired]:
                self.notes.append(f"{name}: not in AP for want of a partner, {side} {', '.join(alone)}.")

    def labels_state(self) -> Any:
        truths = [
            digest([np.asarray(part).tolist() for part in vars(truth).values()]) for truth in self.data.truths or []
        ]
        return truths, self.data.classes, self.data.class_ids, self.data.image_ids

    def models_state(self) -> Any:
        sources = sorted(self.options.model_code.glob("models/**/*.py")) if self.options.model_code else []
        code = [source.read_bytes() for source in sources]
        return code, [(detector.digest, detector.names, detector.settings) for detector in self.detectors]

    def used_settings(self) -> dict[str, Any]:
        return self.detectors[self.victims[0]].settings

    def usual_batch(self, size: Size) -> int:
        return min(detector.usual_batch(size) for detector in self.detectors)

    def targets(self, attack: Attack) -> Sequence[str | None]:
        return [self.options.target or ("most-likely" if attack.goal == "mislabel" else None)]

    def check(self, condition: Condition) -> None:
        assert condition.attack is not None
        for i in condition.surrogates:
            check(condition.name, condition.attack, self.detectors[i], self.options)

    def picture(self, position: int) -> Picture:
        return read_picture(self.items[position].path)

    def predict(self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        if defence is None:
            return self.detectors[model].predict(pictures)
        return defended.predict(self.detectors[model], pictures, defence, batch.rng("defence"))

    def _objects(self, model: int, condition: Condition, batch: Batch) -> list[Tensor]:
        if self.options.ground_truth and self.data.truths:
            labels = np.full(len(self.data.classes), -1)
            for scored in self.classes[model]:
                labels[scored.data] = scored.model[0]
            truths = (self.data.truths[i] for i in batch.positions)
            found = [
                np.c_[t.boxes, np.ones(len(t.boxes)), labels[t.labels]][(labels[t.labels] >= 0) & ~t.crowd]
                for t in truths
            ]
        else:
            found = batch.clean(model, condition.known_defence)
        return [as_fractions(rows, self.items[batch.positions[0]].size, self.device) for rows in found]

    def job(self, condition: Condition, batch: Batch) -> tuple[DetectionJob, Callable[[Tensor], list[Picture]]]:
        assert condition.attack is not None and condition.budget is not None
        members = [(self.detectors[i], partial(self._objects, i, condition, batch)) for i in condition.surrogates]
        native = condition.attack.native_size or condition.known_defence is not None  # a defence sees the original
        canvas = Canvas(batch.pictures, [detector for detector, _ in members], condition.budget, native=native)
        job = DetectionJob.on(
            canvas, members, condition.budget, self.recipe(condition), self.options, batch.rng("attack")
        )
        job.partners = self.partners(batch, canvas.clean, np.arange(len(self.items)))
        return job, canvas.restored

    def _truth(self, position: int, clean: Prediction) -> Truth:
        return self.data.truths[position] if self.data.truths else metrics.as_truth(clean, self.options.conf)

    def quality(self, victim: int, found: list[Prediction], clean: list[Prediction]) -> dict[str, Any]:
        truths = [self._truth(position, rows) for position, rows in enumerate(clean)]
        scores = np.concatenate([rows[:, 4] for rows in found])
        return {
            **metrics.average_precision(found, truths, self.classes[victim], self.options.protocol),
            "detections": int((scores >= self.options.conf).sum()),
            "detections_by_confidence": {str(threshold): int((scores >= threshold).sum()) for threshold in THRESHOLDS},
        }

    def survival(self, victim: int, position: int, found: Prediction, clean: Prediction) -> float:
        return metrics.true_score(found, self._truth(position, clean), self.classes[victim])

    def success(
        self, condition: Condition, victim: int, clean: list[Prediction], found: list[Prediction], records: list[Record]
    ) -> Scores:
        names = self.detectors[victim].names
        wanted = [class_names.find_class(name, names) for name in self.options.classes] or range(len(names))
        tally, goal = (
            Tally(names, wanted, self.options.conf),
            condition.attack.goal if condition.attack else "untargeted",
        )
        named = condition.target and condition.target not in RANKED_TARGETS
        label = class_names.position(str(condition.target), names) if named else None
        source = condition.surrogates.index(victim) if victim in condition.surrogates else 0
        per_image = [
            tally.add(before, after, item.size, record["assigned"][source] if "assigned" in record else label)
            for item, before, after, record in zip(self.items, clean, found, records)
        ]
        return Scores({**tally.summary(goal), "goal": goal}, per_image)

    def results(self, victim: int, position: int, found: Prediction) -> list[Record]:
        labelled = self.data.truths is not None
        ids = {i: self.data.class_ids[s.data[0]] if labelled else i for s in self.classes[victim] for i in s.model}
        ignored = (
            covered(found[:, :4], self.data.truths[position].regions) if self.data.truths else [False] * len(found)
        )
        image = self.data.image_ids[position]
        return [
            {"image_id": image, "category_id": ids[row[5]], "bbox": coco.xywh(row[:4]), "score": round(row[4], 7)}
            | ({"ignored": True} if hidden else {})
            for row, hidden in zip(found.tolist(), ignored)
            if row[5] in ids
        ]

    def caption(self, victim: int, found: Prediction) -> tuple[str, list[tuple[list[float], str]]]:
        rows, names = found[found[:, 4] >= self.options.conf].tolist(), self.detectors[victim].names
        return f"{len(rows)} detections", [(row[:4], names[int(row[5])]) for row in rows]

    def extra_files(self, folder: Path) -> dict[str, Any]:
        return {"ground_truth.json": coco.as_coco(self.data, folder)} if self.data.truths else {}
