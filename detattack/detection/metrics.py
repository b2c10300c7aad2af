"""Average precision through pycocotools, under COCO's protocol or VisDrone's."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detattack.data.annotations import Truth, covered
from detattack.detection.adapters.base import Detections

_STRAYS = -1
_SIZES = ("ap_small", "ap_medium", "ap_large")


@dataclass(frozen=True)
class Scored:
    """One scored class: the model's labels and the data's labels that count as it."""

    name: str
    model: list[int]
    data: list[int]


def _xywh(corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners[:, :2], corners[:, 2:4] - corners[:, :2]], 1, dtype=float)


def iou(first: np.ndarray, second: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """Between two sets of rows that start with corners."""
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    return mask.iou(_xywh(first), _xywh(second), [0] * len(second) if crowd is None else crowd.astype(int).tolist())


def as_truth(rows: Detections, conf: float) -> Truth:
    """Clean detections in the place of labels."""
    rows = rows[(rows[:, 4] >= conf) & (rows[:, 2:4] > rows[:, :2]).all(1)]
    areas = _xywh(rows)[:, 2:].prod(1)
    return Truth(rows[:, :4].astype(float), rows[:, 5].astype(int), np.zeros(len(rows), bool), areas, np.zeros((0, 4)))


def true_score(rows: Detections, truth: Truth, classes: Sequence[Scored]) -> float:
    """What is left of one image: over its objects, the sum of the best score that a correct detection has."""
    total = 0.0
    for scored in classes:
        own = rows[np.isin(rows[:, 5], scored.model)]
        hits = iou(own, truth.boxes[np.isin(truth.labels, scored.data) & ~truth.crowd]) >= 0.5
        total += (hits * own[:, 4:5]).max(0, initial=0).sum()
    return float(total)


def _coco(annotations: list[dict], images: int) -> COCO:
    coco = COCO()
    for key, annotation in enumerate(annotations, 1):  # pycocotools takes id 0 for "unmatched"
        annotation.update(id=key, category_id=1)
    listed = [{"id": image} for image in (*range(images), _STRAYS)]
    coco.dataset = {"images": listed, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def _evaluate(found: Sequence[Detections], truths: Sequence[Truth], scored: Scored) -> COCOeval | None:
    """One class at a time, which keeps pycocotools' memory small. None for a class with no objects."""
    objects, detections = [], []
    for image, (rows, truth) in enumerate(zip(found, truths)):
        own = np.isin(truth.labels, scored.data)
        objects += [
            {"image_id": image, "bbox": box, "area": area, "iscrowd": int(crowd)}
            for box, area, crowd in zip(_xywh(truth.boxes[own]).tolist(), truth.areas[own].tolist(), truth.crowd[own])
        ]
        rows = rows[np.isin(rows[:, 5], scored.model)]
        # A detection that overlaps no object is false wherever it is. Gathered in one empty image, these
        # skip pycocotools' slow matching loop and score the same.
        near = iou(rows, truth.boxes[own], truth.crowd[own]).max(1, initial=0) >= 0.5
        detections += [
            {"image_id": image if close else _STRAYS, "bbox": box, "area": box[2] * box[3], "score": score}
            for box, score, close in zip(_xywh(rows).tolist(), rows[:, 4].tolist(), near)
        ]
    if all(entry["iscrowd"] for entry in objects):
        return None
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_coco(objects, len(truths)), _coco(detections, len(truths)), "bbox")
        evaluation.params.maxDets = [len(detections) + 1]  # the model's own cap has been applied
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _all_points(evaluation: COCOeval) -> tuple[np.ndarray, int]:
    """The VisDrone toolkit's AP at each IoU, over all recall points, and the number of images that hold the class."""
    images = [entry for entry in evaluation.evalImgs if entry and entry["aRng"] == evaluation.params.areaRng[0]]
    order = np.argsort(-np.concatenate([entry["dtScores"] for entry in images]), kind="stable")
    matched, ignored = (np.hstack([entry[key] for entry in images])[:, order] > 0 for key in ("dtMatches", "dtIgnore"))
    hits = matched & ~ignored
    precision = hits.cumsum(1) / np.maximum((~ignored).cumsum(1), 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    objects = [int((entry["gtIgnore"] == 0).sum()) for entry in images]
    return (envelope * hits).sum(1) / sum(objects), int(np.count_nonzero(objects))


def average_precision(
    found: Sequence[Detections], truths: Sequence[Truth], classes: Sequence[Scored], protocol: str = "coco"
) -> dict[str, Any]:
    """AP overall, by size and by class. A figure is None where there is no object to find."""
    if protocol == "visdrone":
        found = [rows[:500] for rows in found]
    found = [rows[~covered(rows[:, :4], truth.regions)] for rows, truth in zip(found, truths)]
    per_class: dict[str, dict[str, float | None]] = {}
    weights = {}
    for scored in classes:
        if (evaluation := _evaluate(found, truths, scored)) is None:
            continue
        # `summarize` is wrong unless the cap is 100, so read the array: (IoU, recall, class, size, cap).
        precision = evaluation.eval["precision"][:, :, 0, :, 0].mean(1)
        by_iou, weights[scored.name] = _all_points(evaluation) if protocol == "visdrone" else (precision[:, 0], 1)
        per_class[scored.name] = {
            "ap": float(by_iou.mean()),
            "ap50": float(by_iou[0]),
            "ap75": float(by_iou[5]),
            "recall50": float(evaluation.eval["recall"][0, 0, 0, 0]),
            **{key: float(value) if value >= 0 else None for key, value in zip(_SIZES, precision[:, 1:].mean(0))},
        }

    def mean(key: str) -> float | None:
        known = [(value, weights[name]) for name, row in per_class.items() if (value := row[key]) is not None]
        return sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None

    return {**{key: mean(key) for key in ("ap", "ap50", "ap75", "recall50", *_SIZES)}, "per_class": per_class}
