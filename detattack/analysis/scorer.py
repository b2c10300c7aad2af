"""What the analysis asks of a task, for one victim. A scorer holds labels and class names, and no model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from detattack.analysis.intervals import Bootstrap
from detattack.core.boxes import as_xywh
from detattack.runs.condition import Condition
from detattack.runs.ledger import Prediction, Record

_SIZES, _SIZE_LIMITS = ("small", "medium", "large"), (32**2, 96**2)
"""As COCO divides objects, by their area in pixels."""


def count_by_size(areas: np.ndarray) -> dict[str, int]:
    """How many of the objects with these `areas` are small, medium and large."""
    return dict(zip(_SIZES, np.bincount(np.searchsorted(_SIZE_LIMITS, areas), minlength=len(_SIZES)).tolist()))


@dataclass(frozen=True)
class Scored:
    """One victim on every image.

    Args:
        predictions: what it found.
        figures: a report's `clean` or `adversarial` block.
        samples: the headline figure on each resample.
        matches: for a detector, the matches behind the figures.
    """

    predictions: list[Prediction]
    figures: dict[str, Any]
    samples: np.ndarray
    matches: Any = None


@dataclass(frozen=True)
class ObjectTable:
    """The objects of a data set. For a classifier, each chip is one.

    Args:
        images: the position of each object's image.
        classes: the name of its class.
        scores: the score with which the model finds it on the clean image.
        boxes: its corners, or None for chips.
        areas: its area in pixels, or None for chips.
    """

    images: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray | None = None
    areas: np.ndarray | None = None

    def __getitem__(self, index: Any) -> ObjectTable:
        parts: Any = [None if part is None else part[index] for part in vars(self).values()]
        return ObjectTable(*parts)

    def groupings(self) -> dict[str, tuple[np.ndarray, list[str]]]:
        """By `class` and by `size`: each object's group, and the order of the groups."""
        groups = {"class": (self.classes, sorted(set(self.classes.tolist())))}
        if self.areas is not None:
            groups["size"] = np.array(_SIZES)[np.searchsorted(_SIZE_LIMITS, self.areas)], list(_SIZES)
        return groups

    def records(self, image_names: Sequence[str]) -> list[Record]:
        """For a file: each object's image, class and clean score, and its box as COCO writes one."""
        boxes = [None] * len(self.images) if self.boxes is None else as_xywh(self.boxes).round(3).tolist()
        return [
            {"image": image_names[image], "class": name, "bbox": box, "score": round(score, 4)}
            for image, name, box, score in zip(self.images.tolist(), self.classes.tolist(), boxes, self.scores.tolist())
        ]

    def zooms(self, remarks: Sequence[str]) -> list[tuple[list[float], str]]:
        """For the page: each object's corners, and a caption that ends with its entry in `remarks`."""
        described = zip([] if self.boxes is None else self.boxes.tolist(), self.classes, self.scores, remarks)
        return [(box, f"{name} {score:.2f}, {remark}") for box, name, score, remark in described]


@dataclass(frozen=True)
class Success:
    """An attack's success rates as `figures` for a report's row, and what became of each image (`per_image`)."""

    figures: dict[str, Any]
    per_image: list[Record]


class Scorer(ABC):
    """Turns one victim's predictions into figures.

    Attributes:
        task: `detection` or `classification`.
        metric: the key of the headline figure.
        bootstrap: the resamples of the images.
    """

    bootstrap: Bootstrap
    task: ClassVar[str]
    metric: ClassVar[str]

    @abstractmethod
    def score(self, found: list[Prediction], clean: list[Prediction]) -> Scored:
        """The figures of the predictions `found`. The `clean` ones stand for the labels where there are none."""

    @abstractmethod
    def figure(self, positions: Sequence[int], found: list[Prediction], clean: list[Prediction]) -> float | None:
        """The headline figure alone, on the images at `positions`."""

    @abstractmethod
    def objects(self, clean: Scored) -> ObjectTable:
        """Every object that there is to find."""

    @abstractmethod
    def found_objects(self, clean: Scored, scored: Scored) -> np.ndarray:
        """For each of the `objects`, whether the predictions of `scored` find it."""

    @abstractmethod
    def survival(self, condition: Condition, position: int, found: Prediction, clean: Prediction) -> float:
        """How much of one image's correct answer is left. A worst case takes each image's lowest."""

    @abstractmethod
    def success(self, condition: Condition, clean: Scored, attacked: Scored, records: Sequence[Record]) -> Success:
        """How far the condition's attack reached its goal."""

    @abstractmethod
    def results(self, position: int, found: Prediction) -> list[Record]:
        """One image's rows in `clean.json` or `adversarial.json`."""

    def label_files(self, clean: Scored, attacked: Scored, folder: Path) -> dict[str, Any]:
        """By name, the content of other JSON files that go in `folder` beside those two."""
        return {}

    def category_names(self) -> dict[Any, str]:
        """The name of each `category_id` in `results`."""
        return {}
