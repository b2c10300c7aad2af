"""Scoring a detector: AP, outcomes, and the files with which anyone can check them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detattack.analysis.intervals import Bootstrap
from detattack.analysis.matching import ScoredClass, overlap_with
from detattack.analysis.outcomes import Tally, resampled_rates
from detattack.analysis.precision import Matches, left_out
from detattack.analysis.scorer import ObjectTable, Scored, Scorer, Success, count_by_size
from detattack.core.boxes import MATCHING_IOU, Detections, areas, as_xywh
from detattack.data import coco
from detattack.data.annotations import DetectionSet, Truth
from detattack.data.class_names import Group, position
from detattack.detection.targets import LEAST_LIKELY, MOST_LIKELY, attacked_labels
from detattack.runs.condition import Condition, unique
from detattack.runs.ledger import Prediction, Record
from detattack.settings import Scoring

_COUNTED_THRESHOLDS = [round(0.05 * step, 2) for step in range(1, 20)]
_BOX_DIGITS, _SCORE_DIGITS = 3, 9
"""In the files. Nine digits keep float32 scores apart, and so keep their order."""


def as_truth(found: Detections, conf: float) -> Truth:
    """Clean detections from the confidence `conf`, in the place of labels."""
    sure = found.confident(conf)
    oriented = None if sure.oriented is None else sure.oriented.astype(float)
    crowd, regions = np.zeros(len(sure), bool), np.zeros((0, 4))
    return Truth(sure.boxes.astype(float), sure.labels, crowd, areas(sure.shapes), regions, oriented=oriented)


class DetectionScorer(Scorer):
    """Scores one detector.

    Args:
        data: the data set.
        names: the detector's classes.
        groups: which of them are scored as which of the data's.
        scoring: the thresholds and the protocol.
        place: the detector's position among the run's models.
    """

    task = "detection"
    metric = "ap50"

    def __init__(
        self, data: DetectionSet, names: Sequence[str], groups: Sequence[Group], scoring: Scoring, place: int = 0
    ) -> None:
        self.data, self.names, self.scoring, self._place = data, names, scoring, place
        self.bootstrap = Bootstrap([item.name for item in data.items])
        classes = names if data.truths is None else data.classes
        titles = unique("+".join(dict.fromkeys(classes[i] for i in labels)) for _, labels in groups)
        self.classes = [ScoredClass(title, *group) for title, group in zip(titles, groups)]
        used = {label for truth in data.truths or [] for label in truth.labels.tolist()}
        # Classes that are scored as one share the id of the first that is in use.
        firsts = [next((label for label in labels if label in used), labels[0]) for _, labels in groups]
        self._ids = firsts if data.truths is None else [data.class_ids[label] for label in firsts]
        self._id_of = {label: key for scored, key in zip(self.classes, self._ids) for label in scored.model}

    def _truth(self, image: int, clean: Prediction) -> Truth:
        return self.data.truths[image] if self.data.truths else as_truth(Detections.unpacked(clean), self.scoring.conf)

    def score(self, found: list[Prediction], clean: list[Prediction]) -> Scored:
        detections = [Detections.unpacked(table) for table in found]
        truths = [self._truth(image, table) for image, table in enumerate(clean)]
        matches = Matches.of(detections, truths, self.classes, self.scoring.protocol)
        scores = np.concatenate([each.scores for each in detections])
        figures: dict[str, Any] = matches.figures()
        figures |= {
            "objects_by_size": count_by_size(np.concatenate([truth.areas for truth in truths])[self._wanted(truths)]),
            "detections": int((scores >= self.scoring.conf).sum()),
            "detections_by_confidence": {str(least): int((scores >= least).sum()) for least in _COUNTED_THRESHOLDS},
        }
        samples = matches.ap50(self.bootstrap.weights)
        figures["ap50_interval"] = self.bootstrap.interval(samples, figures["ap50"])
        rotated = any(each.oriented is not None and t.oriented is not None for each, t in zip(detections, truths))
        if rotated or self.scoring.protocol != "coco":
            upright = [Detections.of(each.rows()) for each in detections] if rotated else []
            plain = Matches.of(upright, truths, self.classes, self.scoring.protocol) if rotated else matches
            as_coco = replace(plain, protocol="coco").figures()
            figures["pycocotools"] = {key: as_coco[key] for key in ("ap", "ap50")}
        return Scored(found, figures, samples, matches)

    def figure(self, positions: Sequence[int], found: list[Prediction], clean: list[Prediction]) -> float | None:
        truths = [self._truth(*pair) for pair in zip(positions, clean)]
        detections = [Detections.unpacked(table) for table in found]
        return Matches.of(detections, truths, self.classes, self.scoring.protocol).figures()["ap50"]

    def objects(self, clean: Scored) -> ObjectTable:
        truths = [self._truth(*pair) for pair in enumerate(clean.predictions)]
        labels = [self._scored_labels(truth) for truth in truths]
        table = ObjectTable(
            images=np.repeat(np.arange(len(truths)), [len(each) for each in labels]),
            classes=np.array([scored.name for scored in self.classes])[np.concatenate(labels)],
            scores=self._found_at(truths, clean),
            boxes=np.concatenate([truth.boxes for truth in truths]),
            areas=np.concatenate([truth.areas for truth in truths]),
        )
        return table[self._wanted(truths)]

    def found_objects(self, clean: Scored, scored: Scored) -> np.ndarray:
        truths = [self._truth(*pair) for pair in enumerate(clean.predictions)]
        scores = self._found_at(truths, scored)[self._wanted(truths)]
        return (scores >= self.scoring.conf) & (scores > 0)

    def _scored_labels(self, truth: Truth) -> np.ndarray:
        """Each object's position among the scored classes, or -1."""
        labels = np.full(len(truth.labels), -1)
        for label, scored in enumerate(self.classes):
            labels[np.isin(truth.labels, scored.data)] = label
        return labels

    def _wanted(self, truths: Sequence[Truth]) -> np.ndarray:
        return np.concatenate([(self._scored_labels(truth) >= 0) & ~truth.crowd for truth in truths])

    def _found_at(self, truths: Sequence[Truth], scored: Scored) -> np.ndarray:
        """For the objects of all images in turn, the score of the detection that found each, or 0."""
        labels = np.concatenate([truth.labels for truth in truths])
        scores = np.zeros(len(labels))
        for each in self.classes:
            if matches := scored.matches.by_class.get(each.name):
                scores[np.isin(labels, each.data)] = np.concatenate(matches.found_at)
        return scores

    def survival(self, condition: Condition, position: int, found: Prediction, clean: Prediction) -> float:
        """Over the image's objects, the sum of the best score that a correct detection has."""
        detections, truth, total = Detections.unpacked(found), self._truth(position, clean), 0.0
        for scored in self.classes:
            own = detections[np.isin(detections.labels, scored.model)]
            hits = overlap_with(own, truth, np.isin(truth.labels, scored.data) & ~truth.crowd) >= MATCHING_IOU
            total += (hits * own.scores[:, None]).max(0, initial=0).sum()
        return float(total)

    def success(self, condition: Condition, clean: Scored, attacked: Scored, records: Sequence[Record]) -> Success:
        tally = Tally(self.names, attacked_labels(self.scoring.classes, self.names), self.scoring.conf)
        named = condition.target not in (None, MOST_LIKELY, LEAST_LIKELY)
        label = position(str(condition.target), self.names) if named else None
        member = condition.surrogates.index(self._place) if self._place in condition.surrogates else 0
        per_image = [
            tally.add(
                Detections.unpacked(before),
                Detections.unpacked(after),
                item.size,
                record["assigned"][member] if "assigned" in record else label,
            )
            for item, before, after, record in zip(self.data.items, clean.predictions, attacked.predictions, records)
        ]
        figures = tally.summary(condition.goal)
        samples = resampled_rates(tally.per_image, self.bootstrap.weights, condition.goal)
        interval = self.bootstrap.interval(samples, figures["asr"])
        return Success({**figures, "asr_interval": interval, "goal": condition.goal}, per_image)

    def results(self, position: int, found: Prediction) -> list[Record]:
        detections = Detections.unpacked(found)
        ignored = left_out(detections, self._truth(position, found[:0]), self.scoring.protocol)
        boxes = as_xywh(detections.boxes).round(_BOX_DIGITS).tolist()
        scores = detections.scores.astype(float).round(_SCORE_DIGITS).tolist()
        image = self.data.image_ids[position]
        return [
            {"image_id": image, "category_id": self._id_of[label], "bbox": boxes[i], "score": scores[i]}
            | ({} if detections.oriented is None else {"oriented": detections.oriented[i].tolist()})
            | ({"ignored": True} if ignored[i] else {})
            for i, label in enumerate(detections.labels.tolist())
            if label in self._id_of
        ]

    def category_names(self) -> dict[Any, str]:
        return {key: scored.name for key, scored in zip(self._ids, self.classes)}

    def label_files(self, clean: Scored, attacked: Scored, folder: Path) -> dict[str, Any]:
        """The labels exactly as they were scored, and the score with which each was found before and after."""
        given, truths = [self._truth(*pair) for pair in enumerate(clean.predictions)], []
        labels = [self._scored_labels(truth) for truth in given]
        for truth, own in zip(given, labels):
            kept = own >= 0
            parts = truth.boxes[kept], own[kept], truth.crowd[kept], truth.areas[kept]
            truths.append(
                Truth(*parts, truth.regions, oriented=None if truth.oriented is None else truth.oriented[kept])
            )
        found_at = np.column_stack([self._found_at(given, side) for side in (clean, attacked)])
        fates = found_at[np.concatenate(labels) >= 0].round(_SCORE_DIGITS).tolist()
        names = [scored.name for scored in self.classes]
        content = coco.as_coco(
            DetectionSet(self.data.items, self.data.image_ids, names, list(self._ids), truths), folder
        )
        objects = [
            {"id": annotation["id"], "clean": before, "adversarial": after}
            for annotation, (before, after) in zip(content["annotations"], fates)
        ]
        return {"ground_truth.json": content, "objects.json": objects}
