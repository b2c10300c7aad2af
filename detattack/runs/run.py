"""One run, from checked options to its report."""

import os
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detattack.core.loop import gradients_on
from detattack.errors import InputError
from detattack.options import FILE_OPTIONS, Options
from detattack.runs.conditions import SAVED, Condition, plan, slug
from detattack.runs.folder import RunFolder, default_root
from detattack.runs.ledger import Ledger, image_path
from detattack.runs.ranks import Ranks
from detattack.runs.report import Reporter
from detattack.runs.saved import SavedImages
from detattack.runs.task import Task, digest
from detattack.runs.worker import Worker, batch_file

# Files are identified by their content, so a run may move with its data. The others change no result.
_NOT_SETTINGS = FILE_OPTIONS | {"out", "fail_under", "threads", "quiet", "device"}


def _identity(task: Task, saved: SavedImages | None) -> dict[str, Any]:
    given = {f.name: value for f in fields(Options) if (value := getattr(task.options, f.name)) != f.default}
    settings = {name: value for name, value in given.items() if name not in _NOT_SETTINGS}
    settings |= {
        "device": task.device.type,
        "defence": [defence and defence.name for defence in task.defences],
        "victim": task.victims,
    }
    attacked = {"attacked images": digest([item.digest for item in saved.items])} if saved else {}
    return {"settings": settings, **task.digests(), **attacked}


def _inputs(task: Task, saved: SavedImages | None) -> set[Path]:
    options = task.options
    files = [Path(source) for source in (*options.model, *options.victim) if isinstance(source, str)]
    given = (options.data, options.fit_data, *options.config, *files)
    items = (item for item in (*task.items, *(saved.items if saved else ())) if item.path != options.data)
    return {path for path in given if path} | {item.path.parent for item in items}


def _finished(folder: RunFolder, number: int, names: list[str], leaves: list[Condition]) -> float | None:
    """The time that a batch took, if all its files are there."""
    images = (image_path(leaf, name) for leaf in leaves if leaf.keeps_images for name in names)
    seconds = Ledger().read(folder.root / batch_file(number))
    return seconds if seconds is not None and all((folder.root / image).exists() for image in images) else None


@gradients_on()
def run(task: Task, ranks: Ranks, started: float) -> dict[str, Any]:
    """Do whatever the run folder still lacks, and return the report. `started` is a `perf_counter` reading."""
    options = task.options
    conditions = plan(task)
    leaves = [leaf for condition in conditions for leaf in condition.leaves()]
    saved = SavedImages(options.images, task.items) if options.images else None
    for leaf in [] if saved else leaves:
        task.check(leaf)
    identity = _identity(task, saved)
    name = slug("+".join(options.attack) or SAVED)
    folder = RunFolder(Path(os.path.abspath(options.out or default_root(name, identity))), identity, ranks.rank)
    folder.refuse_overlap(_inputs(task, saved))
    batches, worker = task.batches(), Worker(task, leaves, folder, saved)
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(folder.claimed())
            worker.fit()
        if ranks.from_first("identity", digest(identity)) != digest(identity) or not folder.state.is_dir():
            raise InputError("every rank needs the same options, models and data, and --out on a shared file system")
        earlier = [_finished(folder, n, [task.items[i].name for i in batch], leaves) for n, batch in enumerate(batches)]
        ranks.meet("surveyed")
        open_numbers = [number for number, seconds in enumerate(earlier) if seconds is None]
        mine = {number: batches[number] for number in open_numbers[ranks.rank :: ranks.count]}
        hidden = options.quiet or ranks.rank > 0 or not mine
        with tqdm(total=sum(map(len, mine.values())), desc=name, unit="image", disable=hidden) as bar:
            for count in worker.work(mine):
                bar.update(count)
        ranks.meet("attacked")
        if ranks.rank == 0:
            ledger = Ledger()
            for number in range(len(batches)):
                if ledger.read(folder.root / batch_file(number)) is None:
                    raise InputError(
                        f"{folder.root / batch_file(number)}: is missing or damaged; run the command again"
                    )
            Reporter(task, folder, ledger, started - sum(filter(None, earlier))).write(conditions)
        ranks.from_first("reported")
        ranks.meet("finished", leaving=True)
        return folder.read_report()
