"""One run, from a task to a folder in which every batch is finished."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detattack.core.loop import gradients_on
from detattack.errors import InputError
from detattack.runs import reuse
from detattack.runs.condition import Condition
from detattack.runs.finished import FinishedRun
from detattack.runs.fitting import FittingData, fitted
from detattack.runs.folder import OtherRun, RunFolder, default_roots
from detattack.runs.identity import identity
from detattack.runs.ledger import TOTAL, Ledger, batch_file, fitted_file, image_path, is_whole
from detattack.runs.planning import plan_run
from detattack.runs.ranks import Ranks
from detattack.runs.saved import SavedImages
from detattack.runs.task import Task
from detattack.runs.worker import Worker


@contextmanager
def run(
    task: Task,
    ranks: Ranks,
    name: str,
    planner: Callable[[RunFolder], list[Condition]] | None = None,
    *,
    afresh: bool = False,
) -> Iterator[FinishedRun]:
    """Do whatever the run folder still lacks, and hold the folder while the caller writes the report.

    Args:
        task: the models, data and settings.
        ranks: this process's place among those that share the work.
        name: for the progress bar, and for the folder if the user named none.
        planner: gives the conditions where they depend on what the folder holds. By default the settings name them.
        afresh: make every batch again, once the stored ones have been shown to be this run's.
    """
    conditions, settings = [] if planner else plan_run(task), task.settings
    saved = SavedImages(settings.saved_images, task.items, settings.data.full_scale) if settings.saved_images else None
    fitting = FittingData.choose(task) if fitted(_leaves(conditions)) else None
    about = identity(task, fitting.other_items if fitting else [], saved.items if saved else [])
    batches, inputs = dict(enumerate(task.batches())), _inputs(task, saved, fitting)
    for root in [settings.out] if settings.out else default_roots(name, about):
        folder = RunFolder(root, about, ranks.rank)
        folder.refuse_overlap(*inputs)
        with ExitStack() as held, gradients_on():
            try:
                held.enter_context(folder.claimed())
                conditions = planner(folder) if planner else conditions
                worker = Worker(task, _leaves(conditions), folder, saved)
                earlier = _reusable(worker, batches, fitting)
            except OtherRun:
                if settings.out:
                    raise
                continue
            for number in earlier if afresh else ():
                (folder.root / batch_file(number)).unlink()
            _work(worker, batches, fitting, ranks, name, done=len(earlier))
            ledger, earlier_seconds = Ledger(), 0.0
            for number in sorted(batches, key=lambda number: number not in earlier):
                if not is_whole(path := folder.root / batch_file(number)):
                    raise InputError(f"{path}: is missing or damaged; run the command again")
                ledger.add(path)
                earlier_seconds = ledger.seconds[TOTAL] if number in earlier else earlier_seconds
            held.enter_context(folder.turn("report"))
            yield FinishedRun(folder, conditions, ledger, earlier_seconds if ranks.count == 1 else 0.0)
            return


def _leaves(conditions: Sequence[Condition]) -> list[Condition]:
    return [leaf for condition in conditions for leaf in condition.leaves()]


def _inputs(task: Task, saved: SavedImages | None, fitting: FittingData | None) -> tuple[list[Any], set[Path]]:
    """The files and folders that the user named, and the images that the run reads."""
    settings = task.settings
    named = [settings.data.path, settings.fit_data, *(model.config for model in task.models)]
    named += [model.source for model in task.models if isinstance(model.source, str)]
    named += [settings.attack.masks] if isinstance(settings.attack.masks, Path) else []
    items = (*task.items, *(saved.items if saved else ()), *(fitting.other_items if fitting else ()))
    return named, {item.path for item in items if item.path != settings.data.path}


def _reusable(worker: Worker, batches: dict[int, list[int]], fitting: FittingData | None) -> set[int]:
    """The numbers of the batches that the folder holds. If this run would make them otherwise, it is refused."""
    root = worker.folder.root
    stored = {number: positions for number, positions in batches.items() if is_whole(root / batch_file(number))}
    unfitted = [leaf for leaf in fitted(worker.leaves) if stored and not (root / fitted_file(leaf)).exists()]
    cause = f"it has lost {fitted_file(unfitted[0])}" if unfitted else reuse.what_changed(worker, stored, fitting)
    if cause:
        raise OtherRun(f"--out {root} holds another run: {cause}. It is left as it is; choose a new folder")
    return set(stored)


def _is_finished(worker: Worker, number: int, positions: list[int]) -> bool:
    names, root = [worker.task.items[i].name for i in positions], worker.folder.root
    images = (image_path(leaf.folder, name) for leaf in worker.leaves if leaf.keeps_images for name in names)
    return is_whole(root / batch_file(number)) and all((root / image).exists() for image in images)


def _work(
    worker: Worker, batches: dict[int, list[int]], fitting: FittingData | None, ranks: Ranks, name: str, done: int
) -> None:
    """Fit what needs it, and finish every batch, this rank's share first. `done` batches were stored before."""
    folder, task = worker.folder, worker.task
    if ranks.count > 1:
        folder.bind()  # so that a rank with other settings is refused now
    with folder.turn("fitting"):
        for leaf in fitted(worker.leaves):
            # No stored batch vouches for a fit that stands alone, unless another rank has just made it.
            if fitting and not ((done or ranks.count > 1) and (folder.root / fitted_file(leaf)).exists()):
                folder.write(fitted_file(leaf), fitting.fit(leaf))
    made = None
    for share in ranks.shares():
        with folder.turn(f"share-{share}"):
            mine = {n: batch for n, batch in batches.items() if n % ranks.count == share}
            if not (mine := {n: batch for n, batch in mine.items() if not _is_finished(worker, n, batch)}):
                continue
            (folder.root / "report.json").unlink(missing_ok=True)  # a folder has a report only when it is finished
            made = made or reuse.provenance(task, worker.leaves, fitting)
            hidden = task.settings.quiet or ranks.rank > 0
            with tqdm(total=sum(map(len, mine.values())), desc=name, unit="image", disable=hidden) as bar:
                for count in worker.work(mine, made):
                    bar.update(count)
