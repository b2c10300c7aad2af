"""Anchor-free heads: each cell gives class logits, and its distances to the four sides of a box."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core.boxes import Objects, extent, outlines
from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Layout
from detattack.detection.adapters.yolo.aligned_loss import AlignedLoss
from detattack.detection.adapters.yolo.base import Decoded, YoloDetector
from detattack.detection.adapters.yolo.compat import loss, modules, ops, tal
from detattack.detection.adapters.yolo.layers import without_head
from detattack.detection.adapters.yolo.predicting import ONE_TO_MANY, ONE_TO_ONE, VAL_MAX_DET, chosen_head
from detattack.detection.adapters.yolo.sources import Source
from detattack.settings import Model

_USUAL_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "angle": 1.0}
"""ultralytics' default weights of the loss's parts, for a model that records none."""
_CELLS_PER_OBJECT, _ONE_TO_ONE_CELLS = 10, 7
"""In ultralytics' training. For the NMS-free head, an object then keeps only the best of its cells."""
_LEAST_ANGLE = -math.pi / 4
"""Before YOLO26, an oriented head squashes its angle into the half turn that starts here."""
_CACHED_GRIDS = 32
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


@lru_cache(_CACHED_GRIDS)
@torch.inference_mode(False)
def _grid(sizes: tuple[Size, ...], strides: tuple[float, ...], device: torch.device) -> tuple[Tensor, ...]:
    """The (cell, 2) centres in cells, and the (cell, 1) strides, of levels with these `sizes`."""
    return tuple(part.to(device) for part in tal.make_anchors([torch.empty(1, 1, *size) for size in sizes], strides))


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

    def _centres(self, cells: Cells) -> tuple[Tensor, ...]:
        return _grid(tuple(level.shape[2:] for level in cells.maps), tuple(self.strides), cells.logits.device)

    def _shapes(self, cells: Cells) -> Tensor:
        """Corners, or oriented boxes, in the network's pixels."""
        distances = cells.distances()
        if self._bins > 1:
            # With the bins outermost, the softmax runs along whole rows and is several times faster.
            shares = distances.transpose(1, 2).unflatten(1, (4, self._bins)).contiguous().softmax(2)
            distances = (constant(tuple(range(self._bins)), shares) @ shares).transpose(1, 2)
        centres, strides = self._centres(cells)
        if cells.angles is None:
            return tal.dist2bbox(distances, centres, xywh=False) * strides
        angles = cells.angles()
        return torch.cat([tal.dist2rbox(distances, angles, centres) * strides, angles], 2)

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        cells = self._cells(self.fast, self._fed(inputs))
        return [Candidates(self._reported(cells.logits), lambda: self._shapes(cells), oriented=self.oriented)]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        cells = self._cells(self.fast, self._fed(inputs))
        if not any(map(len, targets)):  # which needs no boxes
            classes = self._gains["cls"] * F.softplus(cells.logits).sum((1, 2))
            return {"box": torch.zeros_like(classes), "class": classes}
        if self.oriented:
            return self._oriented_losses(cells, targets, layout.padded)
        cells, (centres, strides) = replace(cells, distances=cache(cells.distances)), self._centres(cells)
        count = _CELLS_PER_OBJECT if self.suppresses else _ONE_TO_ONE_CELLS
        aligned = AlignedLoss(centres * strides, strides, self.strides[:2][-1], count, not self.suppresses)
        parts = aligned(cells.logits, self._shapes(cells), cells.distances(), Objects.padded(targets), layout.padded)
        overlap, distances, classes = (self._gains[key] * part for key, part in zip(("box", "dfl", "cls"), parts))
        return {"box": overlap + distances, "class": classes}

    @cached_property
    def _oriented_criterion(self) -> Any:
        head = SimpleNamespace(stride=torch.tensor(self.strides), nc=self.head_classes, reg_max=self._bins)
        model = SimpleNamespace(model=[head], args=SimpleNamespace(**self._gains), parameters=self.model.parameters)
        return loss.v8OBBLoss(model) if self.suppresses else loss.v8OBBLoss(model, _ONE_TO_ONE_CELLS, 1)

    def _oriented_losses(self, cells: Cells, targets: Sequence[Objects], size: Size) -> dict[str, Tensor]:
        """One image at a time, since ultralytics' criterion divides by a sum over its whole batch."""
        assert cells.angles is not None
        outputs = {"scores": cells.logits.mT, "boxes": cells.distances().mT, "angle": cells.angles().mT}
        parts = []
        for objects, *image in zip(targets, *(output.split(1) for output in outputs.values())):
            # Of the ways to write one oriented box, the loss expects that of ultralytics' data loader.
            shapes = ops.xyxyxyxy2xywhr(outlines(objects.oriented)) / constant((*extent(size), 1), objects.boxes)
            labels = {"batch_idx": shapes.new_zeros(len(objects)), "cls": objects.labels.float(), "bboxes": shapes}
            parts.append(self._oriented_criterion(dict(zip(outputs, image), feats=cells.grids), labels)[0])
        overlap, classes, distances, angle = torch.stack(parts, 1)
        return {"box": overlap + distances + angle, "class": classes}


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
        return Decoded(shapes, cells.logits.sigmoid(), (prototypes, weights))
