"""Choosing the device and the number of threads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from detattack.errors import InputError, first_line


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """The device that `--device` names, and by default CUDA when present.

    Under torchrun, the ranks of a machine take its cards in turn by `local_rank`, beginning with the named one.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(f"cuda:{name}" if name.isdecimal() else name)
    except RuntimeError as error:
        raise InputError(f"--device {name}: expected cpu, cuda or cuda:N ({first_line(error)[:60]})") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"--device {name}: only cpu and cuda are supported")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: this machine has {torch.cuda.device_count()} usable CUDA devices")
    return torch.device("cuda", ((device.index or 0) + local_rank) % torch.cuda.device_count())


def usable_processors() -> int:
    """How many logical processors this process may run on."""
    return os.process_cpu_count() or 1


def _lowered_by_ultralytics() -> bool:
    """It sets OMP_NUM_THREADS=1 on import, and another count when it predicts. A launcher's choice is kept."""
    utils = sys.modules.get("ultralytics.utils")
    return (
        utils is not None
        and "OMP_NUM_THREADS" in os.environ
        and "OMP_NUM_THREADS" not in psutil.Process().environ()
        and torch.get_num_threads() in (1, utils.NUM_THREADS)
    )


@contextmanager
def cpu_threads(count: int | None) -> Iterator[None]:
    """Use `count` threads for a while, or undo ultralytics' lowering. The caller's setting comes back."""
    before = torch.get_num_threads()
    if count is None and _lowered_by_ultralytics():
        count = min(psutil.cpu_count(logical=False) or 1, usable_processors())
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
