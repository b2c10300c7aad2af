"""The processes that torchrun started. They share the run folder and its locks, and nothing else.

There is no process group, with which mmdet's losses would all-reduce across images, and no rendezvous. A rank waits
only for work that another is doing, so a run finishes whichever of the ranks take part.
"""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among `count`, and its number on its own machine (`local`)."""

    rank: int = 0
    count: int = 1
    local: int = 0

    @classmethod
    def from_environment(cls) -> Ranks:
        """From torchrun's variables. Without them there is one rank."""
        return cls(
            *(int(os.environ.get(name, usual)) for name, usual in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0)))
        )

    def shares(self) -> list[int]:
        """Every rank's share of the batches, this one's first. It goes on to those that no other rank has taken up."""
        return [(self.rank + step) % self.count for step in range(self.count)]
