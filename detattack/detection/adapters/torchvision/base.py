"""What torchvision's detectors share: class names, preprocessing, prediction and the native loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights, KeypointRCNN
from torchvision.models.detection.image_list import ImageList

from detattack.core.boxes import Detections, Objects
from detattack.core.modules import probe_image, weights_digest
from detattack.core.pixels import Picture, Size, to_tensor
from detattack.core.preparation import prepare
from detattack.core.randomness import Randomness, global_seed
from detattack.detection.adapters.base import Detector, Layout, one_against_rest
from detattack.detection.adapters.labels import NO_CLASS, Labels
from detattack.errors import InputError
from detattack.settings import Model

type Features = dict[str, Tensor]
"""The backbone's maps by name, the finest first."""

_PROBE_SIDE = 128
_COCO_NAMES = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
_BACKGROUND_NAMES = ("background", "bg", "n/a")
_TRANSFORM_SETTINGS = ("min_size", "max_size", "fixed_size", "image_mean", "image_std")


def _label_names(model: Any, count: int, *, softmax: bool) -> list[str]:
    """A name for each of the `count` label numbers. A softmax keeps 0 for the background, and a sigmoid may use it."""
    given = next((value for key in ("names", "classes") if (value := getattr(model, key, None)) is not None), None)
    if given is None:
        coco = [NO_CLASS, "person"] if isinstance(model, KeypointRCNN) else _COCO_NAMES
        names = coco if count == len(coco) else list(range(count))
    elif isinstance(given, Mapping):
        numbered = {int(label): name for label, name in given.items()}
        if softmax and set(numbered) == set(range(count - 1)):
            numbered = {label + 1: name for label, name in numbered.items()}
        if not set(numbered) <= set(range(count)):
            raise InputError(f"its labels go from 0 to {count - 1}, but it has a name for {max(numbered)}")
        names = [numbered.get(label, label or NO_CLASS) for label in range(count)]
    else:
        names = [NO_CLASS, *given] if len(given) == count - 1 else list(given)
        if len(names) != count:
            raise InputError(f"it has {count} labels, the background included, but {len(given)} class names")
    first = NO_CLASS if softmax or str(names[0]).strip("_").lower() in _BACKGROUND_NAMES else names[0]
    return [str(name) for name in (first, *names[1:])]


class TorchvisionDetector(Detector):
    """A torchvision detector.

    Args:
        model: a frozen copy.
        settings: the user's settings for this model.

    Attributes:
        softmax: whether the classes share a softmax with the background, whose label is 0.
    """

    softmax = False

    def __init__(self, model: Any, settings: Model) -> None:
        self.device, self.digest = next(model.parameters()).device, weights_digest(model)
        transform, selection = model.transform, getattr(model, "roi_heads", model)
        selection.nms_thresh = selection.nms_thresh if settings.iou is None else settings.iou
        selection.detections_per_img = settings.max_det or selection.detections_per_img
        self.settings = {
            **{name: value for name in _TRANSFORM_SETTINGS if (value := getattr(transform, name)) is not None},
            "lowest_score": selection.score_thresh,
            "iou": selection.nms_thresh,
            "max_det": selection.detections_per_img,
        }
        # SSD's last layers have no padding, and so cannot take a smaller input than their own.
        width, height = transform.fixed_size or (_PROBE_SIDE, _PROBE_SIDE)
        probe = probe_image(3, height, width, self.device)
        copies = prepare(model, self._probe, probe, settings.precision)
        self.model, self.fast, self._memory_format = copies.model, copies.fast, copies.memory_format
        self._labels = Labels(_label_names(model, self._label_count(probe), softmax=self.softmax), self.device)
        self.names = self._labels.names
        self._layouts: dict[Size, Layout] = {}

    @abstractmethod
    def _dense_head(self, model: Any) -> Any:
        """The head that runs on every position of the feature maps."""

    @abstractmethod
    def _label_count(self, probe: Tensor) -> int:
        """How many labels the model scores, the background included."""

    @abstractmethod
    def _image_losses(self, images: ImageList, features: Features, target: dict[str, Tensor]) -> dict[str, Tensor]:
        """torchvision's losses for one image, under the keys of `loss_parts`."""

    @staticmethod
    def _maps(model: Any, images: Tensor) -> Features:
        features = model.backbone(images)
        return {"0": features} if isinstance(features, Tensor) else features

    def _probe(self, model: Any, images: Tensor) -> Any:
        return self._dense_head(model)(list(self._maps(model, images).values()))

    def layout(self, size: Size) -> Layout:
        """It has no padding: the model pads with zeros after it has normalised, and `_backbone` does so too."""
        if size not in self._layouts:
            _, height, width = self.model.transform.resize(torch.zeros(1, *size))[0].shape
            self._layouts[size] = Layout((height, width), (height, width))
        return self._layouts[size]

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        return [self._labels.detections(result) for result in self.model(list(to_tensor(pictures, self.device)))]

    def _backbone(self, inputs: Tensor) -> tuple[ImageList, Features]:
        """The batch as the model's transform leaves it, and its feature maps, which may be bfloat16."""
        transform, (height, width) = self.model.transform, inputs.shape[2:]
        margins = 0, -width % transform.size_divisible, 0, -height % transform.size_divisible
        padded = F.pad(transform.normalize(inputs), margins)
        images = ImageList(padded.contiguous(memory_format=self._memory_format), [(height, width)] * len(inputs))
        return images, self._maps(self.fast, images.tensors)

    @staticmethod
    def _anchors(generator: Any, images: ImageList, features: Features) -> Tensor:
        """One image's anchors. They take the type of the maps, for which empty float32 ones therefore stand in."""
        return generator(images, [level[:0].detach().float() for level in features.values()])[0]

    def _real_classes(self, logits: Tensor) -> Tensor:
        """From the head's logits for every label, the logit of each real class's score."""
        if self.softmax:
            return one_against_rest(logits.roll(-1, -1))[..., self._labels.numbers - 1]
        return logits[..., self._labels.numbers]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        """One image at a time, since torchvision divides each loss by a count over its whole batch."""
        results = []
        for image, objects, seed in zip(inputs.split(1), (each.with_area() for each in targets), rng.seeds()):
            target = {"boxes": objects.boxes, "labels": self._labels.numbers[objects.labels]}
            with global_seed(seed, self.device):  # for the samplers
                results.append(self._image_losses(*self._backbone(image), target))
        return {part: torch.stack([result[part] for result in results]) for part in self.loss_parts}
