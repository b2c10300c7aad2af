"""What a run has finished. Each batch is one file, written after its images, so a file that exists is complete."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from detattack.runs.conditions import Condition
from detattack.runs.task import Prediction, Record


def clean_key(condition: Condition, victim: int) -> str:
    return f"clean {victim} {condition.defence.name if condition.defence else ''}"


def attacked_key(condition: Condition, victim: int) -> str:
    return f"attacked {victim} {condition.folder}"


def image_path(condition: Condition, name: str) -> PurePosixPath:
    return condition.folder / "images" / f"{name}.png"


@dataclass
class Ledger:
    """Predictions and records by key and image position, and seconds by key."""

    predictions: dict[str, dict[int, Prediction]] = field(default_factory=lambda: defaultdict(dict))
    records: dict[str, dict[int, Record]] = field(default_factory=lambda: defaultdict(dict))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def found(self, key: str) -> list[Prediction]:
        return [self.predictions[key][position] for position in range(len(self.predictions[key]))]

    def records_of(self, condition: Condition) -> list[Record]:
        records = self.records[str(condition.folder)]
        return [records[position] for position in range(len(records))]

    def serialised(self) -> bytes:
        arrays = {
            json.dumps([key, position]): rows.copy()
            for key, found in self.predictions.items()
            for position, rows in found.items()
        }
        return save(arrays, {"ledger": json.dumps({"records": self.records, "seconds": self.seconds})})

    def read(self, path: Path) -> float | None:
        """Add a batch's file, and return the time that the batch took. None if the file is missing or damaged."""
        try:
            with safe_open(path, "np") as file:
                stored = json.loads(file.metadata()["ledger"])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):
            return None
        for name, rows in arrays.items():
            key, position = json.loads(name)
            self.predictions[key][position] = rows
        for key, records in stored["records"].items():
            self.records[key].update({int(position): record for position, record in records.items()})
        for key, seconds in stored["seconds"].items():
            self.seconds[key] += seconds
        return stored["seconds"].get(TOTAL, 0.0)


TOTAL, ATTACK = " total", " attack"
"""Keys of `seconds` beside those of the conditions' folders."""
