"""Which of a set's images a run takes: all, the first few, or a seeded sample."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from detattack.errors import InputError


@dataclass(frozen=True)
class Subset:
    """The settings of `--limit`, `--sample` and `--seed`."""

    limit: int | None = None
    sample: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.limit is not None and self.sample is not None:
            raise InputError("--limit and --sample both choose the images; give one of them")

    def of(self, names: Sequence[str]) -> list[str]:
        """The chosen names, in the order given.

        Args:
            names: the names of all the set's images.
        """
        if self.sample is None:
            return list(names[: self.limit])
        drawn = set(shuffled(names, ("sample", self.seed))[: self.sample])
        return [name for name in names if name in drawn]


def shuffled(names: Iterable[str], seed: object) -> list[str]:
    """The names in an order that depends on nothing but themselves and the seed, on any machine.

    Args:
        names: in any order.
        seed: any value whose `repr` is stable.
    """
    return sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
