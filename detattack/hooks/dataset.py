"""What AttackHook needs to know of the data set that a loop evaluates: its images' names, labels and masks."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from detattack.core.boxes import Detections, as_xywh
from detattack.data.annotations import Row, Truth
from detattack.data.counterparts import files_by_name
from detattack.data.files import folded, name_files
from detattack.detection.adapters.mmdet import batches
from detattack.detection.adapters.mmdet.base import as_detections
from detattack.detection.adapters.mmdet.batches import Frame
from detattack.detection.adapters.mmdet.pipeline import Pipeline
from detattack.detection.masks import read_mask
from detattack.errors import InputError
from detattack.options import Options


class EvaluatedData:
    """The data set of a validation or test loop.

    Args:
        dataset: mmengine's.
        options: the hook's, of which `masks` and `ground_truth` are read.

    Attributes:
        classes: the data set's.
        pipeline: its pipeline.
    """

    def __init__(self, dataset: Any, options: Options) -> None:
        steps = batches.steps_of(dataset)
        self.classes, self.pipeline = dataset.metainfo.get("classes"), Pipeline(steps)
        self._scales_labels = batches.labels_need_scaling(steps)
        if options.ground_truth and self._scales_labels is None:
            raise InputError(
                "ground_truth=True needs LoadAnnotations before every resize of the pipeline, or after all"
            )
        self._mask_folder = options.masks
        self._masks = files_by_name(options.masks) if isinstance(options.masks, Path) else None
        self._names = _image_names(dataset)

    def frames(self, batch: dict[str, Any]) -> list[Frame]:
        """The images of a batch, each with the place that the pipeline is measured to give it.

        Args:
            batch: the loop's.
        """
        frames = batches.frames_of(batch, self.pipeline.scale)
        for frame in frames:
            layout = self.pipeline.layout_if_known(frame.original_size)
            if layout is None:
                self.pipeline.require_grey_levels(frame.original_size)
            elif layout.padded == frame.size:
                frame.layout = layout
        return frames

    def name(self, frame: Frame) -> str:
        """The name that a run on the same images would give an image.

        Args:
            frame: the image.
        """
        return self._names.get(frame.sample.get("img_path")) or str(frame.sample.get("img_id"))

    def labels(self, frame: Frame, key: str = "gt_instances") -> Detections:
        """An image's labels, in the frame's pixels.

        Args:
            frame: the image.
            key: which of its sample's instances.
        """
        labels = as_detections(frame.sample.get(key))
        return frame.from_original(labels) if self._scales_labels else labels

    def truth(self, frame: Frame) -> Truth | None:
        """An image's labels for the report, with its crowds; or None if the pipeline loads none.

        Args:
            frame: the image.
        """
        if self._scales_labels is None:
            return None
        rows = []
        for key in (key for key in ("gt_instances", "ignored_instances") if "bboxes" in frame.sample.get(key, ())):
            found = self.labels(frame, key)
            for (left, top, width, height), label in zip(as_xywh(found.boxes).tolist(), found.labels.tolist()):
                rows.append(Row(left, top, width, height, label, crowd=key == "ignored_instances"))
        return Truth.of(rows, self.name(frame))

    def mask(self, frame: Frame) -> np.ndarray:
        """True where an image's pixels may change: not in the padding, and inside the user's mask if there is one.

        Args:
            frame: the image.
        """
        if self._masks is None:
            return frame.unpadded
        if (path := self._masks.get(folded(self.name(frame)))) is None:
            raise InputError(f"{self._mask_folder}: has no image for {self.name(frame)}")
        if (drawn := read_mask(path)).shape != frame.original_size:
            raise InputError(f"{path}: does not have the size of its image")
        resized = cv2.resize(drawn.view(np.uint8), frame.layout.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return frame.padded(resized > 0)


def _image_names(dataset: Any) -> dict[str, str]:
    """By each image's path. It is empty for a data set whose images are not files."""
    paths = list(dict.fromkeys(dataset.get_data_info(i).get("img_path") for i in range(len(dataset))))
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return {}
    return {paths[position]: name for name, position in name_files([Path(path) for path in paths]).items()}
