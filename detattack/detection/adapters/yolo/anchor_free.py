"""Anchor-free heads: each cell gives class logits, and its distances to the four sides of a box."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detattack.core.boxes import Objects, extent, outlines
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.yolo.base import Decoded, YoloDetector
from detattack.detection.adapters.yolo.compat import loss, modules, ops, tal
from detattack.detection.adapters.yolo.layers import without_head
from detattack.detection.adapters.yolo.predicting import ONE_TO_MANY, ONE_TO_ONE, VAL_MAX_DET, chosen_head
from detattack.detection.adapters.yolo.sources import Source
from detattack.detection.adapters.yolo_steps import masks_have_pixels
from detattack.settings import Model

_USUAL_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "angle": 1.0}
"""ultralytics' default weights of the loss's parts, for a model that records none."""
_ONE_TO_ONE_ASSIGNMENT = {"tal_topk": 7, "tal_topk2": 1}
"""How ultralytics trains the NMS-free head: an object gets the best one of its seven best cells."""
_LEAST_ANGLE = -math.pi / 4
"""Before YOLO26, an oriented head squashes its angle into the half turn that starts here."""
_STOCK_FORWARDS = [
    (kind.forward, kind.forward_head)
    for kind in attrgetter("Detect", "Segment", "Segment26", "Pose", "Pose26", "OBB", "OBB26")(modules.head)
]


@dataclass(frozen=True)
class Cells:
    """A head's raw output. The parts that are functions are computed only when they are read.

    Args:
        maps: a (batch, channel, row, column) map for each level, which gives the grid of its cells.
        logits: (batch, cell, class).
        distances: returns (batch, cell, 4 × bins): for each side, the logits of its distance in cells.
        angles: for oriented boxes, returns (batch, cell, 1) radians.
    """

    maps: Sequence[Tensor]
    logits: Tensor
    distances: Callable[[], Tensor]
    angles: Callable[[], Tensor] | None = None

    @property
    def grids(self) -> list[Tensor]:
        """Small float32 stand-ins for `maps`. ultralytics takes the type of its cell centres from them."""
        return [level[:1, :1].float() for level in self.maps]


def by_cell(maps: Sequence[Tensor]) -> Tensor:
    """(batch, cell, channel) in float32.

    Args:
        maps: (batch, channel, row, column) for each level.
    """
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1).float()


class CellDetector(YoloDetector):
    """The candidates and the loss of any anchor-free head.

    Args:
        source: the model, and what is recorded about it.
        settings: the user's.
        head: the model's head, with its `nc`, `stride` and `reg_max`.
    """

    loss_parts: tuple[str, ...] = ("box", "class")

    def __init__(self, source: Source, settings: Model, head: Any) -> None:
        yolov5 = type(head).__module__.removeprefix("yolov5.").startswith("models.")
        super().__init__(source, settings, head.nc, head.stride.tolist(), yolov5=yolov5)
        self._bins, self.oriented = head.reg_max, hasattr(head, "ne")
        self._gains = {key: source.training.get(key, usual) for key, usual in _USUAL_GAINS.items()}

    def _choose_head(self, source: Source, settings: Model, head: Any, *, nms_free_first: bool = False) -> None:
        """Decide between the two heads of YOLOv10 and YOLO26. Fusing removes the one that was not in use."""
        heads = [ONE_TO_MANY] if getattr(head, "cv2", head) is not None else []
        if getattr(head, "one2one_cv2", None) is not None:
            heads.insert(0 if nms_free_first else 1, ONE_TO_ONE)
        chosen = chosen_head(settings, source, heads)
        self.suppresses = chosen == ONE_TO_MANY
        if chosen != heads[0]:
            self.settings["head"] = chosen

    def _most_ranked(self, candidates: int) -> int | None:
        return None if self.suppresses else min(max(self.predicting.max_det, VAL_MAX_DET), candidates)

    @abstractmethod
    def _cells(self, network: Any, inputs: Tensor) -> Cells:
        """The raw output of `network` for `inputs` that have been through `_fed`."""

    def _shapes(self, cells: Cells) -> Tensor:
        """Corners, or oriented boxes, in the network's pixels."""
        distances = cells.distances()
        if self._bins > 1:
            # With the bins outermost, the softmax runs along whole rows and is several times faster.
            shares = distances.transpose(1, 2).unflatten(1, (4, self._bins)).contiguous().softmax(2)
            distances = (torch.arange(self._bins).to(shares) @ shares).transpose(1, 2)
        centres, strides = tal.make_anchors(cells.grids, self.strides)
        if cells.angles is None:
            return tal.dist2bbox(distances, centres, xywh=False) * strides
        angles = cells.angles()
        return torch.cat([tal.dist2rbox(distances, angles, centres) * strides, angles], 2)

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        cells = self._cells(self.fast, self._fed(inputs))
        return [Candidates(self._reported(cells.logits), lambda: self._shapes(cells), oriented=self.oriented)]

    @cached_property
    def _criterion(self) -> Any:
        head = SimpleNamespace(stride=torch.tensor(self.strides), nc=self.head_classes, reg_max=self._bins)
        model = SimpleNamespace(model=[head], args=SimpleNamespace(**self._gains), parameters=self.model.parameters)
        kind = loss.v8OBBLoss if self.oriented else loss.v8DetectionLoss
        return kind(model) if self.suppresses else kind(model, **_ONE_TO_ONE_ASSIGNMENT)

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        cells, placed = self._cells(self.fast, self._fed(inputs)), any(map(len, targets))
        outputs = {"scores": cells.logits.transpose(1, 2)}
        for name, channels, branch in (("boxes", 4 * self._bins, cells.distances), ("angle", 1, cells.angles)):
            if branch is not None:  # without objects the loss does not read it
                shape = len(inputs), channels, cells.logits.shape[1]
                outputs[name] = branch().transpose(1, 2) if placed else cells.logits.new_zeros(shape)
        alone = zip(*(output.split(1) for output in outputs.values()))
        # One image at a time: the criterion divides by a sum over its whole batch.
        parts = [
            self._criterion(dict(zip(outputs, image), feats=cells.grids), self._labels(objects, layout.padded))[0]
            for image, objects in zip(alone, targets)
        ]
        overlap, classes, distribution, *angle = torch.stack(parts, 1)
        return {"box": sum(angle, overlap + distribution), "class": classes}

    def _labels(self, objects: Objects, size: Size) -> dict[str, Tensor]:
        """One image's objects as ultralytics' data loader gives them, for a network input of `size`."""
        if self.oriented:  # of the ways to write one oriented box, the loss expects the loader's
            shapes = ops.xyxyxyxy2xywhr(outlines(objects.oriented)) / objects.boxes.new_tensor((*extent(size), 1))
        else:
            shapes = box_convert(objects.boxes, "xyxy", "cxcywh") / objects.boxes.new_tensor(extent(size))
        return {"batch_idx": shapes.new_zeros(len(objects)), "cls": objects.labels.float(), "bboxes": shapes}


def is_stock(head: nn.Module) -> bool:
    """Whether `head` is one of ultralytics' own for boxes, segmentation, poses or oriented boxes.

    Args:
        head: a model's last layer. A subclass counts unless it changes the forward pass.
    """
    return (type(head).forward, getattr(type(head), "forward_head", None)) in _STOCK_FORWARDS


class _Network(nn.Module):
    """A model with its head taken apart, so that each branch runs only when it is read."""

    def __init__(self, layers: Sequence[Any], one_to_one: bool) -> None:
        super().__init__()
        head = layers[-1]
        branches = head.one2one if one_to_one else head.one2many
        self.body = without_head(layers)
        self.box, self.classes = branches["box_head"], branches["cls_head"]
        self.angle, self.mask = branches.get("angle_head"), branches.get("mask_head")
        self.prototypes = getattr(head, "proto", None)


def _run(branch: nn.ModuleList, features: list[Tensor]) -> Tensor:
    return by_cell([layer(level) for layer, level in zip(branch, features)])


class AnchorFreeDetector(CellDetector):
    """The ultralytics package's YOLOs, from v3u to 26. Of segmentation and pose models, only the boxes count.

    Args:
        source: a frozen model whose head `is_stock`, and what is recorded about it.
        settings: the user's.
        shared: use a model that is in training as it is, and not a prepared copy of it.
    """

    def __init__(self, source: Source, settings: Model, *, shared: bool = False) -> None:
        layers: list[Any] = list(source.network.get_submodule("model").children())
        head = layers[-1]
        super().__init__(source, settings, head)
        self._choose_head(source, settings, head)
        self._raw_angles = isinstance(head, modules.OBB26)
        self._prototypes_from_all_levels = isinstance(head, modules.Segment26)
        network = _Network(layers, not self.suppresses)
        if shared:
            self.model = self.fast = network
        else:
            self._adopt(network, settings.precision)

    def _cells(self, network: Any, inputs: Tensor) -> Cells:
        features = network.body(inputs)

        def angles() -> Tensor:
            raw = _run(network.angle, features)
            return raw if self._raw_angles else raw.sigmoid() * math.pi + _LEAST_ANGLE

        logits = _run(network.classes, features)
        return Cells(features, logits, lambda: _run(network.box, features), angles if self.oriented else None)

    def _decoded(self, network: Any, inputs: Tensor) -> Decoded:
        cells = self._cells(network, inputs)
        shapes, features = self._shapes(cells), list(cells.maps)
        if network.mask is None or self.predicting.like_val:
            return Decoded(shapes, cells.logits.sigmoid())
        weights = _run(network.mask, features)
        prototypes = network.prototypes(features if self._prototypes_from_all_levels else features[0])

        def with_masks(image: int, index: Tensor) -> Tensor:
            """ultralytics' predictor, unlike its `val`, drops a detection whose mask is empty."""
            size = inputs.shape[2], inputs.shape[3]
            return masks_have_pixels(prototypes[image], weights[image, index], shapes[image, index], size)

        return Decoded(shapes, cells.logits.sigmoid(), with_masks)
