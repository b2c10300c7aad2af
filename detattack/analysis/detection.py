"""Scoring a detector: AP, outcomes, and the files with which anyone can check them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detattack.analysis.matching import MATCHING_IOU, ScoredClass, overlap_with
from detattack.analysis.outcomes import Tally
from detattack.analysis.precision import Matches, left_out
from detattack.analysis.scorer import Scored, Scorer, Success
from detattack.core.boxes import Detections, areas, as_xywh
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
        figures = matches.figures() | {
            "detections": int((scores >= self.scoring.conf).sum()),
            "detections_by_confidence": {str(least): int((scores >= least).sum()) for least in _COUNTED_THRESHOLDS},
        }
        rotated = any(each.oriented is not None and t.oriented is not None for each, t in zip(detections, truths))
        if rotated or self.scoring.protocol != "coco":
            upright = [Detections.of(each.rows()) for each in detections] if rotated else []
            plain = Matches.of(upright, truths, self.classes, self.scoring.protocol) if rotated else matches
            as_coco = replace(plain, protocol="coco").figures()
            figures["pycocotools"] = {key: as_coco[key] for key in ("ap", "ap50")}
        return Scored(found, figures, matches)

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
        return Success({**tally.summary(condition.goal), "goal": condition.goal}, per_image)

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
        truths, fates = [], []
        for image, table in enumerate(clean.predictions):
            truth = self._truth(image, table)
            labels, found_at = np.full(len(truth.labels), -1), np.zeros((len(truth.labels), 2))
            for label, scored in enumerate(self.classes):
                labels[own := np.isin(truth.labels, scored.data)] = label
                for column, side in enumerate((clean, attacked)):
                    if matches := side.matches.by_class.get(scored.name):
                        found_at[own, column] = matches.found_at[image]
            kept = labels >= 0
            oriented = None if truth.oriented is None else truth.oriented[kept]
            parts = truth.boxes[kept], labels[kept], truth.crowd[kept], truth.areas[kept]
            truths.append(Truth(*parts, truth.regions, oriented=oriented))
            fates += found_at[kept].round(_SCORE_DIGITS).tolist()
        names = [scored.name for scored in self.classes]
        content = coco.as_coco(
            DetectionSet(self.data.items, self.data.image_ids, names, list(self._ids), truths), folder
        )
        objects = [
            {"id": annotation["id"], "clean": before, "adversarial": after}
            for annotation, (before, after) in zip(content["annotations"], fates)
        ]
        return {"ground_truth.json": content, "objects.json": objects}
