"""Keeping a GPU busy and exact: copies that the host does not wait for, and float32 that is not TF32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_CACHED_CONSTANTS = 256


def sent(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A few numbers from the host, on the device of `like`. `new_tensor` would wait for all that a GPU has queued.

    Args:
        values: a nest of numbers, an array or a tensor on the CPU.
        like: gives the device, and the type unless `dtype` does.
        dtype: of the result.
    """
    return torch.as_tensor(values, dtype=dtype or like.dtype).to(like.device, non_blocking=True)


def constant(values: tuple | float, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `sent`, for values that every step needs again. The result is shared, and must not be changed."""
    return _constant(values, like.device, dtype or like.dtype)


@lru_cache(_CACHED_CONSTANTS)
@torch.inference_mode(False)
def _constant(values: tuple | float, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Switch off autocast for a while, and the TF32 with which a GPU rounds float32 factors to ten bits."""
    cudnn: Any = torch.backends.cudnn  # whose `conv` is not in torch's types
    switches = (cudnn.conv, torch.backends.cuda.matmul) if device.type == "cuda" else ()
    with ExitStack() as restore, torch.autocast(device.type, enabled=False):
        for owner in switches:
            restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = "ieee"
        yield
