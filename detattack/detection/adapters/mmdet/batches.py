"""The model and the batches of an mmengine runner, as the hooks need them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.structures import InstanceData

from detattack.core.boxes import Detections
from detattack.core.pixels import Picture, Size
from detattack.detection.adapters.base import Layout, Predictor
from detattack.detection.adapters.mmdet.base import as_detections, stated_size
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.detection.adapters.mmdet.pipeline import step_name
from detattack.errors import InputError

_MOVES_NOTHING = re.compile(r"^(Load|Pack)|Annotations|^(Pad|Normalize)$")
"""The steps that are known to leave the picture where it is. Any other may resize or shift it."""


def network_of(runner: Any) -> Any:
    """A runner's model, from inside a parallel wrapper.

    Args:
        runner: mmengine's.
    """
    network = runner.model.module if is_model_wrapper(runner.model) else runner.model
    if isinstance(network, BaseTTAModel):
        raise InputError("AttackHook does not support test-time augmentation; leave out --tta")
    return network


def steps_of(dataset: Any) -> list[Any]:
    """The built steps of a data set's pipeline. Those of a wrapper, such as a mosaic's, follow those inside it.

    Args:
        dataset: mmengine's.
    """
    inner = getattr(dataset, "datasets", None) or ([dataset.dataset] if hasattr(dataset, "dataset") else [])
    return [*(steps_of(inner[0]) if inner else ()), *getattr(getattr(dataset, "pipeline", None), "transforms", ())]


def labels_need_scaling(steps: Sequence[Any]) -> bool | None:
    """Whether a pipeline loads its boxes after `Resize`, as test pipelines do, so that they are not resized.

    Args:
        steps: the pipeline's.

    Returns:
        None if it loads no labels, or loads them between two resizes.
    """
    names = [step_name(step) for step in steps]
    loads = [i for i, name in enumerate(names) if "Annotations" in name]
    moves = [i for i, name in enumerate(names) if not _MOVES_NOTHING.search(name)]
    if not loads or (moves and moves[0] < loads[0] < moves[-1]):
        return None
    return bool(moves) and loads[0] > moves[-1]


class Frame:
    """One image of a runner's batch.

    Args:
        output: the pipeline's (channel, height, width) tensor.
        sample: its data sample.
        scale: how `output` relates to grey levels.

    Attributes:
        picture: `output` in whole grey levels.
        size: its height and width.
        original_size: those of the image's file.
        layout: where the resized image lies in it. At first this is mmdet's own account.
    """

    def __init__(self, output: torch.Tensor, sample: Any, scale: PipelineScale) -> None:
        if output.shape[0] != 3:
            raise InputError(f"the hooks need colour images, but the pipeline gives {output.shape[0]} channels")
        if "ori_shape" not in sample:
            raise InputError("the hooks need `ori_shape` among the `meta_keys` of the pipeline's PackDetInputs")
        self._output, self.sample, self._scale, self._levels = output, sample, scale, scale.to_levels(output)
        self.picture: Picture = self._levels.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()
        self.size: Size = output.shape[1], output.shape[2]
        self.original_size: Size = sample.ori_shape[0], sample.ori_shape[1]
        self.layout = Layout(stated_size(sample), self.size)
        # How mmdet's heads take their boxes back to the original image. CenterNet's pipeline adds the border.
        top, _, left, _ = sample.get("border", (0, 0, 0, 0))
        self._factor, self._border = np.array(sample.get("scale_factor", (1, 1))[:2]), np.array([left, top])

    def padded(self, inside: np.ndarray) -> np.ndarray:
        """A mask of the whole frame, false in the padding.

        Args:
            inside: a mask of the resized image.
        """
        whole = np.zeros(self.size, bool)
        window = whole[self.layout.top :, self.layout.left :][: len(inside), : inside.shape[1]]
        window[:] = inside[: len(window), : window.shape[1]]
        return whole

    @property
    def unpadded(self) -> np.ndarray:
        """True inside the resized image. After a training pipeline's mosaic or crop, that may be everywhere."""
        inside = self.padded(np.ones(self.layout.size, bool))
        outside = self.picture[~inside]
        return inside if (outside == outside[:1]).all() else np.ones_like(inside)

    def showing(self, picture: Picture) -> torch.Tensor:
        """The pipeline's output for another picture.

        A pipeline may leave fractions of a level, or values out of range. They stay, and only the change is ours.

        Args:
            picture: what is to stand in the place of this frame's.
        """
        change = torch.from_numpy(picture.astype(np.float32) - self.picture).permute(2, 0, 1).to(self._levels.device)
        changed = self._scale.from_levels(self._levels + change).to(self._output.dtype)
        return torch.where((change != 0).any(0), changed, self._output).contiguous()

    def from_original(self, found: Detections) -> Detections:
        """Boxes in this frame's pixels.

        Args:
            found: in those of the image's file.
        """
        return found.moved(np.divide(self.layout.size, self.original_size)[::-1], (self.layout.left, self.layout.top))

    def predicted(self, result: Any) -> Detections:
        """A prediction in this frame's pixels, as the network made it.

        Args:
            result: the data sample that the model returned.
        """
        return as_detections(result.pred_instances).moved(self._factor, self._border)

    def as_result(self, found: Detections) -> Any:
        """The reverse of `predicted`: a copy of the sample with a prediction.

        Args:
            found: in this frame's pixels.
        """
        result, original = self.sample.clone(), found.moved(shift=-self._border).moved(1 / self._factor)
        parts = {"bboxes": original.boxes, "scores": original.scores, "labels": original.labels}
        result.pred_instances = InstanceData(**{key: torch.from_numpy(value) for key, value in parts.items()})
        return result


def frames_of(batch: dict[str, Any], scale: PipelineScale) -> list[Frame]:
    """The images of a batch.

    Args:
        batch: a loop's.
        scale: its pipeline's.
    """
    if not all(isinstance(output, torch.Tensor) for output in batch["inputs"]):
        raise InputError("the hooks need one view of each image, but the pipeline gives several")
    return [Frame(output, sample, scale) for output, sample in zip(batch["inputs"], batch["data_samples"])]


def show(batch: dict[str, Any], frames: Sequence[Frame], pictures: Sequence[Picture]) -> None:
    """Put other pictures in a batch, in place.

    Args:
        batch: a loop's.
        frames: its images.
        pictures: one for each.
    """
    for i, (frame, picture) in enumerate(zip(frames, pictures)):
        batch["inputs"][i] = frame.showing(picture)


def run_model(model: Any, frames: Sequence[Frame], pictures: Sequence[Picture]) -> list:
    """The data samples that a model returns for other pictures. The frames' own samples are not written to.

    Args:
        model: a runner's.
        frames: the images of a batch.
        pictures: one to stand in the place of each.
    """
    inputs = [frame.showing(picture) for frame, picture in zip(frames, pictures)]
    return model.test_step({"inputs": inputs, "data_samples": [frame.sample.clone() for frame in frames]})


class FramePredictor(Predictor):
    """A runner's model on pictures that stand in the place of one image.

    Args:
        model: the runner's.
        names: its classes.
        frame: the image.

    Attributes:
        results: every data sample that the model has returned.
    """

    def __init__(self, model: Any, names: list[str], frame: Frame) -> None:
        self._model, self.names, self._frame = model, names, frame
        self.results: list[Any] = []

    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        results = run_model(self._model, [self._frame] * len(pictures), pictures)
        self.results += results
        return [self._frame.predicted(result) for result in results]
