"""What all of mmdetection's detectors share: preprocessing, prediction, fast copies and the native loss."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import InstanceData
from torch import Tensor

from detattack.core.boxes import Detections, Objects
from detattack.core.modules import borrowed, probe_image, tensors_in, weights_digest
from detattack.core.pixels import Picture, Size
from detattack.core.preparation import Prepared, prepare
from detattack.core.randomness import Randomness, global_seed
from detattack.detection.adapters.base import Detector, Layout
from detattack.detection.adapters.mmdet import compat
from detattack.detection.adapters.mmdet.pipeline import Pipeline
from detattack.errors import InputError, first_line, out_of_memory

_PROBE_SIDES = 128, 256, 384, 512
"""The first that the network takes is used: SSD's last layers and DINO's 900 queries need the larger ones."""
_USUAL_PICTURE = 480, 640
_PROBE_OBJECT = 0.25, 0.25, 0.75, 0.75
"""The corners, as fractions, of the object on which the loss is tried."""
_LOSS_WORDS = {"objectness": ("rpn_cls", "obj", "centerness", "conf"), "class": ("cls", "neg", "heatmap")}
"""What mmdet's names for these parts of the loss contain. Every other loss is taken for a box loss."""


def as_detections(instances: InstanceData) -> Detections:
    """mmdet's instances as detections, best first.

    Args:
        instances: predicted ones, or true ones, which get a score of 1.
    """
    boxes = get_box_tensor(instances.bboxes)
    scores = instances.scores if "scores" in instances else boxes.new_ones(len(boxes))
    return Detections(boxes, scores, instances.labels).best_first()


def stated_size(sample: DetDataSample) -> Size:
    """The resized picture's size, by mmdet's own account. `img_shape` will not do: `Pad` overwrites it.

    Args:
        sample: the picture's, from a pipeline.
    """
    across, down = sample.get("scale_factor", (1, 1))[:2]
    return round(sample.ori_shape[0] * down), round(sample.ori_shape[1] * across)


def defined_by(module: Any, *methods: str) -> str:
    """The name of the class from which a module has the latest of some methods. It tells how the module works.

    Args:
        module: a head.
        methods: their names.
    """
    owners = (kind.__name__ for kind in type(module).__mro__ if any(method in vars(kind) for method in methods))
    return next(owners, "")


def unsupported(model: Any, part: Any, why: str) -> InputError:
    """The refusal of a model.

    Args:
        model: the detector.
        part: the module at fault, or None.
        why: what is wrong with it.
    """
    name = type(model).__name__ + ("" if part is None else f" with {type(part).__name__}")
    return InputError(f"mmdet's {name} is not supported: {why}")


class MMDetector(Detector):
    """An mmdet detector. A subclass reads one kind of head.

    Args:
        model: a frozen copy, which is ours to change; or with `shared` a model in training, which is used as it is.
        names: one for each class of the model.
        pipeline: the steps before the model's data preprocessor.
        precision: of the gradients: `auto`, `float32` or `bfloat16`.
        shared: whether the model is in training, so that a copy would be out of date at once.

    Attributes:
        model: the float32 network that predicts.
        fast: the network that gives gradients.
    """

    model: Any
    fast: Any

    def __init__(
        self, model: Any, names: list[str], pipeline: Pipeline, precision: str | None = None, *, shared: bool = False
    ) -> None:
        self.names, self._pipeline, self.device = names, pipeline, next(model.parameters()).device
        self.model = self.fast = model
        self._preprocessor, self._memory_format = model.data_preprocessor, torch.contiguous_format
        if not shared:
            self.digest = weights_digest(model)
            self._drop_masks()
            compat.feed_ops_contiguously(model)
        with borrowed(model), torch.no_grad():
            inputs = self._smallest_input()
            self.loss_parts = self._tried_loss(inputs)
        probe = self._normalised(inputs)
        copies = Prepared(model, model) if shared else prepare(model, self._probe, probe, precision)
        self.model, self.fast, self._memory_format = copies.model, copies.fast, copies.memory_format

    @classmethod
    @abstractmethod
    def class_count(cls, model: Any) -> int:
        """The number of a model's classes. Heads that this adapter cannot read are refused here.

        Args:
            model: an mmdet detector.
        """

    @property
    def final_head(self) -> Any:
        """The head that makes the detections, and holds the settings for them."""
        return self.model.bbox_head

    @property
    def most_detections(self) -> int | None:
        """How many detections the head can give at most, where asking for more would fail."""
        return None

    def _drop_masks(self) -> None:
        """Take out of our copy the heads that only add masks to finished detections."""

    @abstractmethod
    def _probe(self, model: Any, images: Tensor) -> Any:
        """The raw outputs of every layer that a prediction or a gradient passes, for a normalised batch."""

    @abstractmethod
    def _image_losses(self, features: tuple[Tensor, ...], sample: DetDataSample) -> dict[str, Any]:
        """mmdet's loss dictionary for one image."""

    def _probe_sizes(self) -> Iterator[Size]:
        yield from ((side, side) for side in _PROBE_SIDES)
        if layout := self._pipeline.layout_if_known(_USUAL_PICTURE):  # for a network that takes one size only
            yield layout.padded

    def _smallest_input(self) -> Tensor:
        """A small input on which the model runs. A model that runs on none is refused."""
        for size in self._probe_sizes():
            inputs = probe_image(3, *size, self.device)
            try:
                self._check_preprocessor(inputs)
                self._probe(self.model, self._normalised(inputs))
                return inputs
            except InputError:
                raise
            except Exception as error:  # a layer may refuse a size in any way
                if out_of_memory(error):
                    raise
                cause = error
        raise InputError(f"{type(self.model).__name__} does not run on {self.device} ({first_line(cause)})") from cause

    def _check_preprocessor(self, inputs: Tensor) -> None:
        if isinstance(self._preprocessor, ImgDataPreprocessor):
            odd = inputs[..., :-1, :-1]  # so that there is padding
            batch = {"inputs": list(self._pipeline.scale.from_levels(odd * 255)), "data_samples": [DetDataSample()]}
            ours, real = self._normalised(odd), self._preprocessor(batch, False)["inputs"]
            if ours.shape == real.shape and torch.allclose(ours, real, atol=1e-3 * float(real.abs().max())):
                return
        raise InputError(
            f"the attack's gradient cannot follow the data preprocessor {type(self._preprocessor).__name__}: "
            "it must only reorder the channels, normalise and pad, as DetDataPreprocessor does"
        )

    def _tried_loss(self, inputs: Tensor) -> tuple[str, ...]:
        """The parts that the loss has. There are none if it needs more than boxes: masks, a teacher, `train_cfg`."""
        size = inputs.shape[2], inputs.shape[3]
        layout = Layout(size, size)
        box = layout.to_network(inputs.new_tensor([_PROBE_OBJECT]))
        target = Objects(box, box.new_ones(1), box.new_zeros(1).long())
        try:
            return tuple(self._parts(self._pyramid(inputs), layout, target, seed=0))
        except Exception as error:  # mmdet does not say what a loss needs, and fails in any way without it
            if out_of_memory(error):
                raise
            return ()

    def usual_batch(self, size: Size) -> int:
        """On a CPU, ResNet's wide early feature maps make a batch slower than its images one by one."""
        if self.device.type == "cpu" or self._pipeline.layout_if_known(size) is None:
            return 1
        return super().usual_batch(size)

    def layout(self, size: Size) -> Layout:
        return self._pipeline.layout(size)

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        return [self._predict_one(picture) for picture in pictures]

    def _predict_one(self, picture: Picture) -> Detections:
        size, packed = (picture.shape[0], picture.shape[1]), self._pipeline(picture)
        sample, layout = packed["data_samples"], self._pipeline.layout_if_known(size)
        # mmdet scales its boxes back by the last resize only, and most of its heads know of no padding above or left.
        if astray := layout is not None and (layout.size, layout.top, layout.left) != (stated_size(sample), 0, 0):
            sample.set_metainfo({"scale_factor": (1.0, 1.0), "border": np.zeros(4)})
        (result,) = self.model.test_step({"inputs": [packed["inputs"]], "data_samples": [sample]})
        found = as_detections(result.pred_instances)
        if layout is not None and astray:
            return found.moved(shift=(-layout.left, -layout.top)).moved(np.divide(size, layout.size)[::-1])
        return found

    def _normalised(self, inputs: Tensor) -> Tensor:
        """The data preprocessor's work, which comes after the budget: channel order, mean and std, padding."""
        preprocessor = self._preprocessor
        x = self._pipeline.scale.from_levels(inputs * 255)
        x = x.flip(1) if preprocessor._channel_conversion else x
        if preprocessor._enable_normalize:
            x = (x - preprocessor.mean) / preprocessor.std
        rows, columns = (-length % preprocessor.pad_size_divisor for length in x.shape[2:])
        x = F.pad(x, (0, columns, 0, rows), value=preprocessor.pad_value)
        return x.contiguous(memory_format=self._memory_format)

    def _sample(self, size: Sequence[int]) -> DetDataSample:
        """What mmdet's heads are told about an input of `size`, as the pipeline leaves it."""
        padded = tuple(length + -length % self._preprocessor.pad_size_divisor for length in size)
        shapes = {"img_shape": tuple(size), "ori_shape": tuple(size), "pad_shape": padded, "batch_input_shape": padded}
        return DetDataSample(metainfo={**shapes, "scale_factor": (1.0, 1.0)})

    def _pyramid(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.fast.extract_feat(self._normalised(inputs))

    def features(self, inputs: Tensor) -> list[Tensor]:
        return [level.float() for level in self.fast.backbone(self._normalised(inputs))]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        # One image at a time: mmdet divides each loss by a count over its whole batch.
        images = zip(*(level.float().split(1) for level in self._pyramid(inputs)))
        each = [self._parts(levels, layout, found, seed) for levels, found, seed in zip(images, targets, rng.seeds())]
        return {
            name: torch.stack([parts.get(name, inputs.new_zeros(())) for parts in each]) for name in self.loss_parts
        }

    def _parts(self, features: Sequence[Tensor], layout: Layout, objects: Objects, seed: int) -> dict[str, Tensor]:
        """One image's losses, summed for each part that they have."""
        sample, objects = self._sample(layout.padded), objects.with_area()
        sample.gt_instances = InstanceData(bboxes=objects.boxes, labels=objects.labels)
        sums: dict[str, Any] = defaultdict(lambda: objects.boxes.new_zeros(()))
        with global_seed(seed, self.device), compat.isolated_loss(self.final_head):  # the seed is for the samplers
            for name, value in self._image_losses(tuple(level.float() for level in features), sample).items():
                if "loss" in name:
                    sums[_part(name)] = sums[_part(name)] + sum(part.sum() for part in tensors_in(value))
        return {name: sums[name] for name in Detector.loss_parts if name in sums}


def _part(name: str) -> str:
    return next((part for part, words in _LOSS_WORDS.items() if any(word in name for word in words)), "box")
