"""The batches of an mmengine runner as pictures, for the hooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detattack.core.boxes import Detections
from detattack.core.pixels import Picture
from detattack.detection.adapters.base import Predictor
from detattack.detection.adapters.mmdet.base import as_detections, content_size
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.errors import InputError

# isort: split
from mmengine.structures import InstanceData


def pipeline_of(dataset: Any) -> Any:
    """A data set's `Compose`, from inside any wrappers."""
    while not hasattr(dataset, "pipeline"):
        dataset = dataset.dataset if hasattr(dataset, "dataset") else dataset.datasets[0]
    return dataset.pipeline


def labels_need_scaling(pipeline: Any) -> bool | None:
    """Whether a pipeline loads its boxes after `Resize`, as test pipelines do, so that they are not resized.

    None if it loads no labels, or loads them between two resizes.
    """
    steps = [type(step).__name__ for step in pipeline.transforms]
    loads = [i for i, name in enumerate(steps) if "Annotations" in name]
    resizes = [i for i, name in enumerate(steps) if "Resize" in name]
    if not loads or (resizes and resizes[0] < loads[0] < resizes[-1]):
        return None
    return bool(resizes) and loads[0] > resizes[-1]


@dataclass
class Frame:
    """One image of a runner's batch: the pipeline's `output`, its data `sample`, and the pipeline's `scale`."""

    output: torch.Tensor
    sample: Any
    scale: PipelineScale

    def __post_init__(self) -> None:
        if self.output.shape[0] != 3:
            raise InputError(f"the hooks need colour images, but the pipeline gives {self.output.shape[0]} channels")
        self._levels = self.scale.to_levels(self.output)
        self.picture: Picture = self._levels.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()

    @property
    def name(self) -> str:
        """The name of the image's file, without its suffix."""
        return Path(self.sample.get("img_path") or str(self.sample.get("img_id"))).stem

    @property
    def unpadded(self) -> np.ndarray:
        """True inside the resized picture. What lies outside it is taken for padding only if it is of one colour."""
        height, width = content_size(self.sample)
        inside = np.zeros(self.picture.shape[:2], bool)
        inside[:height, :width] = True
        return inside if (self.picture[~inside] == self.picture[-1, -1]).all() else np.ones_like(inside)

    def showing(self, picture: Picture) -> torch.Tensor:
        """The pipeline's output with the change that turns this frame's picture into `picture`.

        A pipeline may leave fractions of a level, or values out of range. They stay, and only the change is ours.
        """
        change = torch.from_numpy(picture.astype(np.float32) - self.picture).permute(2, 0, 1).to(self._levels.device)
        changed = self.scale.from_levels(self._levels + change).to(self.output.dtype)
        return torch.where((change != 0).any(0), changed, self.output).contiguous()

    def resized(self, instances: InstanceData) -> Detections:
        """Instances in the original image's pixels, as detections in this frame's."""
        return as_detections(instances).moved(self.sample.get("scale_factor", (1, 1))[:2])

    def as_result(self, found: Detections) -> Any:
        """A copy of the sample that has `found` for its prediction, in the original image's pixels."""
        result, original = self.sample.clone(), found.moved(1 / np.array(self.sample.get("scale_factor", (1, 1))[:2]))
        parts = {"bboxes": original.boxes, "scores": original.scores, "labels": original.labels}
        result.pred_instances = InstanceData(**{key: torch.from_numpy(value) for key, value in parts.items()})
        return result


def run_model(model: Any, frames: Sequence[Frame], pictures: Sequence[Picture]) -> list:
    """A runner's `model` on `pictures` that stand in the place of `frames`. The frames' samples are not written to."""
    inputs = [frame.showing(picture) for frame, picture in zip(frames, pictures)]
    return model.test_step({"inputs": inputs, "data_samples": [frame.sample.clone() for frame in frames]})


class FramePredictor(Predictor):
    """A runner's `model`, whose classes are `names`, on pictures that stand in the place of one `frame`."""

    def __init__(self, model: Any, names: list[str], frame: Frame) -> None:
        self._model, self.names, self._frame = model, names, frame

    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        results = run_model(self._model, [self._frame] * len(pictures), pictures)
        return [self._frame.resized(result.pred_instances) for result in results]
