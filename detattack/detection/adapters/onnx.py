"""The ONNX files that ultralytics and YOLOv5 export, run by onnxruntime. They only predict."""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torchvision.ops import box_convert

from detattack.core.boxes import ROW_COLUMNS, Detections
from detattack.core.pixels import Picture, Size, resize, to_tensor
from detattack.core.user_code import blaming
from detattack.detection.adapters import nms
from detattack.detection.adapters.base import Layout, Predictor
from detattack.detection.adapters.yolo_steps import in_picture, letterbox, masks_have_pixels, oriented_survivors
from detattack.errors import InputError
from detattack.settings import Model

_USUAL_SIDE = 640
"""For an export that does not record its size, as YOLOv5's do not."""
_TASKS_WITH_BOXES = ("detect", "obb", "segment", "pose")
_BOX, _SCORE, _LABEL, _ANGLE = slice(4), 4, 5, -1
"""The columns of an output's row. Before NMS, the objectness or the first class has the score's column."""
_ADVICE = "run it in a function of your own, and give that to detattack.wrap_predictor"
_FATAL_ONLY = 4
"""onnxruntime's log level. Its errors also come as exceptions."""


@dataclass(frozen=True)
class _Export:
    """What an export's metadata says.

    Args:
        names: the classes.
        stride: a dynamic input's sides must be multiples of this.
        side: the longer side that it was exported at, which is the one at which a dynamic export predicts.
        task: `detect`, `obb`, `segment` or `pose`.
        queries: whether it is an RT-DETR, which stretches the picture and gives boxes as fractions of it.
        final: whether the file selects its own detections, by NMS or with an end-to-end head.
        objectness: whether it comes from the YOLOv5 repository, whose rows have an objectness.
    """

    names: list[str]
    stride: int
    side: int
    task: str
    queries: bool
    final: bool
    objectness: bool

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> _Export:
        if not {"names", "stride"} <= set(metadata):
            raise InputError(f"has no class names and stride in its metadata, as ultralytics' exports have; {_ADVICE}")
        if (task := metadata.get("task", "detect")) not in _TASKS_WITH_BOXES:
            raise InputError(f"is a {task} model, which predicts no boxes")
        with blaming("its metadata cannot be read"):
            names, stride = ast.literal_eval(metadata["names"]), max(int(metadata["stride"]), 1)
            listed = [str(names[label]) for label in range(len(names))]
            side = int(np.max(ast.literal_eval(metadata.get("imgsz", str(_USUAL_SIDE)))))
            has_nms = ast.literal_eval(metadata.get("args", "{}")).get("nms")
        # Older exports do not name their head, but their description names the model.
        queries = "rtdetr" in metadata.get("head", metadata.get("description", "")).lower().replace("-", "")
        final = bool(has_nms) or metadata.get("end2end") == "True"
        return cls(listed, stride, side, task, queries, final, "task" not in metadata)


def _session(path: Path, device: torch.device) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # which would slow the attack beside it
    on_card = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    card = [("CUDAExecutionProvider", {"device_id": device.index or 0})] if on_card else []
    with blaming("onnxruntime cannot load it"):
        return onnxruntime.InferenceSession(path, options, providers=[*card, "CPUExecutionProvider"])


class OnnxPredictor(Predictor):
    """An export, with the preprocessing and NMS that ultralytics' predictor puts round it.

    Args:
        path: the file.
        settings: the user's settings for this model.
        device: it runs on a CUDA device only where onnxruntime was built for one.
    """

    def __init__(self, path: Path, settings: Model, device: torch.device) -> None:
        self._session, self.digest = _session(path, device), hashlib.sha256(path.read_bytes()).hexdigest()
        self._export = export = _Export.read(self._session.get_modelmeta().custom_metadata_map)
        self.names, self._multi_label = export.names, bool(settings.multi_label)
        self._input, *others = self._session.get_inputs()
        if others or len(self._input.shape) != 4 or self._input.shape[1] not in (1, 3):
            raise InputError(f"its input is not one batch of RGB or grey images; {_ADVICE}")
        height, width = self._input.shape[2:]
        self._dynamic = not isinstance(height, int)
        if self._dynamic:
            height = width = -(-(settings.imgsz or export.side) // export.stride) * export.stride
        elif settings.imgsz and not 0 <= max(height, width) - settings.imgsz < export.stride:
            raise InputError(f"takes only {width}x{height} px; for imgsz {settings.imgsz}, export it at that size")
        self._size: Size = height, width
        self._iou = nms.USUAL_IOU if settings.iou is None else settings.iou
        self.settings = {
            "imgsz": height if height == width else [height, width],
            **({} if export.final or export.queries else {"iou": self._iou}),
            "max_det": settings.max_det or nms.USUAL_MAX_DET,
        }
        with blaming("does not run as an export of ultralytics"):
            self._detect(np.zeros((height, width, 3), np.uint8))

    def _outputs(self, picture: Picture, layout: Layout) -> list[Tensor]:
        """One picture at a time, since a dynamically quantised model scales by the whole batch."""
        batch, channels = self._input.shape[:2]
        picture = picture if channels == 3 else cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
        inputs = layout.place(to_tensor([resize(picture, layout.size)])).numpy()
        inputs = inputs.astype(np.float16 if "float16" in self._input.type else np.float32)
        filled = inputs.repeat(batch if isinstance(batch, int) else 1, 0)
        return [torch.from_numpy(output[0]).float() for output in self._session.run(None, {self._input.name: filled})]

    def _detect(self, picture: Picture) -> Detections:
        size, export = (picture.shape[0], picture.shape[1]), self._export
        layout = letterbox(size, self._size, export.stride if self._dynamic else None)
        output, *others = self._outputs(picture, Layout(self._size, self._size) if export.queries else layout)
        rows, shapes, scores, labels = self._selected(output)
        if export.queries:
            return Detections(shapes, scores, labels).moved(size[::-1])
        found = in_picture(shapes, scores, labels, layout, size)
        if export.task == "segment":  # the predictor drops a detection whose mask is empty
            (prototypes,) = others
            return found[masks_have_pixels(prototypes, rows[:, -len(prototypes) :], found, layout, size)]
        return found

    def _selected(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output's rows that are detections, and their boxes, scores and labels."""
        export, iou, most = self._export, self._iou, self.settings["max_det"]
        # RT-DETR and older end-to-end exports do not say in their metadata whether their last column is a label.
        labelled = output.shape[1] == ROW_COLUMNS and not export.objectness and not output[:, _LABEL].frac().any()
        if export.final or labelled:
            rows = output[output[:, _SCORE] > nms.LOWEST_SCORE][:most]
            return rows, self._shapes(rows, centred=export.queries), rows[:, _SCORE], rows[:, _LABEL]
        rows = output if export.queries or export.objectness else output.T
        scores = rows[:, _SCORE + 1 :] * rows[:, _SCORE, None] if export.objectness else rows[:, _SCORE:]
        extra = scores.shape[1] - len(self.names)  # an angle, keypoints or mask weights
        if extra < 0 or (extra and export.task == "detect" and not export.objectness):
            raise InputError(f"its output of {tuple(output.shape)} does not fit its {len(self.names)} class names")
        index, labels = nms.ranked(scores[:, : len(self.names)], multi_label=self._multi_label)
        rows, scores = rows[index], scores[index, labels]
        shapes = self._shapes(rows, centred=True)
        kept: Tensor | slice = slice(most)
        if export.task == "obb":
            kept = oriented_survivors(shapes, labels, iou, most)
        elif not export.queries:
            kept = nms.survivors(shapes, scores, labels, iou, most)
        return rows[kept], shapes[kept], scores[kept], labels[kept]

    def _shapes(self, rows: Tensor, *, centred: bool) -> Tensor:
        if self._export.task == "obb":
            return torch.cat([rows[:, _BOX], rows[:, _ANGLE, None]], 1)
        return box_convert(rows[:, _BOX], "cxcywh", "xyxy") if centred else rows[:, _BOX]

    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        return [self._detect(picture) for picture in pictures]


def load(settings: Model, device: torch.device) -> Predictor:
    """The predictor of an `.onnx` file."""
    path = Path(settings.source)
    try:
        if not path.is_file():
            raise InputError("no such file")
        return OnnxPredictor(path, settings, device)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
