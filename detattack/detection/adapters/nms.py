"""From candidates to detections, for the adapters whose frameworks leave that to the caller."""

from torch import Tensor
from torchvision.ops import nms

LOWEST_SCORE = 0.001
"""AP counts detections down to this score, as ultralytics and YOLOv5 do when they validate."""
USUAL_IOU = 0.7
"""That of ultralytics' `val`. Its predictor has had this and 0.5, and our figures must not move with its releases."""
USUAL_MAX_DET = 500
"""VisDrone's cap. COCO's 100 would cut off crowded scenes."""

_MOST_CANDIDATES = 30_000  # as in ultralytics
_CLASS_SPACING = 1e5
"""Each class's boxes are moved this many pixels further, so that one NMS treats the classes apart."""


def ranked(scores: Tensor, *, multi_label: bool) -> tuple[Tensor, Tensor]:
    """The candidates and classes that pass `LOWEST_SCORE`, best first.

    Args:
        scores: one image's (candidate, class) scores.
        multi_label: whether a candidate may pass with several classes, and not only with its best.
    """
    if multi_label:
        index, labels = (scores > LOWEST_SCORE).nonzero().T
    else:
        best, labels = scores.max(1)
        index = (best > LOWEST_SCORE).nonzero()[:, 0]
        labels = labels[index]
    order = scores[index, labels].argsort(descending=True, stable=True)[:_MOST_CANDIDATES]
    return index[order], labels[order]


def survivors(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, most: int) -> Tensor:
    """The positions that class-wise NMS keeps. There is no time limit: boxes lost to one would read as damage.

    Args:
        boxes: (n, 4) corners, best first.
        scores: their scores.
        labels: their classes.
        iou: a box is dropped where it overlaps a better one of its class by more than this.
        most: the most positions to return.
    """
    # NMS is quadratic, and a box's fate depends only on better ones: stop as soon as enough survive.
    considered = 2 * most
    while True:
        apart = boxes[:considered].double() + labels[:considered, None].double() * _CLASS_SPACING
        kept = nms(apart, scores[:considered].double(), iou)
        if len(kept) >= most or considered >= len(boxes):
            return kept[:most]
        considered *= 2
