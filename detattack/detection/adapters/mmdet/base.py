"""What mmdetection's one-stage and two-stage detectors share: preprocessing, prediction and the native loss."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.boxes import Detections, Objects
from detattack.core.modules import probe_image, tensors_in, weights_digest
from detattack.core.pixels import Picture, Size
from detattack.core.preparation import Prepared, prepare
from detattack.core.randomness import Randomness, global_seed
from detattack.detection.adapters.base import Detector, Layout
from detattack.detection.adapters.mmdet import checkpoints  # noqa: F401  (before anything imports mmdet)
from detattack.detection.adapters.mmdet.normalisation import PipelineScale
from detattack.errors import InputError
from detattack.settings import Model

# isort: split
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData


def as_detections(instances: InstanceData) -> Detections:
    """Predicted or true instances, best first."""
    boxes = get_box_tensor(instances.bboxes)
    scores = instances.scores if "scores" in instances else boxes.new_ones(len(boxes))
    return Detections(boxes, scores, instances.labels).best_first()


def flattened(levels: Sequence[Tensor], channels: int) -> Tensor:
    """A dense head's maps as (batch, prior, channel), in the order of its priors."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, channels) for level in levels], 1).float()


def content_size(sample: DetDataSample) -> Size:
    """The resized picture's size. `img_shape` will not do: the pipeline's `Pad` overwrites it."""
    across, down = sample.get("scale_factor", (1, 1))[:2]
    return round(sample.ori_shape[0] * down), round(sample.ori_shape[1] * across)


def _contiguous(op: torch.nn.Module, inputs: tuple) -> tuple:
    return tuple(part.contiguous() if isinstance(part, Tensor) else part for part in inputs)


class MMDetector(Detector):
    model: Any

    def __init__(
        self, model: Any, names: list[str], pipeline: Callable | None, settings: Model, *, shared: bool = False
    ) -> None:
        """`model` is a frozen copy, or with `shared` a model in training, which is used as it is."""
        self.names, self._pipeline = names, pipeline
        self.device = next(model.parameters()).device
        self._preprocessor = model.data_preprocessor
        self._scale = PipelineScale.of(pipeline)
        self._layouts: dict[Size, Layout] = {}
        if (classes := self._check(model)) != len(names):
            raise InputError(f"the model has {classes} classes, but its data set names {len(names)}")
        # mmcv's compiled ops read any tensor as if it were contiguous, and return nonsense for a channels-last one.
        for module in [] if shared else model.modules():
            if type(module).__module__.startswith("mmcv.ops"):
                module.register_forward_pre_hook(_contiguous)
        self.digest = "" if shared else weights_digest(model)
        probe = probe_image(3, 128, 128, self.device)
        copies = Prepared(model, model) if shared else prepare(model, self._probe, probe, settings.precision)
        self.model, self.fast, self._memory_format = copies.model, copies.fast, copies.memory_format

    @abstractmethod
    def _check(self, model: Any) -> int:
        """Refuse heads that are not supported, and return the number of classes."""

    @abstractmethod
    def _dense_head(self, model: Any) -> Any:
        """The head that runs on every position of the feature maps."""

    @abstractmethod
    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        """mmdet's loss dictionary for one image."""

    def _probe(self, model: Any, images: Tensor) -> Any:
        return self._dense_head(model)(model.extract_feat(images))

    def _packed(self, picture: Picture) -> dict[str, Any]:
        assert self._pipeline is not None
        return self._pipeline({"img": np.ascontiguousarray(picture[..., ::-1]), "img_id": 0})

    def usual_batch(self, size: Size) -> int:
        """On a CPU, ResNet's wide early feature maps make a batch slower than its images one by one."""
        return 1 if self.device.type == "cpu" else super().usual_batch(size)

    def layout(self, size: Size) -> Layout:
        if size not in self._layouts:
            packed = self._packed(np.zeros((*size, 3), np.uint8))
            sample, inputs = packed["data_samples"], packed["inputs"]
            if isinstance(sample, list):
                raise InputError("test-time augmentation is not supported: use the config's plain test pipeline")
            self._layouts[size] = Layout(
                content_size(sample), tuple(inputs.shape[1:]), fill=float(inputs[0, -1, -1]) / 255
            )
        return self._layouts[size]

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        found = []
        for packed in map(self._packed, pictures):
            (result,) = self.model.test_step({key: [value] for key, value in packed.items()})
            found.append(as_detections(result.pred_instances))
        return found

    def _normalised(self, inputs: Tensor) -> Tensor:
        """The data preprocessor's work, which comes after the budget: channel order, mean and std, padding."""
        preprocessor = self._preprocessor
        x = self._scale.from_levels(inputs * 255)
        x = x.flip(1) if preprocessor._channel_conversion else x
        if preprocessor._enable_normalize:
            x = (x - preprocessor.mean) / preprocessor.std
        rows, columns = (-length % preprocessor.pad_size_divisor for length in x.shape[2:])
        x = F.pad(x, (0, columns, 0, rows), value=preprocessor.pad_value)
        return x.contiguous(memory_format=self._memory_format)

    def _meta(self, layout: Layout) -> dict[str, Any]:
        padded = tuple(length + -length % self._preprocessor.pad_size_divisor for length in layout.padded)
        shapes = {
            "img_shape": layout.padded,
            "ori_shape": layout.size,
            "pad_shape": padded,
            "batch_input_shape": padded,
        }
        return {**shapes, "scale_factor": (1.0, 1.0)}

    def _pyramid(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.fast.extract_feat(self._normalised(inputs))

    def features(self, inputs: Tensor) -> list[Tensor]:
        return [level.float() for level in self.fast.backbone(self._normalised(inputs))]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        if not self.model.train_cfg and not hasattr(self._dense_head(self.model), "regress_ranges"):
            raise InputError("the native loss needs the config's `train_cfg`, which this model lacks")
        levels = [level.float().split(1) for level in self._pyramid(inputs)]
        parts = defaultdict(list)
        # One image at a time: mmdet divides each loss by a count over its whole batch.
        for features, objects, seed in zip(zip(*levels), targets, rng.seeds()):
            sample = DetDataSample(metainfo=self._meta(layout))
            objects = objects.with_area()
            sample.gt_instances = InstanceData(bboxes=objects.boxes, labels=objects.labels)
            sums = dict.fromkeys(self.loss_parts, inputs.new_zeros(()))
            with global_seed(seed, self.device):  # for the samplers
                for name, value in self._image_losses(features, sample).items():
                    if "loss" in name:
                        sums[_part(name)] = sums[_part(name)] + sum(part.sum() for part in tensors_in(value))
            for name, value in sums.items():
                parts[name].append(value)
        return {name: torch.stack(values) for name, values in parts.items()}


def _part(name: str) -> str:
    if any(word in name for word in ("rpn_cls", "obj", "centerness")):
        return "objectness"
    return "class" if "cls" in name else "box"
