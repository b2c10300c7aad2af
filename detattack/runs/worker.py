"""Attacking batches: one thread reads ahead, and one writes and measures behind."""

import errno
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import PurePosixPath

import torch
from safetensors.torch import load_file, save

from detattack.core.attack import Weights
from detattack.core.pixels import Picture, distances
from detattack.data.images import encode
from detattack.errors import out_of_memory
from detattack.runs.conditions import Condition
from detattack.runs.folder import RunFolder
from detattack.runs.ledger import ATTACK, TOTAL, Ledger, attacked_key, clean_key, image_path
from detattack.runs.saved import SavedImages
from detattack.runs.task import Batch, Record, Task


def batch_file(number: int) -> PurePosixPath:
    return PurePosixPath("state") / f"batch-{number:06}.safetensors"


def fitted_file(condition: Condition) -> PurePosixPath:
    return condition.folder / "fitted.safetensors"


class Worker:
    def __init__(self, task: Task, leaves: Sequence[Condition], folder: RunFolder, saved: SavedImages | None) -> None:
        self.task, self.leaves, self.folder, self.saved = task, leaves, folder, saved
        self._fitted: dict[Condition, Weights] = {}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future | None = None
        self._most = len(task.items)

    def fit(self) -> None:
        """Train each generator or pattern that the folder does not hold yet."""
        for condition in self.leaves:
            if condition.attack and condition.attack.fit and not (self.folder.root / fitted_file(condition)).exists():
                start = time.perf_counter()
                weights = {name: tensor.cpu().contiguous() for name, tensor in self.task.fit(condition).items()}
                self.folder.write(fitted_file(condition), save(weights, {"seconds": str(time.perf_counter() - start)}))

    def work(self, batches: dict[int, list[int]]) -> Iterator[int]:
        """Finish the numbered batches, yielding each one's number of images."""
        order = list(batches.values())
        with ThreadPoolExecutor(1) as reader, self._writer:
            ahead = reader.submit(self.task.batch, order[0]) if order else None
            for step, number in enumerate(batches):
                start, ledger = time.perf_counter(), Ledger()
                assert ahead is not None
                batch = ahead.result()
                ahead = reader.submit(self.task.batch, order[step + 1]) if step + 1 < len(order) else None
                self._within_memory(batch, ledger)
                ledger.seconds[TOTAL] = time.perf_counter() - start
                self._writing = self._writer.submit(self._commit, self._writing, number, ledger)
                yield len(batch.positions)
            self._wait()

    def _within_memory(self, batch: Batch, ledger: Ledger) -> None:
        """After running out of memory, work in halves from then on."""
        size = len(batch.positions)
        if size <= self._most:
            try:
                for condition in self.leaves:
                    self._attack(condition, batch, ledger)
                return
            except Exception as error:
                if not out_of_memory(error):
                    raise
                if size == 1:
                    name = self.task.items[batch.positions[0]].path
                    raise OSError(
                        errno.ENOMEM, "out of memory on this image alone; lower --imgsz, or free memory", str(name)
                    ) from error
            self._most = (size + 1) // 2
            torch.cuda.empty_cache()
        for start in range(0, size, most := self._most):
            part = slice(start, start + most)
            self._within_memory(Batch(self.task, batch.positions[part], batch.pictures[part]), ledger)

    def _attack(self, condition: Condition, batch: Batch, ledger: Ledger) -> None:
        task = self.task
        notes: dict[str, list] = {}
        if self.saved:
            pictures = [self.saved.picture(position, clean) for position, clean in zip(batch.positions, batch.pictures)]
        else:
            assert condition.attack is not None
            if condition.attack.fit and condition not in self._fitted:
                self._fitted[condition] = load_file(self.folder.root / fitted_file(condition))
            start, reused = time.perf_counter(), batch.reused_seconds
            job, restore = task.job(condition, batch)
            job.fitted = self._fitted.get(condition, {})
            result = condition.attack.run(job)
            pictures, notes = restore(result.images), result.notes
            spent = time.perf_counter() - start
            ledger.seconds[ATTACK] += spent
            # A condition is charged for the clean pass that it needs, also where another has made it already.
            ledger.seconds[str(condition.folder)] += spent + batch.reused_seconds - reused
        records = [{key: values[row] for key, values in notes.items()} for row in range(len(pictures))]
        ledger.records[str(condition.folder)].update(zip(batch.positions, records))
        self._wait()  # so that at most one batch of pictures is queued
        self._writing = self._writer.submit(self._save, condition, batch, pictures, records)
        for victim in task.victims:
            found = task.predict(victim, batch, pictures, condition.defence)
            ledger.predictions[attacked_key(condition, victim)].update(zip(batch.positions, found))
            ledger.predictions[clean_key(condition, victim)].update(
                zip(batch.positions, batch.clean(victim, condition.defence))
            )

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _save(self, condition: Condition, batch: Batch, pictures: list[Picture], records: list[Record]) -> None:
        for position, clean, attacked, record in zip(batch.positions, batch.pictures, pictures, records):
            record.update(distances(clean, attacked))
            if condition.keeps_images:
                self.folder.write(image_path(condition, self.task.items[position].name), encode(attacked))

    def _commit(self, images: Future | None, number: int, ledger: Ledger) -> None:
        if images:
            images.result()  # a batch whose images failed to be written is not finished
        self.folder.write(batch_file(number), ledger.serialised())
