"""The common corruptions as rows for the tables of attacks."""

from functools import partial

import numpy as np

from detattack.core.attack import Attack, Job
from detattack.core.corruptions import CORRUPTIONS, corrupt
from detattack.core.loop import Perturbed
from detattack.core.pixels import Picture, to_pictures, to_tensor
from detattack.settings import USUAL_SEVERITY, AttackSettings


def _filter(name: str, picture: Picture, settings: AttackSettings, stream: np.random.Generator) -> Picture:
    return corrupt(picture, name, settings.severity or USUAL_SEVERITY, stream)


def _within_limits(name: str, job: Job) -> Perturbed:
    corrupted = [_filter(name, p, job.settings, stream) for p, stream in zip(to_pictures(job.clean), job.rng.streams)]
    return job.result(to_tensor(corrupted, job.clean.device))


CORRUPTION_ATTACKS = {
    name: Attack(
        summary=f"a corruption: {summary}",
        run=partial(_within_limits, name),
        filter=partial(_filter, name),
        combines=False,
        reads=("severity",),
        bounded=False,
        needs=(),
        native_size=True,
        may_give_up=True,
    )
    for name, summary in CORRUPTIONS.items()
}
