"""Attacking batches. Other threads read ahead, and measure and write behind."""

import errno
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain
from typing import Any

import torch

from detattack.core.attack import Weights
from detattack.core.pixels import Picture, distances
from detattack.data.images import encode
from detattack.errors import out_of_memory
from detattack.runs.changes import change_path, packed_change
from detattack.runs.condition import Condition
from detattack.runs.fitting import read_fitted
from detattack.runs.folder import RunFolder
from detattack.runs.ledger import (
    ATTACK,
    TOTAL,
    Ledger,
    Record,
    attacked_key,
    batch_file,
    clean_key,
    fitted_file,
    image_path,
)
from detattack.runs.saved import SavedImages
from detattack.runs.task import Batch, Task
from detattack.runtime import usable_processors

_MOST_ENCODERS = 8
"""Threads that measure and encode pictures, which on a GPU takes far longer than attacking them."""


class Worker:
    """Makes, stores and predicts the images of a run.

    Args:
        task: the models and data.
        leaves: the conditions to make images for.
        folder: where they go.
        saved: for `eval`, the images that stand in the place of attacks.
    """

    def __init__(self, task: Task, leaves: Sequence[Condition], folder: RunFolder, saved: SavedImages | None) -> None:
        self.task, self.leaves, self.folder, self.saved = task, leaves, folder, saved
        self._fitted: dict[Condition, list[Weights]] = {}
        self._writing: Future | None = None
        self._longest = len(task.items)
        """Of the batches that are known to fit in memory."""

    def work(self, batches: dict[int, list[int]], made: dict[str, Any]) -> Iterator[int]:
        """Finish the numbered `batches`, and yield each one's number of images. `made` is stored with each."""
        order = list(batches.values())
        # Where the attack uses every core, its threads would all wait for the one that another task holds up.
        self._takes_turns = self.task.device.type == "cpu" and torch.get_num_threads() >= usable_processors()
        with (
            ThreadPoolExecutor(min(usable_processors(), _MOST_ENCODERS)) as self._encoders,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(1) as self._writer,
        ):
            ahead = reader.submit(self.task.batch, order[0]) if order else None
            for step, number in enumerate(batches):
                start, ledger = time.perf_counter(), Ledger()
                assert ahead is not None
                batch = ahead.result()
                ahead = reader.submit(self.task.batch, order[step + 1]) if step + 1 < len(order) else None
                wait([ahead] if ahead and self._takes_turns else [])
                self._within_memory(batch, ledger)
                ledger.made = made | {"whole": len(batch.positions) <= self._longest}
                ledger.seconds[TOTAL] = time.perf_counter() - start
                self._writing = self._writer.submit(self._commit, self._writing, number, ledger)
                yield len(batch.positions)
            self._wait()

    def attacked(self, condition: Condition, batch: Batch) -> tuple[list[Picture], list[Record]]:
        """One condition's pictures for a batch, and a record of notes for each. Nothing is written."""
        if self.saved:
            pictures = [self.saved.picture(*pair) for pair in zip(batch.positions, batch.pictures)]
            return pictures, [{} for _ in pictures]
        plan = condition.plan
        assert plan is not None
        if plan.attack.fit and condition not in self._fitted:
            self._fitted[condition] = read_fitted(self.folder.root / fitted_file(condition))
        fits = self._fitted.get(condition, [{}])
        if len(fits) == 1:
            return batch.attacked(condition, fits[0])
        results: dict[int, tuple[Picture, Record]] = {}
        for parity, fitted in enumerate(fits):
            if rows := [row for row, position in enumerate(batch.positions) if position % 2 == parity]:
                results.update(zip(rows, zip(*batch.part(rows).attacked(condition, fitted))))
        return [results[row][0] for row in sorted(results)], [results[row][1] for row in sorted(results)]

    def _within_memory(self, batch: Batch, ledger: Ledger) -> None:
        """After running out of memory, work in halves from then on."""
        length = len(batch.positions)
        if length <= self._longest:
            try:
                for condition in self.leaves:
                    self._finish(condition, batch, ledger)
                return
            except Exception as error:
                if not out_of_memory(error):
                    raise
                if length == 1:
                    item = self.task.items[batch.positions[0]]
                    cause = f"out of memory on this image alone ({item.size[1]}x{item.size[0]} px)"
                    raise OSError(errno.ENOMEM, cause, str(item.path)) from error
            self._longest = (length + 1) // 2
            torch.cuda.empty_cache()
        for start in range(0, length, longest := self._longest):
            self._within_memory(batch.part(range(start, min(start + longest, length))), ledger)

    def _finish(self, condition: Condition, batch: Batch, ledger: Ledger) -> None:
        if self._takes_turns:
            self._wait()
        start, reused = time.perf_counter(), batch.reused_seconds
        pictures, records = self.attacked(condition, batch)
        if condition.plan:
            ledger.seconds[ATTACK] += (spent := time.perf_counter() - start)
            # A condition is charged for the clean pass that it needs, also where another has made it already.
            ledger.seconds[str(condition.folder)] += spent + batch.reused_seconds - reused
        ledger.records[str(condition.folder)].update(zip(batch.positions, records))
        for victim in condition.victims or self.task.victims:
            for key, found in (
                (attacked_key, batch.predict(victim, pictures, condition.defence)),
                (clean_key, batch.clean(victim, condition.defence)),
            ):
                ledger.predictions[key(condition, victim)].update(zip(batch.positions, found))
        self._wait()  # so that at most one batch of pictures is queued
        self._writing = self._writer.submit(self._save, condition, batch, pictures, records)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _save(self, condition: Condition, batch: Batch, pictures: list[Picture], records: list[Record]) -> None:
        each, folder = self._encoders.map, condition.folder
        measure = partial(distances, with_ssim=condition.keeps_images or not condition.part)
        measured, files = each(measure, batch.pictures, pictures), []
        if condition.keeps_images:
            files.append(zip(map(partial(image_path, folder), batch.names), each(encode, pictures)))
        if condition.keeps_changes:
            changes = each(packed_change, batch.pictures, pictures)
            files.append(zip(map(partial(change_path, folder), batch.names), changes))
        for record, sizes in zip(records, measured):
            record.update(sizes)
        for path, content in chain(*files):
            self.folder.write(path, content)

    def _commit(self, images: Future | None, number: int, ledger: Ledger) -> None:
        if images:
            images.result()  # a batch whose images failed to be written is not finished
        self.folder.write(batch_file(number), ledger.serialised())
