"""The processes that torchrun started. They share the run folder, and only ever wait for each other."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import distributed


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local: int = 0
    store: Any = None

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Only a key-value store is opened. With a process group, mmdet's losses would all-reduce across images."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        store, rank, count = next(distributed.rendezvous("env://"))
        store.set_timeout(timedelta(days=20))  # torchrun itself ends the others when a rank is lost
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        runs = store.add(f"detattack/{attempt}/runs-of-{rank}", 1)
        store = distributed.PrefixStore(f"detattack/{attempt}/{runs}", store)
        return cls(rank, count, int(os.environ.get("LOCAL_RANK", 0)), store)

    def from_first(self, key: str, value: str = "") -> str:
        """Rank 0 gives `value`; the others wait for it."""
        if self.store is None:
            return value
        if self.rank == 0:
            self.store.set(key, value)
        return self.store.get(key).decode()

    def meet(self, key: str, *, leaving: bool = False) -> None:
        """Wait for all ranks. When `leaving`, only rank 0 waits, since the store may end with it."""
        if self.store is None:
            return
        self.store.set(f"{key}/{self.rank}", "")
        if self.rank == 0 or not leaving:
            self.store.wait([f"{key}/{rank}" for rank in range(self.count)])
