"""A task is a run's loaded models and data. This module has what detection and classification share."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import Attack, Job, Plan, Weights
from detattack.core.defences import Defence
from detattack.core.own_defences import load_defence
from detattack.core.pixels import Picture, Size, resize, same_size_batches, to_tensor
from detattack.core.randomness import global_seed
from detattack.core.transforms import Partners
from detattack.data.images import Item
from detattack.runs.condition import Condition, unique
from detattack.runs.ledger import Prediction, Record
from detattack.settings import DataSettings, Model, RunSettings

_CACHED_PARTNERS = 32


@dataclass
class Batch:
    """Images of one size, by their `positions` in the task. Their clean predictions serve all conditions."""

    task: Task
    positions: list[int]
    pictures: list[Picture]
    reused_seconds: float = 0.0
    """The time that reusing clean predictions has saved so far."""
    _clean: dict[tuple[int, Defence | None], tuple[list[Prediction], float]] = field(default_factory=dict)
    _reached: dict[Condition, list[Picture]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The images' names."""
        return [self.task.items[i].name for i in self.positions]

    def part(self, rows: Sequence[int]) -> Batch:
        """Some of the images, as a batch of their own."""
        return Batch(self.task, [self.positions[row] for row in rows], [self.pictures[row] for row in rows])

    def attacked(self, leaf: Condition, fitted: Weights) -> tuple[list[Picture], list[Record]]:
        """The pictures that a leaf's attack makes, and a record of notes for each.

        A rung of a ladder goes on from the one below, which must have been made for this batch just before.
        """
        assert leaf.plan is not None
        start = self._reached.pop(leaf.starts_from) if leaf.starts_from else None
        pictures, records = self.task.attack(leaf.plan, leaf.surrogates, self, fitted, start)
        if leaf.keeps_changes:
            self._reached[leaf] = pictures
        return pictures, records

    def predict(self, model: int, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        """What a model finds behind a defence, on `pictures` that stand for this batch's."""
        with global_seed(self.task.settings.attack.seed, self.task.device):  # for a model that draws random numbers
            return self.task.predict(model, self, pictures, defence)

    def clean(self, model: int, defence: Defence | None) -> list[Prediction]:
        """What a model finds behind a defence, on the clean pictures."""
        if (model, defence) in self._clean:
            self.reused_seconds += self._clean[model, defence][1]
        else:
            start = time.perf_counter()
            self._clean[model, defence] = self.predict(model, self.pictures, defence), time.perf_counter() - start
        return self._clean[model, defence][0]


class Task(ABC):
    """The models and data of a run, as the run loop sees them.

    Attributes:
        attacks: the table of attacks.
        auto: the attacks that `auto` tries.
        ladder: the attacks that an audit tries on each rung, with their steps.
        usual_eps: the L∞ budget where the user gives none.
        models: the attacked models in their order, and then the victims that are not among them.
        names: what reports call each of `models`.
        victims: the positions in `models` of those that are scored.
        items: the images.
        notes: what the reader of the report should know.
    """

    attacks: ClassVar[Mapping[str, Attack]]
    auto: ClassVar[Sequence[str]]
    ladder: ClassVar[Mapping[str, int]]
    usual_eps: float
    items: list[Item]

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.notes: list[str] = []
        self.models = list(settings.models)
        scored = []
        for victim in settings.victims or settings.models:
            if not any(_same(victim, model) for model in self.models):
                self.models.append(victim)
            scored.append(next(i for i, model in enumerate(self.models) if _same(victim, model)))
        self.victims = list(dict.fromkeys(scored))
        self.names = unique(_told_apart(self.models))

    @cached_property
    def defences(self) -> list[Defence | None]:
        """One for each that the user named, with None for `none`."""
        found = [load_defence(spec, to_tensor([self.picture(0)], self.device)) for spec in self.settings.defences]
        self.notes += [note for defence in found if defence for note in defence.notes]
        names = unique(defence.name if defence else "none" for defence in found)
        return [defence and replace(defence, name=name) for defence, name in zip(found, names)]

    def batches(self, among: Sequence[int] | None = None) -> list[list[int]]:
        """Positions in the items, or in `among`, which picks some of them.

        They are fixed by the data and the settings alone, so that a resumed or sharded run makes the same images.
        """
        items = self.items if among is None else [self.items[i] for i in among]
        return same_size_batches([item.size for item in items], self.batch_length)

    def batch_length(self, size: Size) -> int:
        """How many images of `size` are attacked at a time."""
        return self.settings.batch or self.usual_batch(size)

    def batch(self, positions: list[int]) -> Batch:
        """Read the images at `positions`."""
        return Batch(self, positions, [self.picture(i) for i in positions])

    def with_data(self, data: DataSettings) -> Self:
        """The same models on other data."""
        other = copy.copy(self)
        other.read(data)
        return other

    def partners(self, batch: Batch, kinds: np.ndarray, size: Size) -> Partners:
        """Draws images of `size` from the whole data set, among those whose entry in `kinds` differs."""
        picture = lru_cache(_CACHED_PARTNERS)(lambda i: resize(self.picture(i), size))

        def draw(row: int, stream: np.random.Generator) -> Tensor:
            others = np.flatnonzero(kinds != kinds[batch.positions[row]])
            return to_tensor([picture(int(stream.choice(others if len(others) else len(kinds))))], self.device)[0]

        return draw

    def obstacle(self, plan: Plan, surrogates: Sequence[int]) -> str | None:
        """What the models at `surrogates` lack for an attack, if anything."""
        return None

    @abstractmethod
    def read(self, data: DataSettings) -> None:
        """Read a data set, and set `items`."""

    @abstractmethod
    def picture(self, position: int) -> Picture:
        """One clean image."""

    @abstractmethod
    def usual_batch(self, size: Size) -> int:
        """The batch length where the user gives none."""

    @abstractmethod
    def targets(self, attack: Attack) -> Sequence[str | None]:
        """For an attack that takes a target: one for each condition."""

    @abstractmethod
    def check(self, plan: Plan, surrogates: Sequence[int]) -> None:
        """Refuse an attack that cannot work on the models at `surrogates`."""

    @abstractmethod
    def predict(self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None) -> list[Prediction]:
        """See `Batch.predict`."""

    @abstractmethod
    def job(self, plan: Plan, surrogates: Sequence[int], batch: Batch) -> Job:
        """The job on a batch, for an attack's `fit` to train on."""

    @abstractmethod
    def attack(
        self, plan: Plan, surrogates: Sequence[int], batch: Batch, fitted: Weights, start: list[Picture] | None
    ) -> tuple[list[Picture], list[Record]]:
        """See `Batch.attacked`."""


def _same(first: Model, second: Model) -> bool:
    """Whether two entries are one model with the same settings. A victim that is also attacked is loaded once."""
    files = [Path(model.source).resolve() for model in (first, second) if isinstance(model.source, str)]
    same_source = first.source is second.source or (len(files) == 2 and files[0] == files[1])
    return same_source and replace(first, source=None) == replace(second, source=None)


def _told_apart(models: Sequence[Model]) -> list[str]:
    """Files of one name, such as best.pt, also get the name of the nearest folder in which their paths differ."""
    names = [model.name or _default_name(model.source) for model in models]
    files = {i: Path(m.source).absolute() for i, m in enumerate(models) if isinstance(m.source, str) and not m.name}
    for name in set(names):
        twins = {i: path for i, path in files.items() if names[i] == name and path.is_file()}
        differing = (parts for parts in zip(*(reversed(path.parts) for path in twins.values())) if len(set(parts)) > 1)
        for (i, path), part in zip(twins.items(), next(differing, ())):
            names[i] = part if part == path.name else f"{part}/{name}"
    return names


def _default_name(source: Any) -> str:
    if isinstance(source, str):
        return Path(source).stem if Path(source).is_file() else Path(source).name
    if isinstance(source, tuple | list):  # a model with its processor
        return _default_name(source[0])
    wrappers = ("network", "module", "function", "model")
    wrapped = next((vars(source)[key] for key in wrappers if key in getattr(source, "__dict__", ())), source)
    return getattr(wrapped, "__name__", type(wrapped).__name__)
