"""Stored work is reused only if what made it is shown to behave the same.

No hash sees a changed forward pass, defence or objective, so part of the work is done again and compared. With the
same arithmetic the results must be equal. On another machine or on a GPU, where sign steps amplify rounding, they must
be close.
"""

import math
import platform
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch

from detattack.core import winograd
from detattack.core.pixels import Picture
from detattack.core.preparation import has_fast_bfloat16
from detattack.data.images import read_picture
from detattack.runs.condition import Condition
from detattack.runs.fitting import FittingData, fitted
from detattack.runs.identity import digest
from detattack.runs.ledger import Ledger, Prediction, attacked_key, batch_file, clean_key, image_path
from detattack.runs.task import Batch, Task
from detattack.runs.worker import Worker
from detattack.runtime import cpu_threads

_PREDICTED_BATCHES = 8
"""Predictions are cheap, so they are compared on this many batches across the run. The attacks are compared on one."""
_COMPARED_DETECTIONS = 10
_PREDICTION_TOLERANCE = 0.02
"""Relative and absolute. It allows for another machine's rounding, and for one vote in a hundred."""
_DISTURBED_SHARE = 0.1
"""Moving this share of the values by one grey level disturbs an attack somewhat more than another precision does."""
_CORRELATION_SHARE, _CORRELATION_SLACK = 0.75, 0.1
"""Stored images must correlate with new ones by this share of what disturbed ones do, less the slack."""
_SIZE_TOLERANCE = 0.04
"""Of a perturbation's norm, which a changed step length moves, and rounding hardly does."""


def provenance(task: Task, leaves: Sequence[Condition], fitting: FittingData | None) -> dict[str, Any]:
    """How this process makes its batches. It is stored with each."""
    return {
        "arithmetic": _arithmetic(task.device),
        "threads": torch.get_num_threads(),
        "revisions": {str(leaf.folder): leaf.plan.attack.revision for leaf in leaves if leaf.plan},
        "fits": {str(leaf.folder): fitting.trial(leaf) for leaf in fitted(leaves) if fitting},
    }


def _arithmetic(device: torch.device) -> str | None:
    """What decides the rounding, besides the threads. None on a GPU, where some sums run in a new order every time."""
    if device.type != "cpu":
        return None
    machine = platform.node(), torch.backends.cpu.get_cpu_capability(), has_fast_bfloat16(device), winograd.pays_here()
    return digest([*machine, str(torch.__version__), cv2.__version__])


def what_changed(worker: Worker, finished: dict[int, list[int]], fitting: FittingData | None) -> str | None:
    """Why the batches in the worker's folder are not what this run would make, or None if they are.

    Args:
        worker: this run's.
        finished: the positions of the images of each stored batch, by its number.
        fitting: what this run's attacks are fitted on.
    """
    numbers = sorted(finished)
    for number in numbers[:: max(-(-len(numbers) // _PREDICTED_BATCHES), 1)]:
        stored = Ledger().add(worker.folder.root / batch_file(number))
        made = stored.made
        exact = bool(made.get("whole") and made["arithmetic"] and made["arithmetic"] == _arithmetic(worker.task.device))
        with cpu_threads(made["threads"] if exact else None):
            batch = worker.task.batch(finished[number])
            if cause := _changed_model(worker, batch, stored, exact):
                return cause
            for leaf in worker.leaves if number == numbers[0] else ():
                if leaf.plan and not _same_attack(worker, leaf, batch, stored, exact, fitting):
                    return f"the attack {leaf.name} has changed since, or the gradient that it follows has"
    return None


def _changed_model(worker: Worker, batch: Batch, stored: Ledger, exact: bool) -> str | None:
    for leaf in {(leaf.defence, leaf.victims): leaf for leaf in worker.leaves}.values():
        for victim in leaf.victims or worker.task.victims:
            if not _same_predictions(batch.clean(victim, leaf.defence), stored, clean_key(leaf, victim), exact):
                defence = f", or the defence {leaf.defence.name}," if leaf.defence else ""
                return f"the model {worker.task.names[victim]}{defence} now predicts otherwise"
    return None


def _same_predictions(found: list[Prediction], stored: Ledger, key: str, exact: bool) -> bool:
    before = stored.found(key)
    if exact or len(before) != len(found):
        return len(before) == len(found) and all(map(np.array_equal, found, before))

    def among(first: Prediction, second: Prediction) -> bool:
        best, rows = np.atleast_2d(first)[:_COMPARED_DETECTIONS, None], np.atleast_2d(second)
        return bool(np.isclose(best, rows, _PREDICTION_TOLERANCE, _PREDICTION_TOLERANCE).all(2).any(1).all())

    return all(a.shape[1:] == b.shape[1:] and among(a, b) and among(b, a) for a, b in zip(found, before))


def _same_attack(
    worker: Worker, leaf: Condition, batch: Batch, stored: Ledger, exact: bool, fitting: FittingData | None
) -> bool:
    assert leaf.plan is not None
    key, victim = str(leaf.folder), (leaf.victims or worker.task.victims)[0]
    if key not in stored.records or stored.made.get("revisions", {}).get(key, 1) != leaf.plan.attack.revision:
        return False
    if leaf.plan.attack.fit and fitting:
        trial = stored.made.get("fits", {}).get(key)
        if trial is None and worker.task.settings.fit_data is None:
            return False  # the first release fitted on the images that it scored
        if exact and trial != fitting.trial(leaf):
            return False
    pictures, _ = worker.attacked(leaf, batch)
    if exact:
        found = batch.predict(victim, pictures, leaf.defence)
        if not _same_predictions(found, stored, attacked_key(leaf, victim), exact):
            return False
    paths = [worker.folder.root / image_path(leaf.folder, name) for name in batch.names]
    if not leaf.keeps_images or not all(path.exists() for path in paths):
        return True  # it keeps no images, or the batch will be made again
    before = [read_picture(path, colour=clean.shape[2] == 3) for path, clean in zip(paths, batch.pictures)]
    if (equal := all(map(np.array_equal, before, pictures))) or exact:
        return equal
    # How far rounding alone can take this attack depends on the attack and the model, so it is measured.
    disturbed = Batch(batch.task, batch.positions, [_disturbed(picture) for picture in batch.pictures])
    now = _changes(batch.pictures, pictures)
    correlation, growth = _likeness(now, _changes(batch.pictures, before))
    usual_correlation, usual_growth = _likeness(now, _changes(disturbed.pictures, worker.attacked(leaf, disturbed)[0]))
    alike = correlation >= _CORRELATION_SHARE * usual_correlation - _CORRELATION_SLACK
    return alike and growth <= _SIZE_TOLERANCE + 2 * usual_growth


def _disturbed(picture: Picture) -> Picture:
    return picture ^ (np.random.default_rng(0).random(picture.shape, np.float32) < _DISTURBED_SHARE)


def _changes(clean: Sequence[Picture], attacked: Sequence[Picture]) -> list[np.ndarray]:
    return [after.astype(np.int16) - before for before, after in zip(clean, attacked)]


def _likeness(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> tuple[float, float]:
    """Between two perturbations of a batch: their correlation, and by what share their norms differ."""
    a, b = (math.hypot(*map(cv2.norm, changes)) for changes in (first, second))
    if not a or not b:
        return (1.0, 0.0) if a == b else (0.0, 1.0)
    apart = math.hypot(*map(cv2.norm, first, second))
    return (a**2 + b**2 - apart**2) / (2 * a * b), abs(b / a - 1)
