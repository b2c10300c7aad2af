"""Detections are matched to objects once, by pycocotools. Its AP and every later summary read those matches."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detattack.core.boxes import MATCHING_IOU, Detections, areas, iou
from detattack.data.annotations import Truth

_OBJECT_KEYS = "id", "area", "iscrowd"
_RECALL_POINTS = np.linspace(0, 1, 101)
_CHUNK = 2**18
"""Of hits times resamples, in memory at a time. A dozen such arrays fit in a processor's cache."""


@dataclass(frozen=True)
class ScoredClass:
    """One class of a report: its `name`, and the `model`'s labels and the `data`'s labels that count as it."""

    name: str
    model: list[int]
    data: list[int]


@dataclass(frozen=True)
class ClassMatches:
    """What became of one class's detections and objects in a whole data set.

    Args:
        images: (detection,) the position of each detection's image. The detections are best first.
        hits: (IoU threshold, detection), true for one that found an object.
        counted: (IoU threshold, detection), false for one that lies on a crowd.
        objects: (image,) the number of objects to find.
        found_at: for each image and each of its objects of this class, in the labels' order: the score of the detection
            that found it at `MATCHING_IOU`, or 0.
        precision: pycocotools' own, as (IoU threshold, size), with -1 where no object has the size.
    """

    images: np.ndarray
    hits: np.ndarray
    counted: np.ndarray
    objects: np.ndarray
    found_at: list[np.ndarray]
    precision: np.ndarray

    def average_precision(self, weights: np.ndarray, threshold: int = 0, *, all_points: bool = False) -> np.ndarray:
        """The AP of resamples of the data set, with no further matching. It is NaN for one that holds no object.

        Args:
            weights: (resample, image), how many times each image is drawn.
            threshold: the position of the IoU threshold, from 0 for 0.5.
            all_points: integrate over every recall, as VisDrone's toolkit does, and not over COCO's 101.
        """
        images, hits = (torch.tensor(part[self.counted[threshold]]) for part in (self.images, self.hits[threshold]))
        count = int(hits.sum())
        # A detection counts against the precision of the next hit and all later ones, so a sparse table of the
        # detections between hits serves every resample.
        slots = hits.cumsum(0) - hits.long()
        places = torch.stack([slots, images])[:, slots < count]
        size = count, len(self.objects)
        between = torch.sparse_coo_tensor(
            places, torch.ones(places.shape[1]).double(), size, check_invariants=False
        ).coalesce()
        results = []
        for drawn in torch.tensor(weights).double().split(max(_CHUNK // max(count, 1), 1)):
            wanted, times = drawn @ torch.tensor(self.objects).double(), drawn[:, images[hits]]
            true = times.cumsum(1)
            precision = true / torch.sparse.mm(between, drawn.T).T.cumsum(1).clamp(min=1)
            envelope = F.pad(precision, (0, 1)).flip(1).cummax(1).values.flip(1)
            if all_points:
                results.append((envelope[:, :-1] * times).sum(1) / wanted)
            else:
                reached = torch.searchsorted(true / wanted[:, None], torch.tensor(_RECALL_POINTS).repeat(len(drawn), 1))
                results.append(torch.where(wanted > 0, envelope.gather(1, reached).mean(1), torch.nan))
        return torch.cat(results).numpy()


def overlap_with(found: Detections, truth: Truth, chosen: np.ndarray) -> np.ndarray:
    """(detection, object) IoU with the `chosen` objects. It is rotated where both sides are oriented."""
    if found.oriented is None or truth.oriented is None:
        return iou(found.boxes, truth.boxes[chosen], truth.crowd[chosen])
    return iou(found.oriented, truth.oriented[chosen], truth.crowd[chosen])


class _Evaluation(COCOeval):
    """pycocotools on one class, with the IoU given, so that oriented boxes are matched by the same code."""

    def __init__(self, objects: list[dict], detections: list[dict], overlaps: list[np.ndarray]) -> None:
        super().__init__(_indexed(objects, len(overlaps)), _indexed(detections, len(overlaps)), "bbox")
        self._overlaps = overlaps
        self._at_all_sizes: dict[int, dict | None] = {}

    def computeIoU(self, imgId: int, catId: int) -> np.ndarray | list:
        return self._overlaps[imgId] if self._overlaps[imgId].size else []

    def evaluateImg(self, imgId: int, catId: int, aRng: list, maxDet: int) -> dict | None:
        """A range of sizes changes the matches only where a detection lies on objects both inside and outside it."""
        if imgId not in self._at_all_sizes:  # which is the first range
            return self._at_all_sizes.setdefault(imgId, super().evaluateImg(imgId, catId, aRng, maxDet))
        if (entry := self._at_all_sizes[imgId]) is None:
            return None
        ids, area, crowd = (np.array([each[key] for each in self._gts[imgId, catId]]) for key in _OBJECT_KEYS)
        outside, near = _outside(area, aRng) & (crowd == 0), self._overlaps[imgId] >= MATCHING_IOU
        if (near[:, outside].any(1) & near[:, ~outside].any(1)).any():
            return super().evaluateImg(imgId, catId, aRng, maxDet)
        return entry | {"dtIgnore": entry["dtIgnore"] | outside[(entry["dtMatches"] - ids[0]).clip(0).astype(int)]}


def _indexed(annotations: list[dict], images: int) -> COCO:
    coco = COCO()
    for key, annotation in enumerate(annotations, 1):  # pycocotools takes id 0 for "unmatched"
        annotation.update(id=key, category_id=1)
    listed = [{"id": image} for image in range(images)]
    coco.dataset = {"images": listed, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def match_class(found: Sequence[Detections], truths: Sequence[Truth], scored: ScoredClass) -> ClassMatches | None:
    """Match one class, which keeps pycocotools' memory small. None for a class that has no object to find.

    Args:
        found: each image's detections, best first.
        truths: each image's labels.
        scored: the class.
    """
    own = [each[np.isin(each.labels, scored.model)] for each in found]
    chosen = [np.flatnonzero(np.isin(truth.labels, scored.data)) for truth in truths]
    counts = np.array([(~truth.crowd[rows]).sum() for truth, rows in zip(truths, chosen)])
    if not counts.any():
        return None
    objects, detections, overlaps, near, touched = [], [], [], [], []
    for image, (each, truth, rows) in enumerate(zip(own, truths, chosen)):
        # A detection and an object that overlap nothing are unmatched at every threshold, and skip the slow loop.
        overlap = overlap_with(each, truth, rows)
        near.append(overlap.max(1, initial=0) >= MATCHING_IOU)
        touched.append(np.flatnonzero(overlap.max(0, initial=0) >= MATCHING_IOU))
        overlaps.append(overlap[near[-1]][:, touched[-1]])
        objects += [
            {"image_id": image, "area": area, "iscrowd": int(crowd)}
            for area, crowd in zip(truth.areas[rows[touched[-1]]].tolist(), truth.crowd[rows[touched[-1]]])
        ]
        detections += [{"image_id": image, "area": 0, "score": score} for score in each.scores[near[-1]].tolist()]
    first_ids = np.cumsum([1, *map(len, touched)])
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = _Evaluation(objects, detections, overlaps)
        evaluation.params.maxDets = [max(map(len, own)) + 1]  # the model's own cap has been applied
        evaluation.evaluate()
        sizes, thresholds = evaluation.params.areaRng, len(evaluation.params.iouThrs)
        evaluation.evalImgs = [
            _with_all_detections(entry, own[i], near[i], size, thresholds)
            | {"gtIgnore": (truths[i].crowd | _outside(truths[i].areas, size))[chosen[i]]}
            for entry, (size, i) in zip(evaluation.evalImgs, product(sizes, range(len(own))))
        ]
        evaluation.accumulate()
    entries = evaluation.evalImgs[: len(own)]  # those for all sizes
    order = np.argsort(-np.concatenate([each.scores for each in own]), kind="stable")
    matched, ignored = (np.hstack([entry[key] for entry in entries])[:, order] for key in ("dtMatches", "dtIgnore"))
    found_at = [np.zeros(len(rows), np.float32) for rows in chosen]
    for scores, entry, first_id, rows, each in zip(found_at, entries, first_ids, touched, own):
        hit = entry["dtMatches"][0] > 0
        np.maximum.at(scores, rows[entry["dtMatches"][0, hit] - first_id], each.scores[hit])
    return ClassMatches(
        images=np.repeat(np.arange(len(own)), [len(each) for each in own])[order],
        hits=(matched > 0) & ~ignored,
        counted=~ignored,
        objects=counts,
        found_at=found_at,
        # `summarize` is wrong unless the cap is 100, so read the array: (IoU, recall, class, size, cap).
        precision=evaluation.eval["precision"][:, :, 0, :, 0].mean(1),
    )


def _with_all_detections(entry: dict | None, found: Detections, near: np.ndarray, size: list, thresholds: int) -> dict:
    """pycocotools' record of one image and range of sizes, with the detections that skipped its loop put back."""
    matches, ignored = np.zeros((thresholds, len(found)), np.int32), np.zeros((thresholds, len(found)), bool)
    if entry:
        matches[:, near], ignored[:, near] = entry["dtMatches"], entry["dtIgnore"]
    ignored = np.where(matches > 0, ignored, _outside(areas(found.shapes), size))
    return {"dtScores": found.scores, "dtMatches": matches, "dtIgnore": ignored}


def _outside(area: np.ndarray, size: list) -> np.ndarray:
    return (area < size[0]) | (area > size[1])
