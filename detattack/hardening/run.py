"""One hardening: the training, the new checkpoint, the audit of before and after, and the report."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from detattack.core.loop import gradients_on
from detattack.core.randomness import global_seed
from detattack.detection import perturb
from detattack.errors import InputError
from detattack.hardening import families, report
from detattack.hardening.course import Course, attack_options
from detattack.hardening.images import Images, choose_images
from detattack.in_loop import Hardening
from detattack.reports.result import Report
from detattack.runs.folder import RunFolder, default_roots
from detattack.runs.identity import digest, identity
from detattack.runs.ranks import Ranks
from detattack.settings import DataSettings, HardeningSettings, Model

type Audit = Callable[[tuple[Model, ...], DataSettings, Path], Report]
"""Audits models on some images, into a folder."""

_PATIENCE = timedelta(hours=3)
"""How long the other ranks wait while the first scores an epoch."""


def harden(settings: HardeningSettings, device: torch.device, ranks: Ranks, audit: Audit) -> Report:
    """Do whatever the folder still lacks, and return the report.

    Args:
        settings: what to do.
        device: where this rank trains.
        ranks: this process's place among those that train together. All of them must make the call.
        audit: runs the closing audit.
    """
    started = time.perf_counter()
    with families.as_checkpoint(settings.model) as model:
        settings = replace(settings, model=model)
        images = choose_images(settings, device)
        family, about = families.family_of(model, images.detector), _identity(settings, images)
        perturb.check(Hardening(**attack_options(settings)).plan, images.detector, images.training.names[0])
        folder = RunFolder(settings.out or next(default_roots("harden", about)), about, ranks.rank)
        named = model.source, model.config, settings.data.path, settings.val.path
        folder.refuse_overlap(named, {item.path for item in (*images.training.items, *images.val.items)})
        with folder.claimed():
            course, hardened = (
                Course(settings, images, folder, ranks, partial(family.serialise, model)),
                folder.root / family.file,
            )
            with _together(ranks, device):
                if course.done < settings.epochs:
                    with closing(course), gradients_on(), global_seed(settings.seed, device):
                        family.train(course)
                if ranks.rank == 0:
                    _deliver(course, folder, hardened)
            pair = replace(model, name="original"), replace(model, source=str(hardened), name="hardened")
            audited = audit(pair, images.audited, folder.root / report.AUDIT)
            with folder.turn("report"):
                course.reload()  # only the first rank has scored the epochs
                return report.write(folder, audited, course, hardened.name, images.notes, time.perf_counter() - started)


def _deliver(course: Course, folder: RunFolder, hardened: Path) -> None:
    if not (best := course.checkpoint(course.best_epoch)).exists():
        raise InputError(f"{best}: is missing, and held the best epoch; choose a new --out")
    folder.write(hardened, best.read_bytes())


def _identity(settings: HardeningSettings, images: Images) -> dict[str, Any]:
    """That of a run on the training images, with what hardening adds."""
    about, val = identity(images.training, [], []), identity(images.val, [], [])
    given = attack_options(settings) | {name: getattr(settings, name) for name in ("epochs", "lr", "distil", "batch")}
    own = {name: value for name, value in given.items() if value is not None}
    about["settings"] |= own | {"val_sample": settings.val.sample}
    return about | {"validation data": digest([val["images"], val["labels"]])}


@contextmanager
def _together(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """A process group for the training alone. No rank leaves before the first has written the checkpoint."""
    if ranks.count == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    distributed.barrier()  # so that all have read the folder before any writes
    yield
    distributed.barrier()
    if ours:
        distributed.destroy_process_group()
        gc.collect()  # a model's parallel wrapper keeps the group's threads alive, which may abort the exit
