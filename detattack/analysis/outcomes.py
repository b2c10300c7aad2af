"""What became of each clean detection, and the attack success rates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detattack.core.boxes import MATCHING_IOU, Detections, extent, iou
from detattack.core.pixels import Size
from detattack.data.class_names import plain, position

FATES = ("kept", "mislabelled", "vanished", "fabricated")
NO_CLASS = -1


def fates(clean: Detections, attacked: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Each clean detection's class after the attack, or `NO_CLASS`; and which attacked ones are fabricated.

    A clean detection is read from the best attacked one that overlaps it. One that was already outscored there on
    the clean image (a van under a car) is kept for as long as its own class is still detected, so that an unchanged
    image has no casualties.
    """
    close = iou(clean.shapes, attacked.shapes) >= MATCHING_IOU
    if not close.size:
        return np.full(len(clean), NO_CLASS), np.ones(len(attacked), bool)
    after = np.where(close.any(1), _best_label(close, attacked), NO_CLASS)
    outscored = _best_label(iou(clean.shapes, clean.shapes) >= MATCHING_IOU, clean) != clean.labels
    still_there = (close & (clean.labels[:, None] == attacked.labels)).any(1)
    return np.where(outscored & still_there, clean.labels, after), close.sum(0) == 0


def _best_label(close: np.ndarray, found: Detections) -> np.ndarray:
    return found.labels[np.where(close, found.scores, -1).argmax(1)]


def assigned_labels(clean: Detections, assigned: list[list], size: Size, names: Sequence[str]) -> np.ndarray:
    """The class that the attack meant each clean detection to get, or `NO_CLASS`.

    Args:
        clean: the victim's detections.
        assigned: for each object that the attack aimed at: its fractional corners, old class and new class.
        size: the picture's.
        names: the victim's classes.
    """
    if not assigned or not len(clean):
        return np.full(len(clean), NO_CLASS)
    corners, old, new = zip(*((corners, plain(old), position(new, names)) for *corners, old, new in assigned))
    overlap = iou(clean.boxes, np.array(corners) * extent(size))
    same_class = np.array([plain(names[label]) for label in clean.labels])[:, None] == np.array(old)
    close, labels = overlap >= MATCHING_IOU, np.array([NO_CLASS if label is None else label for label in new])
    return np.where(close.any(1), labels[(close * (overlap + same_class)).argmax(1)], NO_CLASS)


@dataclass
class Tally:
    """Counts over images, for each of the `wanted` classes among `names`, of detections from the confidence `conf`."""

    names: Sequence[str]
    wanted: Sequence[int]
    conf: float
    counts: dict[int, Counter[str]] = field(default_factory=dict)
    per_image: list[Counter[str]] = field(default_factory=list)

    def add(
        self, clean: Detections, attacked: Detections, size: Size, assigned: list[list] | int | None = None
    ) -> dict[str, int]:
        """Count one image, and return its fates. `assigned` is one class for all, or the attack's own record."""
        clean, attacked = clean.confident(self.conf), attacked.confident(self.conf)
        after, fabricated = fates(clean, attacked)
        before = clean.labels
        if isinstance(assigned, list):
            meant = assigned_labels(clean, assigned, size, self.names)
        else:
            meant = np.full(len(clean), NO_CLASS if assigned is None else assigned)
        aimed = (meant >= 0) & (meant != before)
        labels = {
            "clean": before,
            "kept": before[after == before],
            "mislabelled": before[(after != before) & (after >= 0)],
            "vanished": before[after < 0],
            "aimed": before[aimed],
            "relabelled": before[aimed & (after == meant)],
            "attacked": attacked.labels,
            "fabricated": attacked.labels[fabricated],
        }
        image: Counter[str] = Counter()
        for key, values in labels.items():
            for label, count in Counter(values[np.isin(values, self.wanted)].tolist()).items():
                self.counts.setdefault(label, Counter())[key] += count
                image[key] += count
        self.per_image.append(image)
        return {key: image[key] for key in FATES}

    def total(self) -> Counter[str]:
        """The counts of all classes together."""
        return sum(self.counts.values(), Counter())

    def summary(self, goal: str) -> dict[str, Any]:
        """The success rates and outcomes for a report's row, with `asr` for the attack's `goal`."""
        total = self.total()
        return {
            "asr": success_rates(total)[goal],
            "asr_by_goal": success_rates(total),
            "asr_per_class": {self.names[i]: success_rates(self.counts[i])[goal] for i in sorted(self.counts)},
            "outcomes": {key: total[key] for key in FATES},
        }


def resampled_rates(per_image: Sequence[Counter[str]], weights: np.ndarray, goal: str) -> np.ndarray:
    """A goal's success rate on each resample, or NaN. `weights` is (resample, image): how often each image is drawn."""
    keys = list({key for counts in per_image for key in counts})
    sums = weights.astype(float) @ np.array([[counts[key] for key in keys] for counts in per_image], float)
    return np.array([success_rates(Counter(dict(zip(keys, row))))[goal] for row in sums.tolist()], float)


def success_rates(count: Counter[str]) -> dict[str, float | None]:
    """For each goal, from a tally's counts. A rate is None where there is nothing to count."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    return {
        "untargeted": share(count["clean"] - count["kept"], count["clean"]),
        "vanishing": share(max(count["clean"] - count["attacked"], 0), count["clean"]),
        "mislabel": share(count["relabelled"], count["aimed"]),
        "fabrication": share(count["fabricated"], count["attacked"]),
    }
