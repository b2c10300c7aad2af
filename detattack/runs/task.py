"""What the run loop asks of a task, and what the two tasks share."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import Attack, Job, Weights
from detattack.core.defences import Defence, load_defence
from detattack.core.pixels import Picture, Size, resize, same_size_batches, to_tensor
from detattack.core.randomness import Randomness
from detattack.core.recipes import Recipe
from detattack.core.transforms import Partners
from detattack.data.images import Item
from detattack.options import Options
from detattack.runs.conditions import Condition, unique

Prediction = np.ndarray
Record = dict[str, Any]


@dataclass
class Batch:
    """Images of one size. Their clean predictions are made once, for all conditions."""

    task: "Task"
    positions: list[int]
    pictures: list[Picture]
    _clean: dict[tuple[int, Defence | None], tuple[list[Prediction], float]] = field(default_factory=dict)
    reused_seconds: float = 0.0
    """The time that `clean` has saved so far."""

    def rng(self, purpose: str) -> Randomness:
        return Randomness.seeded(self.task.options.seed, [(purpose, self.task.items[i].name) for i in self.positions])

    def clean(self, model: int, defence: Defence | None) -> list[Prediction]:
        if (model, defence) in self._clean:
            self.reused_seconds += self._clean[model, defence][1]
        else:
            start = time.perf_counter()
            self._clean[model, defence] = (
                self.task.predict(model, self, self.pictures, defence),
                time.perf_counter() - start,
            )
        return self._clean[model, defence][0]


@dataclass
class Scores:
    """One condition on one victim."""

    figures: dict[str, Any]
    per_image: list[Record]


class Task(ABC):
    kind: ClassVar[str]
    metric: ClassVar[str]
    """The headline figure."""
    attacks: ClassVar[Mapping[str, Attack]]
    auto: ClassVar[Sequence[str]]
    usual_eps: float
    items: list[Item]
    notes: list[str]

    def __init__(self, options: Options, device: torch.device, identities: Sequence[Any]) -> None:
        """`identities` has an entry for each model, then each victim: equal entries are loaded once."""
        self.options, self.device = options, device
        sources = [*options.model, *options.victim]
        first = [identities.index(identity) for identity in identities]
        # Every attacked model keeps its position; a victim that is one of them shares it.
        self.loaded = [i for i in range(len(sources)) if i < len(options.model) or first[i] == i]
        self.names = unique(_name(sources[i]) for i in self.loaded)
        self.model_names = self.names[: len(options.model)]
        scored = first[len(options.model) :] or first
        self.victims = [self.loaded.index(i) for i in dict.fromkeys(scored)]

    @cached_property
    def defences(self) -> list[Defence | None]:
        found = [load_defence(spec, to_tensor([self.picture(0)], self.device)) for spec in self.options.defence]
        names = unique(defence.name if defence else "none" for defence in found)
        return [defence and replace(defence, name=name) for defence, name in zip(found, names)]

    def batches(self) -> list[list[int]]:
        """Fixed by the data and the options alone, so that a resumed or sharded run makes the same images."""
        sizes = [item.size for item in self.items]
        return same_size_batches(sizes, lambda size: self.options.batch or self.usual_batch(size))

    def batch(self, positions: list[int]) -> Batch:
        return Batch(self, positions, [self.picture(i) for i in positions])

    def recipe(self, condition: Condition) -> Recipe:
        assert condition.attack is not None
        defence = condition.known_defence
        recipe = condition.attack.recipe
        if "steps" in condition.attack.reads:
            recipe = recipe.overridden(self.options.steps, self.options.step_size)
        return recipe.then(*defence.for_attack()) if defence else recipe

    def partners(self, batch: Batch, clean: Tensor, kinds: np.ndarray) -> Partners:
        """Draws from the whole data set, among the images whose entry in `kinds` differs."""
        picture = lru_cache(32)(lambda i: resize(self.picture(i), (clean.shape[2], clean.shape[3])))

        def draw(row: int, stream: np.random.Generator) -> Tensor:
            others = np.flatnonzero(kinds != kinds[batch.positions[row]])
            return to_tensor([picture(int(stream.choice(others if len(others) else len(kinds))))], clean.device)[0]

        return draw

    def fit(self, condition: Condition) -> Weights:
        """Train the condition's generator or pattern on seeded random batches."""
        assert condition.attack is not None and condition.attack.fit is not None
        source = self.with_data(self.options.fit_data) if self.options.fit_data else self
        stream = np.random.default_rng(self.options.seed)

        def draw() -> Job:
            size = source.items[stream.integers(len(source.items))].size
            same = [i for i, item in enumerate(source.items) if item.size == size]
            chosen = stream.permutation(same)[: self.options.batch or source.usual_batch(size)]
            return source.job(condition, source.batch(chosen.tolist()))[0]

        return condition.attack.fit(draw)

    def digests(self) -> dict[str, str]:
        """What must not change while a run is under way."""
        fitting = [self.with_data(self.options.fit_data)] if self.options.fit_data else []
        return {
            "model": digest(self.models_state()),
            "defence": digest([defence and defence.source for defence in self.defences]),
            "images": digest([(item.name, item.digest) for task in (self, *fitting) for item in task.items]),
            "labels": digest(self.labels_state()),
        }

    @abstractmethod
    def with_data(self, data: Path) -> "Task":
        """The same models on other data."""

    @abstractmethod
    def labels_state(self) -> Any: ...

    @abstractmethod
    def models_state(self) -> Any:
        """What decides the models' answers."""

    @abstractmethod
    def used_settings(self) -> dict[str, Any]:
        """The values that the models' own defaults gave to options."""

    @abstractmethod
    def usual_batch(self, size: Size) -> int: ...

    @abstractmethod
    def targets(self, attack: Attack) -> Sequence[str | None]:
        """One condition is made for each."""

    @abstractmethod
    def check(self, condition: Condition) -> None:
        """Refuse a condition that cannot work."""

    @abstractmethod
    def picture(self, position: int) -> Picture: ...

    @abstractmethod
    def predict(
        self, model: int, batch: Batch, pictures: list[Picture], defence: Defence | None
    ) -> list[Prediction]: ...

    @abstractmethod
    def job(self, condition: Condition, batch: Batch) -> tuple[Job, Callable[[Tensor], list[Picture]]]:
        """The job for an attack, and the way from its result to the pictures to save."""

    @abstractmethod
    def quality(self, victim: int, found: list[Prediction], clean: list[Prediction]) -> dict[str, Any]:
        """The `clean` or `adversarial` block of a report."""

    @abstractmethod
    def survival(self, victim: int, position: int, found: Prediction, clean: Prediction) -> float:
        """How much of one image's correct answer is left: the score that `auto` lowers."""

    @abstractmethod
    def success(
        self, condition: Condition, victim: int, clean: list[Prediction], found: list[Prediction], records: list[Record]
    ) -> Scores: ...

    @abstractmethod
    def results(self, victim: int, position: int, found: Prediction) -> list[Record]:
        """One image's rows in `clean.json` or `adversarial.json`."""

    @abstractmethod
    def caption(self, victim: int, found: Prediction) -> tuple[str, list[tuple[list[float], str]]]:
        """For the report's pictures: a line of text, and labelled boxes."""

    def extra_files(self, folder: Path) -> dict[str, Any]:
        """JSON files that the run folder holds once."""
        return {}


def identity(source: Any) -> Any:
    return Path(source).resolve() if isinstance(source, str) else id(source)


def _name(source: Any) -> str:
    if isinstance(source, str):
        return Path(source).stem if Path(source).is_file() else Path(source).name
    return type(getattr(source, "network", source)).__name__


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
