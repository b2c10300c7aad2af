"""Attacks that are fitted once, such as generators and universal patterns. None sees the images that it attacks."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save

from detattack.core.attack import Job, Plan, Weights
from detattack.core.randomness import global_seed
from detattack.data.images import Item
from detattack.errors import InputError
from detattack.runs.condition import Condition
from detattack.runs.task import Task
from detattack.settings import DataSettings

_LARGEST_POOL = 2000
"""Of the images that are read for fitting when the user names none. A default fit draws fewer."""
_TRIAL_STEPS = 2
_SECOND_HALF = "odd/"
"""In a fitted file, the prefix of the weights for the images at odd positions, where they have their own."""


@dataclass(frozen=True)
class FittingData:
    """The images that attacks are fitted on.

    Args:
        task: the run's models, on the data set that holds them.
        pools: their positions there. With one pool, one fit serves all images. With two, the scored images at even
            positions are attacked by a fit on the first, and those at odd positions by a fit on the second.
    """

    task: Task
    pools: Sequence[Sequence[int]]

    @classmethod
    def choose(cls, task: Task) -> FittingData:
        """The user's `fit_data`; or else the data's training split, or what `limit` left; or else the other half."""
        scored, given = {item.digest for item in task.items}, task.settings.fit_data
        for data in _sources(task.settings.data, given):
            source = None
            with suppress(*([InputError] if data.split == "train" else [])):  # the data may have no such split
                source = task.with_data(data)
            pool = [i for i, item in enumerate(source.items) if item.digest not in scored] if source else []
            if source and pool and (given or len(pool) >= len(task.items) / 2):
                task.notes.append(f"Fitting used {len(pool)} images of {data.path.name} that are not scored.")
                return cls(source, [pool])
        if given:
            raise InputError(f"--fit-data {given} holds only images that are scored; give other images")
        if len(task.items) < 2:
            raise InputError("this attack is fitted on other images than the one that it attacks; give --fit-data")
        task.notes.append(
            "No --fit-data was given, so each half of the images was attacked by a fit on the other half."
        )
        return cls(task, [range(1, len(task.items), 2), range(0, len(task.items), 2)])

    @property
    def other_items(self) -> list[Item]:
        """The images that are used for fitting and are not scored."""
        return [self.task.items[i] for i in self.pools[0]] if len(self.pools) == 1 else []

    def fit(self, condition: Condition) -> bytes:
        """The content of the condition's fitted file."""
        assert condition.plan is not None
        start = time.perf_counter()
        weights: Weights = {}
        for prefix, pool in zip(("", _SECOND_HALF), self.pools):
            weights |= {prefix + name: value for name, value in self._fit(condition.plan, condition, pool).items()}
        return save(weights, {"seconds": str(time.perf_counter() - start)})

    def trial(self, condition: Condition) -> str:
        """A hash of a very short fit, which changes when the way of fitting does."""
        assert condition.plan is not None
        short = replace(condition.plan, settings=replace(condition.plan.settings, steps=_TRIAL_STEPS))
        return hashlib.sha256(save(self._fit(short, condition, self.pools[0]))).hexdigest()

    def _fit(self, plan: Plan, condition: Condition, pool: Sequence[int]) -> Weights:
        assert plan.attack.fit is not None
        task, stream = self.task, np.random.default_rng(plan.settings.seed)

        def draw() -> Job:
            size = task.items[pool[int(stream.integers(len(pool)))]].size
            chosen = stream.permutation([i for i in pool if task.items[i].size == size])[: task.batch_length(size)]
            return task.job(plan, condition.surrogates, task.batch(chosen.tolist()))

        with global_seed(plan.settings.seed, task.device):
            return {name: tensor.cpu().contiguous() for name, tensor in plan.attack.fit(draw).items()}


def _sources(scored: DataSettings, given: Path | None) -> list[DataSettings]:
    """The data sets in which to look for images that are not scored, the best first."""
    if given and given.resolve() != scored.path.resolve():
        return [DataSettings(path=given, full_scale=scored.full_scale)]
    whole = replace(scored, limit=None, per_class=None, sample=_LARGEST_POOL)
    is_cut = scored.limit or scored.per_class or scored.sample
    return [replace(whole, split="train"), *([whole] if is_cut else [])]


def fitted(leaves: Sequence[Condition]) -> list[Condition]:
    """Those of the `leaves` whose attacks are fitted before they run."""
    return [leaf for leaf in leaves if leaf.plan and leaf.plan.attack.fit]


def read_fitted(path: Path) -> list[Weights]:
    """The weights in a fitted file: one set, or one for the images at even positions and one for those at odd."""
    stored = load_file(path)
    even = {name: value for name, value in stored.items() if not name.startswith(_SECOND_HALF)}
    odd = {name.removeprefix(_SECOND_HALF): value for name, value in stored.items() if name not in even}
    return [even, odd] if odd else [even]
