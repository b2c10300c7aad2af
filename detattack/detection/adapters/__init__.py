"""One adapter for each framework. A framework is imported only when one of its models is loaded."""

from pathlib import Path

import torch

from detattack.detection.adapters.base import Detector, Inference
from detattack.errors import InputError


def load_detector(
    source: object,
    device: torch.device,
    inference: Inference | None = None,
    *,
    config: Path | None = None,
    model_code: Path | None = None,
) -> Detector:
    """From a checkpoint, a name that ultralytics downloads, or a live model, which is copied and left as it is."""
    if isinstance(source, Detector):
        return source
    inference = inference or Inference()
    with torch.inference_mode(False):
        if config or any(kind.__module__.startswith("mmdet.") for kind in type(source).__mro__):
            from detattack.detection.adapters import mmdet_loading

            return mmdet_loading.load(source, config, device, inference)
        if not isinstance(source, str | Path | torch.nn.Module):
            raise InputError(f"a {type(source).__name__} is not a detector: give a checkpoint or a live model")
        from detattack.detection.adapters import yolo_loading

        return yolo_loading.load(source, model_code, device, inference)
