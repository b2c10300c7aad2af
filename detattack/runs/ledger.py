"""What a run has finished. Each batch is one file, written after its images, so a file that exists is complete."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from detattack.runs.condition import Condition

Prediction = np.ndarray
"""One model's answer for one image: `Detections.packed`, or a chip's class, its score and the true class's score."""
type Record = dict[str, Any]
"""One image's entry in `per_image.json`."""

TOTAL, ATTACK = " total", " attack"
"""Keys of a ledger's `seconds`, beside those of the conditions' folders."""


def clean_key(condition: Condition, victim: int) -> str:
    """The ledger's key for a victim's predictions on the clean images, behind the condition's defence."""
    return f"clean {victim} {condition.defence.name if condition.defence else ''}"


def attacked_key(condition: Condition, victim: int) -> str:
    """The ledger's key for a victim's predictions on the condition's images."""
    return f"attacked {victim} {condition.folder}"


def image_path(folder: PurePosixPath, name: str) -> PurePosixPath:
    """Where the attacked copy of the image `name` is, for a condition in `folder`."""
    return folder / "images" / f"{name}.png"


def batch_file(number: int) -> PurePosixPath:
    """Where a finished batch's ledger is."""
    return PurePosixPath("state") / f"batch-{number:06}.safetensors"


def fitted_file(condition: Condition) -> PurePosixPath:
    """Where a condition's generator, patch or pattern is stored."""
    return condition.folder / "fitted.safetensors"


def is_whole(path: Path) -> bool:
    """Whether a batch's file is there and undamaged. Only its header is read."""
    try:
        with safe_open(path, "np") as file:
            return "ledger" in (file.metadata() or {})
    except OSError, SafetensorError:
        return False


@dataclass
class Ledger:
    """The results of one batch, or of many.

    Args:
        predictions: by key and image position.
        records: by condition folder and image position.
        seconds: by condition folder, `TOTAL` and `ATTACK`.
        made: for one batch, how it was made; see `reuse.provenance`. The first release did not store it.
        files: by key, the batches' files whose predictions were left there, to be read when they are asked for.
    """

    predictions: dict[str, dict[int, Prediction]] = field(default_factory=lambda: defaultdict(dict))
    records: dict[str, dict[int, Record]] = field(default_factory=lambda: defaultdict(dict))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    made: dict[str, Any] = field(default_factory=dict)
    files: dict[str, dict[Path, list[int]]] = field(default_factory=lambda: defaultdict(dict))

    def found(self, key: str) -> list[Prediction]:
        """The predictions under `key`, by their images' positions."""
        found = dict(self.predictions[key])
        for path, positions in self.files[key].items():
            with safe_open(path, "np") as file:
                found |= {position: file.get_tensor(json.dumps([key, position])) for position in positions}
        return [found[position] for position in sorted(found)]

    def records_of(self, condition: Condition) -> list[Record]:
        """A leaf's records, for every image of a whole run."""
        records = self.records[str(condition.folder)]
        return [records[position] for position in range(len(records))]

    def serialised(self) -> bytes:
        """The content of a batch's file."""
        arrays = {
            json.dumps([key, position]): rows.copy()
            for key, found in self.predictions.items()
            for position, rows in found.items()
        }
        return save(
            arrays, {"ledger": json.dumps({"records": self.records, "seconds": self.seconds, "made": self.made})}
        )

    def add(self, path: Path) -> Ledger:
        """Add the batch's file at `path`, and return this ledger."""
        with safe_open(path, "np") as file:
            stored = json.loads(file.metadata()["ledger"])
            for name in file.keys():  # noqa: SIM118
                key, position = json.loads(name)
                self.files[key].setdefault(path, []).append(position)
        for key, records in stored["records"].items():
            self.records[key].update({int(position): record for position, record in records.items()})
        for key, seconds in stored["seconds"].items():
            self.seconds[key] += seconds
        self.made = stored.get("made", {})
        return self
