"""Candidates from the output maps of each of mmdet's dense heads, decoded as its own prediction decodes them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from detattack.core.devices import constant
from detattack.core.pixels import Size
from detattack.detection.adapters.base import Candidates, joint_logit, one_against_rest

Maps = Sequence[Tensor]
"""One (batch, channel, height, width) output for each level of the pyramid."""
type Decoder = Callable[[Any, Sequence[Any], Size], Candidates]
"""From a head, what its forward pass returned, and the size of the network's input."""

_CACHED_GRIDS = 8
_TINY = 1e-30
"""Keeps the logarithm of a score that has underflowed finite."""
_NEARLY_CERTAIN = -1e-6
"""The logarithm of the highest score that float32 tells from 1."""


def _flattened(levels: Maps, channels: int) -> Tensor:
    """The maps as (batch, prior, channel), in the order of the head's priors."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, channels) for level in levels], 1).float()


def _priors(generator: Any, levels: Maps, **options: Any) -> list[Tensor]:
    return _grid_priors(generator, tuple(level.shape[2:] for level in levels), levels[0].device, **options)


@lru_cache(_CACHED_GRIDS)
@torch.inference_mode(False)
def _grid_priors(generator: Any, sizes: tuple[Size, ...], device: torch.device, **options: Any) -> list[Tensor]:
    return generator.grid_priors(sizes, device=device, **options)


def _per_prior(values: Sequence[float], priors: Sequence[Tensor]) -> Tensor:
    """(prior, 1): each level's value, such as its stride, for each of its priors."""
    return torch.cat([level.new_full((len(level), 1), value) for value, level in zip(values, priors)])


def _strides(head: Any, priors: Sequence[Tensor]) -> Tensor:
    return _per_prior([across for across, down in head.prior_generator.strides], priors)


def _class_logits(head: Any, levels: Maps) -> Tensor:
    logits = _flattened(levels, head.cls_out_channels)
    return logits if getattr(head, "use_sigmoid_cls", True) else one_against_rest(logits)


def _logit(log_scores: Tensor) -> Tensor:
    """From the logarithm of a score. The gradient of a score that has reached 1 is kept."""
    held = log_scores + (log_scores.clamp(max=_NEARLY_CERTAIN) - log_scores).detach()
    return held - torch.log(-torch.expm1(held))


def _score_logits(levels: Maps, channels: int) -> Tensor:
    """For a head whose maps are scores already."""
    return _logit(_flattened(levels, channels).clamp(min=_TINY).log())


def _with_factor(logits: Tensor, locate: Callable[[], Tensor], factors: Tensor) -> Candidates:
    """For a head that multiplies its scores by an objectness or centre-ness, given as (batch, prior, 1) logits."""
    return Candidates(joint_logit(factors, logits), locate, factors[..., 0])


def _decoded(head: Any, priors: Tensor, offsets: Tensor, *more: Tensor) -> Tensor:
    priors, *each = (values.repeat(len(offsets), 1) for values in (priors, *more))
    return head.bbox_coder.decode(priors, offsets.flatten(0, 1), *each).view(len(offsets), -1, 4)


def usual(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    """The `Decoder` of RetinaNet, FCOS, SSD, RTMDet and most others.

    Args:
        head: the dense head.
        outputs: its class maps, its box maps and, where it has them, its objectness or centre-ness maps.
        size: the height and width of the network's input.
    """
    logits, offsets = _class_logits(head, outputs[0]), _flattened(outputs[1], 4)

    def locate() -> Tensor:
        return _decoded(head, torch.cat(_priors(head.prior_generator, outputs[0])), offsets)

    if len(outputs) > 2:
        return _with_factor(logits, locate, _flattened(outputs[2], 1))
    return Candidates(logits, locate, offsets=offsets)


def _before_masks(count: int) -> Decoder:
    """For a usual head whose outputs after the first `count` describe masks."""
    return lambda head, outputs, size: usual(head, outputs[:count], size)


def _yolox(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    classes, boxes, objectness = outputs

    def locate() -> Tensor:
        priors = torch.cat(_priors(head.prior_generator, classes, with_stride=True))
        return head._bbox_decode(priors, _flattened(boxes, 4))

    return _with_factor(_class_logits(head, classes), locate, _flattened(objectness, 1))


def _yolov3(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    (levels,) = outputs
    centres, sides, objectness, classes = _flattened(levels, head.num_attrib).split([2, 2, 1, head.num_classes], 2)

    def locate() -> Tensor:
        priors, offsets = _priors(head.prior_generator, levels), torch.cat([centres.sigmoid(), sides], 2)
        return _decoded(head, torch.cat(priors), offsets, _per_prior(head.featmap_strides, priors))

    return _with_factor(classes, locate, objectness)


def _gfl(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    classes, distributions = outputs

    def locate() -> Tensor:
        priors, bins = _priors(head.prior_generator, classes), _flattened(distributions, 4 * (head.reg_max + 1))
        distances = head.integral(bins).view(len(bins), -1, 4) * _strides(head, priors)
        return _decoded(head, head.anchor_center(torch.cat(priors)), distances)

    return Candidates(_class_logits(head, classes), locate)


def _tood(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    scores, boxes = outputs
    return Candidates(
        _score_logits(scores, head.cls_out_channels),
        lambda: _flattened(boxes, 4) * _strides(head, _priors(head.prior_generator, scores)),
    )


def _paa(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    """Its score is the geometric mean of the class score and the predicted IoU."""
    product = usual(head, outputs, size)
    return Candidates(_logit(F.logsigmoid(product.logits) / 2), product.locate, product.objectness)


def _by_level(scales: str) -> Decoder:
    """For FoveaBox and RepPoints, which decode each level by its entry in the head's attribute `scales`."""

    def decode(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
        classes, boxes = outputs

        def level(priors: Tensor, offsets: Tensor, scale: float) -> Tensor:
            return torch.stack([head._bbox_decode(priors, image, scale, size) for image in _flattened([offsets], 4)])

        def locate() -> Tensor:
            return torch.cat(list(map(level, _priors(head.prior_generator, classes), boxes, getattr(head, scales))), 1)

        return Candidates(_class_logits(head, classes), locate)

    return decode


def _sabl(head: Any, outputs: Sequence[Any], size: Size) -> Candidates:
    """Its score is multiplied by how sure the head is of the bucket in which each side lies."""
    classes, sides = outputs
    anchors = torch.cat(_priors(head.square_anchor_generator, classes))
    buckets, offsets = (_flattened(maps, 4 * head.side_num) for maps in zip(*sides))
    boxes, sureness = map(torch.stack, zip(*(head.bbox_coder.decode(anchors, pair) for pair in zip(buckets, offsets))))
    return Candidates(_logit(F.logsigmoid(_class_logits(head, classes)) + sureness[..., None].log()), lambda: boxes)


def _centernet(head: Any, outputs: Sequence[Maps], size: Size) -> Candidates:
    heat, sides, shifts = outputs

    def locate() -> Tensor:
        rows, columns = heat[0].shape[2:]
        cells = torch.cartesian_prod(*(torch.arange(n, device=heat[0].device) for n in (rows, columns))).flip(1)
        boxes = bbox_cxcywh_to_xyxy(torch.cat([cells + _flattened(shifts, 2), _flattened(sides, 2)], 2))
        return boxes * constant((size[1] / columns, size[0] / rows) * 2, boxes)

    return Candidates(_score_logits(heat, head.num_classes), locate)


DECODERS: dict[str, Decoder] = {
    "BaseDenseHead": usual,
    "CenterNetHead": _centernet,
    "CondInstBboxHead": _before_masks(3),
    "FoveaHead": _by_level("base_edge_list"),
    "GFLHead": _gfl,
    "PAAHead": _paa,
    "RTMDetInsHead": _before_masks(2),
    "RepPointsHead": _by_level("point_strides"),
    "SABLRetinaHead": _sabl,
    "TOODHead": _tood,
    "YOLACTHead": _before_masks(2),
    "YOLOV3Head": _yolov3,
    "YOLOXHead": _yolox,
}
"""By the name of the class from which a head has its decoding."""
