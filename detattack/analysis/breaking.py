"""Breaking points: the budget at which a model has lost half of its clean figure, and at which each object is lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detattack.analysis.intervals import Bootstrap


def psnr_of(rms: float) -> float:
    """In dB, for an RMS change that is a fraction of full scale."""
    return -20 * math.log10(rms)


def crossings(psnr: Sequence[float], left: np.ndarray) -> np.ndarray:
    """Where each curve first falls to one half, interpolated in dB.

    Args:
        psnr: the rungs, by rising budget.
        left: (curve, rung), the share of the clean figure that each rung leaves.

    Returns:
        For each curve, the PSNR; +inf if it is down at the first rung, and -inf if it never is.
    """
    rungs, broken = np.asarray(psnr), left <= 0.5
    first = broken.argmax(1)
    before, after = (np.take_along_axis(left, index[:, None], 1)[:, 0] for index in ((first - 1).clip(0), first))
    share = (before - 0.5) / np.where(first > 0, before - after, 1)
    between = rungs[first - 1] + share * (rungs[first] - rungs[first - 1])
    return np.where(
        np.isnan(left).any(1), np.nan, np.where(broken.any(1), np.where(first > 0, between, np.inf), -np.inf)
    )


@dataclass(frozen=True)
class BreakingPoint:
    """One model's breaking point.

    Args:
        psnr: in dB, or None where no two rungs bracket it.
        resampled: its value on each resample. One that falls off the ladder stands at that end.
        reason: why there is no number, if there is none.
        beyond: whether the model still has more than half at the top rung.
    """

    psnr: float | None
    resampled: np.ndarray
    reason: str | None = None
    beyond: bool = False

    @classmethod
    def of(cls, psnr: Sequence[float], left: np.ndarray, resampled: np.ndarray) -> BreakingPoint:
        """From the rungs, the share that each leaves, and (resample, rung) the same on each resample."""
        (point,), samples = crossings(psnr, left[None]), crossings(psnr, resampled).clip(psnr[-1], psnr[0])
        if np.isfinite(point):
            return cls(float(point), samples)
        if np.isnan(point):
            return cls(None, samples, "it has nothing to lose: its clean figure is 0")
        if point > 0:
            return cls(None, samples, f"it has lost half already at the smallest budget tried, {psnr[0]:.1f} dB")
        return cls(None, samples, f"it keeps more than half at the largest budget tried, {psnr[-1]:.1f} dB", True)

    def described(self, bootstrap: Bootstrap) -> dict[str, Any]:
        """The report's `breaking_point` block."""
        return {
            "rms": None if self.psnr is None else 10 ** (-self.psnr / 20),
            "psnr": self.psnr,
            "interval": bootstrap.interval(self.resampled, self.psnr),
            "reason": self.reason,
            "beyond": self.beyond,
        }

    def minus(self, other: BreakingPoint, bootstrap: Bootstrap) -> dict[str, Any]:
        """The `difference` from another model's in dB, and its paired `interval`. Lower is the tougher."""
        difference = None if self.psnr is None or other.psnr is None else self.psnr - other.psnr
        return {"difference": difference, "interval": bootstrap.interval(self.resampled - other.resampled, difference)}


def object_summary(psnr: Sequence[float], first_lost: np.ndarray) -> dict[str, Any]:
    """Of a group of objects: how many there are, the median of their breaking points, and how many never broke.

    Args:
        psnr: the rungs, by rising budget.
        first_lost: for each object, the position of the first rung that loses it, or the number of rungs for none.
    """
    median = int(np.sort(first_lost)[(len(first_lost) - 1) // 2]) if len(first_lost) else len(psnr)
    return {
        "objects": len(first_lost),
        "median_psnr": psnr[median] if median < len(psnr) else None,
        "unbroken": int((first_lost == len(psnr)).sum()),
        "kept": [float((first_lost > rung).mean()) if len(first_lost) else None for rung in range(len(psnr))],
    }
