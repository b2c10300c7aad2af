"""Importing this module imports ultralytics without its side effects."""

import os
from unittest import mock

import cv2
import numpy as np
import torch

# These are read once, on import: no DNS probe, no analytics, no pip. The user's settings file is not involved.
_QUIET = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
_threads = torch.get_num_threads(), cv2.getNumThreads()

with mock.patch.dict(os.environ, _QUIET), np.printoptions():  # also takes back its OMP_NUM_THREADS=1
    from ultralytics.nn import modules, tasks
    from ultralytics.utils import downloads, loss, tal
    from ultralytics.utils.events import events

events.enabled = False  # where the user imported it first
torch.set_num_threads(_threads[0])
cv2.setNumThreads(_threads[1])

__all__ = ["downloads", "loss", "modules", "tal", "tasks"]
