"""How a YOLO predicts: the user's settings first, then the model's own, then the usual ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detattack.core.pixels import Size
from detattack.detection.adapters import nms, yolo_steps
from detattack.detection.adapters.base import Layout
from detattack.detection.adapters.yolo.sources import Source
from detattack.errors import InputError
from detattack.settings import Model

ONE_TO_MANY, ONE_TO_ONE = "one-to-many", "one-to-one"

USUAL_IMGSZ = 640
LEAST_STRIDE = 32
"""Inputs are a multiple of this, even for a network whose coarsest level is finer."""
VAL_MAX_DET = 300

_YOLOV5_VAL_IOU = 0.6
_VAL_MARGIN = 0.5
"""In strides. `val` adds this to each side's length before it rounds up to the stride."""


@dataclass(frozen=True)
class Predicting:
    """The resolved settings of one model.

    Args:
        imgsz: the height and width into which a picture is fitted.
        stride: the network's input is a multiple of this.
        iou: the threshold of NMS.
        max_det: the most detections for one image.
        multi_label: whether one box may have several classes.
        agnostic: whether NMS compares boxes of different classes.
        classes: the only classes that are reported. None means all.
        like_val: whether to do as the framework's `val` does.
        yolov5: whether that framework is the YOLOv5 repository or a fork of it, and not the ultralytics package.
    """

    imgsz: Size
    stride: int
    iou: float
    max_det: int
    multi_label: bool
    agnostic: bool
    classes: tuple[int, ...] | None
    like_val: bool
    yolov5: bool

    @classmethod
    def resolved(cls, settings: Model, source: Source, stride: float, *, yolov5: bool) -> Predicting:
        """Combine the settings.

        Args:
            settings: the user's.
            source: the model's own.
            stride: of the network's coarsest level.
            yolov5: as in the class.
        """
        own, like_val, stride = source.overrides, bool(settings.like_val), max(int(stride), LEAST_STRIDE)
        if own.get("augment"):
            raise InputError("its overrides ask for test-time augmentation, which is not supported; remove `augment`")
        if own.get("tile"):
            raise InputError("its overrides ask for ultralytics' tiling; remove `tile` there, and give ours (--tile)")
        # Before release 6, YOLOv5 had `img_size`: the sizes for training and for testing.
        trained_at = source.training.get("imgsz") or _listed(source.training.get("img_size"))[-1]
        sides = _listed(settings.imgsz or own.get("imgsz") or trained_at or USUAL_IMGSZ)
        unit = LEAST_STRIDE if like_val and not yolov5 else stride
        height, width = (math.ceil(int(side) / unit) * unit for side in (sides[0], sides[-1]))
        usual_iou = _YOLOV5_VAL_IOU if like_val and yolov5 else nms.USUAL_IOU
        classes = own.get("classes")
        return cls(
            imgsz=(max(height, width),) * 2 if like_val else (height, width),
            stride=stride,
            iou=_first(settings.iou, own.get("iou"), usual_iou),
            max_det=settings.max_det or own.get("max_det") or (VAL_MAX_DET if like_val else nms.USUAL_MAX_DET),
            multi_label=bool(_first(settings.multi_label, like_val or own.get("multi_label"))),
            agnostic=bool(own.get("agnostic_nms")),
            classes=None if classes is None else tuple(sorted(map(int, _listed(classes)))),
            like_val=like_val,
            yolov5=yolov5,
        )

    def described(self, given: Model) -> dict[str, Any]:
        """For the report. Stored runs hash this, so all but the first three appear only where they are unusual.

        Args:
            given: the user's settings, which a run records by themselves.
        """
        height, width = self.imgsz
        unusual = {
            "multi_label": self.multi_label and not given.multi_label,
            "agnostic_nms": self.agnostic,
            "reported_classes": self.classes and list(self.classes),
            "like_val": self.like_val,
        }
        always = {"imgsz": height if height == width else [height, width], "iou": self.iou, "max_det": self.max_det}
        return always | {name: value for name, value in unusual.items() if value}

    def letterbox(self, size: Size) -> Layout:
        """How a picture of `size` is resized and padded when it is given alone.

        Args:
            size: the picture's height and width.
        """
        if not self.like_val:
            return yolo_steps.letterbox(size, self.imgsz, self.stride)
        side = self.imgsz[0]
        ratio = side / max(size)
        height, width = (min(math.ceil(length * ratio), side) for length in size)
        strides = (math.ceil(length / max(size) * side / self.stride + _VAL_MARGIN) for length in size)
        rows, columns = (count * self.stride - length for count, length in zip(strides, (height, width)))
        interpolation = "area" if self.yolov5 and ratio < 1 else "bilinear"
        padded = height + rows, width + columns
        return Layout((height, width), padded, rows // 2, columns // 2, interpolation=interpolation)


def chosen_head(settings: Model, source: Source, heads: Sequence[str]) -> str:
    """The head that predicts.

    Args:
        settings: the user's. A head that the model lacks is an error.
        source: the model, whose overrides may ask for a head.
        heads: those that the model has. The first is the one that ultralytics' predictor uses unless told otherwise.
    """
    if settings.head is None:
        nms_free = _first(source.overrides.get("end2end"), source.overrides.get("nms") is False)
        return ONE_TO_ONE if nms_free and ONE_TO_ONE in heads else heads[0]
    if settings.head not in heads:
        raise InputError(f"it has no {settings.head} head, only {' and '.join(heads)}")
    return settings.head


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _listed(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]
