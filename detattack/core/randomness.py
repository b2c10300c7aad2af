"""Random numbers drawn for each image alone, so that an image's result does not depend on its batch."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class Randomness:
    """One stream for each image of a batch."""

    def __init__(self, streams: Sequence[np.random.Generator]) -> None:
        self.streams = streams

    @classmethod
    def seeded(cls, seed: int, names: Iterable[object]) -> Randomness:
        """A stream for each of the `names`, decided by it and `seed` alone."""
        digests = (hashlib.sha256(ascii((seed, name)).encode()).digest() for name in names)
        return cls([np.random.default_rng(list(digest)) for digest in digests])

    @classmethod
    def for_purpose(cls, purpose: str, seed: int, names: Iterable[object]) -> Randomness:
        """The same for one `purpose`, so that an attack never sees the draws with which its defence is scored."""
        return cls.seeded(seed, [(purpose, name) for name in names])

    def __getitem__(self, index: Iterable[int]) -> Randomness:
        return Randomness([self.streams[i] for i in index])

    def seeds(self) -> list[int]:
        """A fresh seed from each stream."""
        return [int(stream.integers(2**31)) for stream in self.streams]

    def numbers(self, *shape: int) -> Tensor:
        """A small (batch, *shape) tensor of uniform numbers in [0, 1), on the CPU."""
        return torch.from_numpy(np.stack([stream.random(shape, dtype=np.float32) for stream in self.streams]))

    def uniform(self, like: Tensor) -> Tensor:
        """Uniform pixel noise in [0, 1), made on the device of `like`."""
        noise = torch.empty_like(like)
        for image, seed in zip(noise, self.seeds()):
            image.uniform_(generator=torch.Generator(like.device).manual_seed(seed))
        return noise

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal pixel noise, made on the device of `like`."""
        return torch.erfinv((2 * self.uniform(like) - 1).clamp_(min=-1 + 1e-7)) * 2**0.5


@contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed code that draws from a global generator, and give the caller's state back."""
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])
