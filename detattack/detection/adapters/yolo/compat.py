"""Importing ultralytics without its side effects, and what old checkpoints need from today's classes."""

import builtins
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch
from torch import nn

from detattack.errors import InputError

OLDEST_SUPPORTED = "8.4.277"
"""As in pyproject.toml. The heads and losses of earlier releases have other interfaces."""

_QUIET = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
"""Read once, on import: no DNS probe, no analytics, no pip."""


@contextmanager
def _settings_file_kept() -> Iterator[None]:
    """On import, ultralytics rewrites a settings file that is missing, damaged or of another release.

    Those writes are discarded, and so are the messages that announce them. It still reads the user's file, and
    still writes it when they change a setting later.
    """
    plain_open, plain_replace, importing, silenced = builtins.open, os.replace, True, logging.root.manager.disable

    def is_guarded(file: Any) -> bool:
        return importing and Path(str(file)).name in ("settings.json", "settings.yaml")

    def guarded_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "w" in mode and is_guarded(file):
            file = os.devnull
        return plain_open(file, mode, *args, **options)

    def guarded_replace(source: Any, target: Any, **options: Any) -> None:
        if is_guarded(target):
            os.remove(source)
        else:
            plain_replace(source, target, **options)

    logging.disable(logging.ERROR)
    try:
        with (
            mock.patch("os.replace", guarded_replace),
            mock.patch("builtins.open", guarded_open),  # a fork of an earlier release writes the file in place
            mock.patch("io.open", guarded_open),
        ):
            yield
    finally:
        importing = False  # a module that was imported meanwhile may have kept one of the guards
        logging.disable(silenced)


@contextmanager
def without_side_effects() -> Iterator[None]:
    """For importing ultralytics or a fork. Their import changes the threads, printing, `torch.load` and more."""
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    try:
        with (
            mock.patch.dict(os.environ, _QUIET),  # which also takes back its OMP_NUM_THREADS=1
            mock.patch.multiple(torch, load=torch.load, save=torch.save),
            np.printoptions(),
            _settings_file_kept(),
        ):
            yield
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


with without_side_effects():
    from ultralytics import __version__ as version

    if _release(version) < _release(OLDEST_SUPPORTED):
        raise InputError(
            f"ultralytics {version} is installed, and detattack needs {OLDEST_SUPPORTED} or later; upgrade it. "
            "Checkpoints that older releases wrote will still load"
        )

    from ultralytics.nn import modules, tasks
    from ultralytics.utils import downloads, loss, metrics, ops, tal
    from ultralytics.utils.events import events

events.enabled = False  # where the user imported it first

RENAMED = {
    "ultralytics.nn.modules.block.Silence": nn.Identity,
    "ultralytics.nn.tasks.YOLOv10DetectionModel": tasks.DetectionModel,
}
"""Classes that checkpoints name and ultralytics no longer has."""

ADDED_ATTRIBUTES: dict[type, dict[str, Any]] = {nn.GELU: {"approximate": "none"}, nn.Hardswish: {"inplace": False}}
"""Attributes that torch's layers have gained, with the values that stand for their earlier behaviour."""


def query_loss(classes: int) -> nn.Module:
    """RT-DETR's training loss. Its module brings in every ultralytics model, so it is imported only when needed.

    Args:
        classes: their number.
    """
    with without_side_effects():
        from ultralytics.models.utils.loss import DETRLoss

    return DETRLoss(nc=classes, use_vfl=True)


__all__ = ["downloads", "loss", "metrics", "modules", "ops", "tal", "tasks", "version"]
