"""Importing this module lets mmdet run on `mmcv-lite`. Where mmcv's compiled ops exist, it changes nothing."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NoReturn

import torchvision
from torch import Tensor

from detattack.errors import InputError


def _missing(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"this model needs mmcv's compiled op {name}; with mmcv-lite only NMS and RoIAlign are there")

    return refuse


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    return torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)


def _roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        _missing("roi_align with max pooling")()
    return torchvision.ops.roi_align(features, rois, output_size, spatial_scale, sampling_ratio, aligned)


if not all(find_spec(package) for package in ("mmcv", "mmengine", "mmdet")):
    raise InputError(
        'mmdetection models need the extra: pip install ".[mmdet]", or ".[mmdet,mmcv-lite]" if you have no mmcv'
    )

if find_spec("mmcv._ext") is None:
    _stand_in = sys.modules["mmcv._ext"] = module_from_spec(ModuleSpec("mmcv._ext", None))
    vars(_stand_in).update(__getattr__=_missing, nms=_nms)
    vars(importlib.import_module("mmcv.ops.roi_align"))["roi_align"] = _roi_align
    vars(sys.modules["mmcv.ops"])["roi_align"] = _roi_align
