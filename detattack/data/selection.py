"""Which of a set's images a run takes, and at what scale they are read."""

import hashlib
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detattack.data import depth
from detattack.data.files import name_files, once
from detattack.data.images import Item, check_images, levels_of
from detattack.errors import InputError, some

PROBE = 200
"""How many files, spread evenly over a whole set, are asked about what must not depend on the subset."""


class Taken(NamedTuple):
    """The checked images of a run."""

    items: list[Item]
    full_scale: float | None
    notes: list[str]


@dataclass(frozen=True)
class Selection:
    """The settings of `--limit`, `--sample`, `--seed` and `--full-scale`."""

    limit: int | None = None
    sample: int | None = None
    seed: int = 0
    full_scale: float | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.sample is not None:
            raise InputError("--limit and --sample both choose the images; give one of them")
        for option, value in (("limit", self.limit), ("sample", self.sample), ("full-scale", self.full_scale)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{option} must be above 0, not {value}")

    def of(self, names: Sequence[str], classes: Mapping[str, str] | None = None) -> list[str]:
        """The chosen names, in the order given.

        Args:
            names: those of all the set's images.
            classes: each name's class. With it, `limit` takes from the classes in turn.
        """
        if self.sample is not None:
            chosen = set(shuffled(names, ("sample", self.seed))[: self.sample])
        else:
            seen, turns = Counter[str](), {}
            for name in names:
                group = classes[name] if classes else ""
                turns[name] = seen[group]
                seen[group] += 1
            chosen = set(sorted(names, key=turns.__getitem__)[: self.limit])
        return [name for name in names if name in chosen]

    def check(self, files: Mapping[str, Path], whole_set: Sequence[Path]) -> Taken:
        """Checks the chosen images, and settles their scale.

        Args:
            files: each chosen image's file, under its name.
            whole_set: all the set's image files.
        """
        items = check_images(files)
        deep = {item.path: item.levels for item in items if item.levels}
        probed = spread(whole_set, PROBE) if deep and not self.full_scale else []
        others = {path: found for path in probed if path not in deep and (found := levels_of(path))}
        return Taken(items, *depth.set_scale(deep, others, self.full_scale))

    def take(self, paths: Sequence[Path], root: Path | None = None, labelled: Container[Path] = ()) -> Taken:
        """Names, chooses and checks images. One that several paths lead to is taken once.

        Args:
            paths: all the set's image files.
            root: the folder that names start from; by default the files' common one.
            labelled: the paths that have a label file.
        """
        files, notes = distinct(paths, labelled)
        names = name_files(files, root)
        taken = self.check({name: files[names[name]] for name in self.of(list(names))}, files)
        return taken._replace(notes=notes + taken.notes)


def distinct(paths: Sequence[Path], preferred: Container[Path] = ()) -> tuple[list[Path], list[str]]:
    """One path for each image, and a note that names the others.

    Args:
        paths: several of which may lead to one file.
        preferred: paths that go before all others.
    """
    files = once(paths, preferred)
    repeats = sorted(path.name for path in set(paths) - set(files))
    return files, [f"Left out, as further paths to images that the set has already: {some(repeats)}."] * bool(repeats)


def spread[T](values: Sequence[T], count: int | None) -> list[T]:
    """Values at even steps.

    Args:
        values: to take from.
        count: how many; None takes all.
    """
    if count is None or count >= len(values):
        return list(values)
    return [values[i * len(values) // count] for i in range(count)]


def shuffled(names: Iterable[str], seed: object) -> list[str]:
    """The names in an order that depends on nothing but themselves and the seed, on any machine.

    Args:
        names: in any order.
        seed: any value whose `repr` is stable.
    """
    return sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
