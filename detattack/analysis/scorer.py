"""What the analysis asks of a task, for one victim. A scorer holds labels and class names, and no model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from detattack.runs.condition import Condition
from detattack.runs.ledger import Prediction, Record


@dataclass(frozen=True)
class Scored:
    """One victim's `predictions` on every image, their `figures`, and the `matches` behind them if it is a detector."""

    predictions: list[Prediction]
    figures: dict[str, Any]
    matches: Any = None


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
    """

    task: ClassVar[str]
    metric: ClassVar[str]

    @abstractmethod
    def score(self, found: list[Prediction], clean: list[Prediction]) -> Scored:
        """The figures of the predictions `found`. The `clean` ones stand for the labels where there are none."""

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
