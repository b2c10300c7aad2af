"""What became of each clean detection, and the attack success rates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detattack.core.pixels import Size
from detattack.data.class_names import plain, position
from detattack.detection.adapters.base import Detections
from detattack.detection.metrics import iou

FATES = ("kept", "mislabelled", "vanished", "fabricated")


def fates(clean: Detections, attacked: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Each clean detection's class after the attack (-1 if it vanished), and which attacked ones are fabricated.

    A clean detection is read from the best attacked one that overlaps it. One that was already outscored there on
    the clean image (a van under a car) is kept for as long as its own class is still detected, so that an unchanged
    image has no casualties.
    """
    close = iou(clean, attacked) >= 0.5
    if not close.size:
        return np.full(len(clean), -1), np.ones(len(attacked), bool)
    after = np.where(close.any(1), attacked[np.where(close, attacked[:, 4], -1).argmax(1), 5], -1)
    outscored = clean[np.where(iou(clean, clean) >= 0.5, clean[:, 4], -1).argmax(1), 5] != clean[:, 5]
    still_there = (close & (clean[:, 5:] == attacked[:, 5])).any(1)
    return np.where(outscored & still_there, clean[:, 5], after).astype(int), close.sum(0) == 0


def assigned_labels(clean: Detections, assigned: list[list], size: Size, names: Sequence[str]) -> np.ndarray:
    """The class that the attack meant each clean detection to get (-1 for none), from the boxes that it aimed at."""
    if not assigned or not len(clean):
        return np.full(len(clean), -1)
    overlap = iou(clean, np.array([row[:4] for row in assigned]) * (size[::-1] * 2))
    same_class = np.array([plain(names[int(label)]) for label in clean[:, 5]])[:, None] == [
        plain(r[4]) for r in assigned
    ]
    labels = np.array([-1 if (label := position(row[5], names)) is None else label for row in assigned])
    return np.where((overlap >= 0.5).any(1), labels[((overlap >= 0.5) * (overlap + same_class)).argmax(1)], -1)


@dataclass
class Tally:
    """Counts over images, for each class under attack."""

    names: Sequence[str]
    wanted: Sequence[int]
    conf: float
    counts: dict[int, Counter[str]] = field(default_factory=dict)

    def confident(self, rows: Detections) -> Detections:
        return rows[(rows[:, 4] >= self.conf) & (rows[:, 2:4] > rows[:, :2]).all(1)]

    def add(
        self, clean: Detections, attacked: Detections, size: Size, assigned: list[list] | int | None = None
    ) -> dict[str, int]:
        """Count one image, and return its fates. `assigned` is one class for all, or the attack's own record."""
        clean, attacked = self.confident(clean), self.confident(attacked)
        after, fabricated = fates(clean, attacked)
        before = clean[:, 5].astype(int)
        if isinstance(assigned, list):
            meant = assigned_labels(clean, assigned, size, self.names)
        else:
            meant = np.full(len(clean), -1 if assigned is None else assigned)
        aimed = (meant >= 0) & (meant != before)
        labels = {
            "clean": before,
            "kept": before[after == before],
            "mislabelled": before[(after != before) & (after >= 0)],
            "vanished": before[after < 0],
            "aimed": before[aimed],
            "relabelled": before[aimed & (after == meant)],
            "attacked": attacked[:, 5].astype(int),
            "fabricated": attacked[fabricated, 5].astype(int),
        }
        image: Counter[str] = Counter()
        for key, values in labels.items():
            for label, count in Counter(values[np.isin(values, self.wanted)].tolist()).items():
                self.counts.setdefault(label, Counter())[key] += count
                image[key] += count
        return {key: image[key] for key in FATES}

    def total(self) -> Counter[str]:
        return sum(self.counts.values(), Counter())

    def summary(self, goal: str) -> dict[str, Any]:
        total = self.total()
        return {
            "asr": success_rates(total)[goal],
            "asr_by_goal": success_rates(total),
            "asr_per_class": {self.names[i]: success_rates(self.counts[i])[goal] for i in sorted(self.counts)},
            "outcomes": {key: total[key] for key in FATES},
        }


def success_rates(count: Counter[str]) -> dict[str, float | None]:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    return {
        "untargeted": share(count["clean"] - count["kept"], count["clean"]),
        "vanishing": share(max(count["clean"] - count["attacked"], 0), count["clean"]),
        "mislabel": share(count["relabelled"], count["aimed"]),
        "fabrication": share(count["fabricated"], count["attacked"]),
    }
