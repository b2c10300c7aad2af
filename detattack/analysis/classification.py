"""Scoring a classifier: accuracy, success rates, Fc and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from detattack.analysis.intervals import Bootstrap
from detattack.analysis.scorer import ObjectTable, Scored, Scorer, Success
from detattack.data.labels import find_label
from detattack.runs.condition import Condition
from detattack.runs.ledger import Prediction, Record

_Z_95 = 1.96


@dataclass(frozen=True)
class Verdicts:
    """For each chip: the `predicted` class, its probability (`confidence`), and the true class's (`truth`)."""

    predicted: np.ndarray
    confidence: np.ndarray
    truth: np.ndarray

    @classmethod
    def of(cls, found: Sequence[Prediction]) -> Verdicts:
        """From stored predictions."""
        predicted, confidence, truth = np.stack(found).T
        return cls(predicted.astype(int), confidence, truth)


def share(flags: np.ndarray) -> float | None:
    """The share of `flags` that are set, or None if there are none."""
    return float(flags.mean()) if len(flags) else None


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% confidence interval of a share."""
    z = _Z_95
    middle, spread = rate + z * z / (2 * count), z * (rate * (1 - rate) / count + z * z / (4 * count**2)) ** 0.5
    return [min(max((middle + sign * spread) / (1 + z * z / count), 0), 1) for sign in (-1, 1)]


def accuracy(found: Sequence[Prediction], labels: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Overall and by class, with a sparse confusion matrix: true class → predicted class → count."""
    predicted = Verdicts.of(found).predicted
    present = np.unique(labels)
    return {
        "accuracy": share(predicted == labels),
        "per_class": {
            classes[label]: {
                "accuracy": share(predicted[labels == label] == label),
                "objects": int((labels == label).sum()),
            }
            for label in present
        },
        "confusion": {
            classes[label]: dict(Counter(classes[i] for i in predicted[labels == label])) for label in present
        },
    }


def success(
    clean: Sequence[Prediction],
    attacked: Sequence[Prediction],
    labels: np.ndarray,
    target: int | None,
    classes: Sequence[str],
    changed_pixels: Sequence[int],
) -> tuple[dict[str, Any], list[bool | None]]:
    """The rates, and each chip's success: None where it was wrong already or is of the target class."""
    before, after = Verdicts.of(clean), Verdicts.of(attacked)
    eligible = labels != (-1 if target is None else target)
    counted = eligible & (before.predicted == labels)
    fooled = after.predicted != labels if target is None else after.predicted == target
    rate, won = share(fooled[counted]), fooled & counted
    confidence = float(after.confidence[won].mean()) if won.any() else 0.0
    rates = {
        "asr": rate,
        "asr_interval": None if rate is None else wilson_interval(rate, int(counted.sum())),
        "asr_all": share(fooled[eligible]),
        "asr_per_class": {classes[label]: share(fooled[counted & (labels == label)]) for label in np.unique(labels)},
        "fc": rate and 2 * rate * confidence / (rate + confidence),
        "changed_pixels_on_success": fmean(np.array(changed_pixels)[won]) if won.any() else None,
    }
    return rates, [bool(flag) if counts else None for flag, counts in zip(fooled, counted)]


class ClassificationScorer(Scorer):
    """Scores one classifier, on chips with these `names` and `labels`, which are positions in `classes`."""

    task = "classification"
    metric = "accuracy"

    def __init__(self, names: Sequence[str], labels: np.ndarray, classes: Sequence[str]) -> None:
        self.names, self.labels, self.classes = names, labels, classes
        self.bootstrap = Bootstrap(names)

    def _target(self, condition: Condition) -> int | None:
        return None if condition.target is None else find_label(condition.target, self.classes)

    def score(self, found: list[Prediction], clean: list[Prediction]) -> Scored:
        figures, weights = accuracy(found, self.labels, self.classes), self.bootstrap.weights
        figures["accuracy_interval"] = wilson_interval(figures["accuracy"], len(found))
        return Scored(found, figures, weights @ (Verdicts.of(found).predicted == self.labels) / weights.sum(1))

    def figure(self, positions: Sequence[int], found: list[Prediction], clean: list[Prediction]) -> float | None:
        return share(Verdicts.of(found).predicted == self.labels[list(positions)])

    def objects(self, clean: Scored) -> ObjectTable:
        scores = Verdicts.of(clean.predictions).truth
        return ObjectTable(np.arange(len(self.labels)), np.array(self.classes)[self.labels], scores)

    def found_objects(self, clean: Scored, scored: Scored) -> np.ndarray:
        return Verdicts.of(scored.predictions).predicted == self.labels

    def survival(self, condition: Condition, position: int, found: Prediction, clean: Prediction) -> float:
        """A right answer leaves the most and one of the target class the least; then the true class's probability."""
        predicted, _, truth = found.tolist()
        return (1 if predicted == self.labels[position] else -(predicted == self._target(condition))) + truth

    def success(self, condition: Condition, clean: Scored, attacked: Scored, records: Sequence[Record]) -> Success:
        changed, target = [record["changed_pixels"] for record in records], self._target(condition)
        rates, flags = success(clean.predictions, attacked.predictions, self.labels, target, self.classes, changed)
        return Success(rates, [{"success": flag} for flag in flags])

    def results(self, position: int, found: Prediction) -> list[Record]:
        predicted, confidence, _ = found.tolist()
        label, answer = self.classes[self.labels[position]], self.classes[int(predicted)]
        return [{"image_id": self.names[position], "label": label, "predicted": answer, "score": confidence}]
