"""Average precision over classes, under COCO's protocol or VisDrone's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detattack.analysis.matching import ClassMatches, ScoredClass, match_class
from detattack.core.boxes import Detections
from detattack.data.annotations import Truth, covered

VISDRONE_MAX_DET = 500
_AT_75 = 5
"""The position of 0.75 among the IoU thresholds."""
_SIZES = ("ap_small", "ap_medium", "ap_large")


def left_out(found: Detections, truth: Truth, protocol: str) -> np.ndarray:
    """Which of an image's detections AP does not count: those in ignored regions, and those past VisDrone's cap."""
    ignored = covered(found.boxes, truth.regions)
    return ignored | (np.cumsum(~ignored) > VISDRONE_MAX_DET) if protocol == "visdrone" else ignored


@dataclass(frozen=True)
class Matches:
    """The matches of a whole data set, for each class that has an object to find, and the `protocol` that sums them."""

    by_class: dict[str, ClassMatches]
    protocol: str = "coco"

    @classmethod
    def of(
        cls,
        found: Sequence[Detections],
        truths: Sequence[Truth],
        classes: Sequence[ScoredClass],
        protocol: str = "coco",
    ) -> Matches:
        """Match a data set.

        Args:
            found: each image's detections.
            truths: each image's labels.
            classes: what is scored.
            protocol: `coco` or `visdrone`.
        """
        ranked = (each.best_first() for each in found)
        counted = [each[~left_out(each, truth, protocol)] for each, truth in zip(ranked, truths)]
        matched = {scored.name: match_class(counted, truths, scored) for scored in classes}
        return cls({name: matches for name, matches in matched.items() if matches}, protocol)

    def ap50(self, weights: np.ndarray) -> np.ndarray:
        """The AP50 of resamples, from `weights` (resample, image): how many times each image is drawn.

        It is NaN for a resample that holds no object.
        """
        total, shares = np.zeros(len(weights)), np.zeros(len(weights))
        for matches in self.by_class.values():
            share = self._class_weight(matches, weights)
            total += share * np.nan_to_num(matches.average_precision(weights, all_points=self.protocol == "visdrone"))
            shares += share
        return np.divide(total, shares, out=np.full(len(weights), np.nan), where=shares > 0)

    def _class_weight(self, matches: ClassMatches, weights: np.ndarray) -> np.ndarray:
        """VisDrone's toolkit weighs a class by the number of images that hold it."""
        holding = weights @ (matches.objects > 0)
        return holding if self.protocol == "visdrone" else np.minimum(holding, 1)

    def figures(self) -> dict[str, Any]:
        """AP overall, by size and by class. A figure is None where there is no object to find."""
        per_class: dict[str, dict[str, float | None]] = {}
        shares = {}
        for name, matches in self.by_class.items():
            once, by_iou = np.ones((1, len(matches.objects)), int), matches.precision[:, 0]
            if self.protocol == "visdrone":
                by_iou = np.hstack([matches.average_precision(once, i, all_points=True) for i in range(len(by_iou))])
            shares[name] = float(self._class_weight(matches, once)[0])
            by_size = matches.precision[:, 1:].mean(0)
            per_class[name] = {
                "ap": float(by_iou.mean()),
                "ap50": float(by_iou[0]),
                "ap75": float(by_iou[_AT_75]),
                "objects": int(matches.objects.sum()),
                "recall50": float(matches.hits[0].sum() / matches.objects.sum()),
                **{key: float(value) if value >= 0 else None for key, value in zip(_SIZES, by_size)},
            }

        def mean(key: str) -> float | None:
            known = [(value, shares[name]) for name, row in per_class.items() if (value := row[key]) is not None]
            return sum(value * share for value, share in known) / sum(share for _, share in known) if known else None

        return {**{key: mean(key) for key in ("ap", "ap50", "ap75", "recall50", *_SIZES)}, "per_class": per_class}
