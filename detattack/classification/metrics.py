"""Accuracy, success rates, Fc and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

Verdict = np.ndarray
"""One chip's float32 predicted class, that class's probability, and the true class's probability."""


def verdicts(probabilities: Tensor, labels: Tensor) -> list[Verdict]:
    confidence, predicted = probabilities.max(1)
    truth = probabilities.gather(1, labels[:, None])[:, 0]
    return list(np.stack([values.cpu().numpy() for values in (predicted, confidence, truth)], 1).astype(np.float32))


def share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if len(flags) else None


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% confidence interval of a share."""
    z = 1.96
    middle, spread = rate + z * z / (2 * count), z * (rate * (1 - rate) / count + z * z / (4 * count**2)) ** 0.5
    return [min(max((middle + sign * spread) / (1 + z * z / count), 0), 1) for sign in (-1, 1)]


def accuracy(found: Sequence[Verdict], labels: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """The confusion matrix is sparse: true class → predicted class → count."""
    predicted = np.stack(found)[:, 0].astype(int)
    present = np.unique(labels)
    return {
        "accuracy": share(predicted == labels),
        "per_class": {classes[label]: {"accuracy": share(predicted[labels == label] == label)} for label in present},
        "confusion": {
            classes[label]: dict(Counter(classes[i] for i in predicted[labels == label])) for label in present
        },
    }


def success(
    clean: Sequence[Verdict],
    attacked: Sequence[Verdict],
    labels: np.ndarray,
    target: int | None,
    classes: Sequence[str],
    changed_pixels: Sequence[int],
) -> tuple[dict[str, Any], list[bool | None]]:
    """The rates, and each chip's success: None where it was wrong already or is of the target class."""
    before, after = np.stack(clean), np.stack(attacked)
    eligible = labels != (-1 if target is None else target)
    counted = eligible & (before[:, 0] == labels)
    fooled = after[:, 0] != labels if target is None else after[:, 0] == target
    rate, won = share(fooled[counted]), fooled & counted
    confidence = float(after[won, 1].mean()) if won.any() else 0.0
    rates = {
        "asr": rate,
        "asr_interval": None if rate is None else wilson_interval(rate, int(counted.sum())),
        "asr_all": share(fooled[eligible]),
        "asr_per_class": {classes[label]: share(fooled[counted & (labels == label)]) for label in np.unique(labels)},
        "fc": rate and 2 * rate * confidence / (rate + confidence),
        "changed_pixels_on_success": fmean(np.array(changed_pixels)[won]) if won.any() else None,
    }
    return rates, [bool(flag) if counts else None for flag, counts in zip(fooled, counted)]
