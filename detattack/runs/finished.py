"""What a run hands to the analysis. It holds no model."""

from dataclasses import dataclass

from safetensors import safe_open

from detattack.runs.condition import Condition
from detattack.runs.folder import RunFolder
from detattack.runs.ledger import Ledger, fitted_file


@dataclass(frozen=True)
class FinishedRun:
    """A run whose batches are all stored.

    Args:
        folder: where it is.
        conditions: what it tried.
        ledger: the predictions and records of all its images.
        earlier_seconds: the time spent on batches that an earlier attempt finished.
    """

    folder: RunFolder
    conditions: list[Condition]
    ledger: Ledger
    earlier_seconds: float = 0.0

    def fitting_seconds(self, condition: Condition) -> float:
        """The time spent on fitting the attacks of `condition`."""
        total = 0.0
        for leaf in (leaf for leaf in condition.leaves() if leaf.plan and leaf.plan.attack.fit):
            with safe_open(self.folder.root / fitted_file(leaf), "np") as file:
                total += float(file.metadata()["seconds"])
        return total
