"""Loading a torchvision detector: a live model, or `torchvision:NAME` with its stock COCO weights."""

from typing import Any

import torch
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from detattack.core.modules import frozen_copy
from detattack.core.user_code import blaming
from detattack.detection.adapters.base import Detector
from detattack.detection.adapters.torchvision.dense import FCOSDetector, RetinaNetDetector, SSDDetector
from detattack.detection.adapters.torchvision.two_stage import TwoStageDetector
from detattack.errors import InputError, unknown
from detattack.settings import Model

_ADAPTERS: dict[type, Any] = {
    GeneralizedRCNN: TwoStageDetector,
    detection.RetinaNet: RetinaNetDetector,
    detection.FCOS: FCOSDetector,
    SSD: SSDDetector,
}


def load(settings: Model, device: torch.device) -> Detector:
    """The adapter of a Faster, Mask or Keypoint R-CNN, RetinaNet, FCOS, SSD or SSDLite."""
    source = settings.source
    model = frozen_copy(_stock(source.removeprefix("torchvision:")) if isinstance(source, str) else source, device)
    try:
        adapter = next((adapter for kind, adapter in _ADAPTERS.items() if isinstance(model, kind)), None)
        if adapter is None:
            raise InputError("it only holds a torchvision detector; give that detector itself, or use wrap_module")
        with blaming("does not run as a torchvision detector"):
            return adapter(model, settings)
    except InputError as error:
        raise InputError(f"the {type(model).__name__} model: {error}") from error


def _stock(name: str) -> Any:
    if name not in (known := models.list_models(detection)):
        raise unknown("torchvision detector", name, known)
    with blaming(f"torchvision:{name}: its weights cannot be downloaded"):
        return models.get_model(name, weights="DEFAULT")
