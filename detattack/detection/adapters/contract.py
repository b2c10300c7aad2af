"""`check_detector`: whether an adapter keeps the contract of `Predictor` and `Detector`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import Capability
from detattack.core.boxes import Detections, Objects, extent, iou, sides
from detattack.core.loop import gradients_on
from detattack.core.pixels import Picture, to_tensor
from detattack.core.randomness import Randomness
from detattack.data.demo import scene
from detattack.detection.adapters.base import Candidates, Detector, Layout, Predictor, predictions
from detattack.errors import InputError

_COMPARED = 5
"""How many of a picture's best detections are looked for."""
_SAME_PREDICTION = 0.95, 0.01
"""The least IoU, and the most difference in score, between two float32 predictions of one picture."""
_SAME_CANDIDATE = 0.7, 0.1
"""The same between a detection and its candidate, which may come from bfloat16 and from a resize without rounding."""
_SCORE_RATIO = 2.0
"""A low score is also held to this factor, since any two low scores are close."""


@gradients_on()
def check_detector(detector: Predictor, pictures: Sequence[Picture] | None = None) -> None:
    """Try an adapter, and raise an `InputError` that says what is wrong if it breaks the contract.

    Predictions must be well formed, and must not depend on the batch. A `Detector` must also have candidates that
    are its predictions, that do not depend on the batch, and that carry a gradient; so must its loss, if it has one.

    Args:
        detector: a `Predictor` or a `Detector`.
        pictures: (height, width, 3) uint8 RGB arrays on which the model detects something. By default they are
            generated scenes, on which most models have detections with low scores.
    """
    if not isinstance(detector, Predictor):
        raise InputError(f"a {type(detector).__name__} is not a Predictor or Detector; for a model, check its adapter")
    names = getattr(detector, "names", None)
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise InputError("`names` must be a list of the model's class names")
    pictures = [scene(np.random.default_rng(0))[0]] if pictures is None else pictures
    for picture in pictures:
        other = np.ascontiguousarray(picture[::-1, ::-1] // 2)  # a darker batch mate shows up any shared statistics
        (alone,) = predictions(detector, [picture])
        if (sides(alone.boxes) < 0).any():
            raise InputError("`predict` returned boxes that are not corners: x2 is under x1, or y2 under y1")
        for batch, cause in (
            ([picture], "changes from one call to the next; is the model in evaluation mode?"),
            ([other, picture], "depends on the other pictures in its batch"),
        ):
            again = predictions(detector, batch)[-1]
            if not (_among(alone, again, *_SAME_PREDICTION).all() and _among(again, alone, *_SAME_PREDICTION).all()):
                raise InputError(f"a picture's prediction {cause}")
        if isinstance(detector, Detector):
            _check_gradients(detector, picture, other)


def _among(wanted: Detections, found: Detections, least_iou: float, tolerance: float) -> np.ndarray:
    """Which of the best `wanted` detections are in `found`. A cap or NMS may choose freely among many ties."""
    best = wanted[(sides(wanted.boxes) > 1).all(1)][:_COMPARED]
    ours, theirs = best.scores[:, None], found.scores
    alike = (np.abs(ours - theirs) <= tolerance) & (np.maximum(ours, theirs) <= _SCORE_RATIO * np.minimum(ours, theirs))
    present = (alike & (best.labels[:, None] == found.labels) & (iou(best.shapes, found.shapes) >= least_iou)).any(1)
    ties = np.isclose(best.scores[:, None], wanted.scores, rtol=1e-5)
    tied = (ties.sum(1) > _COMPARED) | ((ties.sum(1) > 1) & ties[:, -1:].any(1))
    return present | (tied & alike.any(1))


def _check_gradients(detector: Detector, picture: Picture, other: Picture) -> None:
    size = picture.shape[0], picture.shape[1]
    layout = detector.layout(size)
    images = to_tensor([picture], detector.device).requires_grad_()
    pair = layout.place(to_tensor([other, picture], detector.device))
    head = detector.candidates(layout.place(images), layout)[0]
    columns = 5 if head.oriented else 4
    if head.logits.shape[::2] != (1, len(detector.names)) or head.shapes.shape != (*head.logits.shape[:2], columns):
        raise InputError(
            f"the candidates' logits have the shape {tuple(head.logits.shape)} and their boxes "
            f"{tuple(head.shapes.shape)}; expected (1, n, {len(detector.names)}) and (1, n, {columns})"
        )
    _require_gradient(head.logits.amax(2).sum(), images, "the candidates' logits")
    candidates = _as_detections(head, 0, layout, size)
    expected = predictions(detector.whole_frame, [picture])[0].clipped(size)
    # One miss is allowed, since rounding may change which proposals or queries a model picks.
    if (present := _among(expected, candidates, *_SAME_CANDIDATE)).sum() < max(len(present) - 1, min(len(present), 1)):
        raise InputError(
            "the candidates are not the predictions: the best detections have no candidate with their box, class and "
            "score. Check `layout`, the normalisation, the channel order, and that the logits are those of the scores"
        )
    with torch.no_grad():
        in_batch = detector.candidates(pair, layout)[0].logits[1]
    tops = [logits.flatten().topk(min(_COMPARED, logits.numel())).values for logits in (head.logits[0], in_batch)]
    if not torch.allclose(tops[0], tops[1], atol=0.1, rtol=0.02):
        raise InputError("a picture's candidates depend on the other pictures in its batch")
    if Capability.LOSSES in detector.capabilities:
        _check_losses(detector, layout, images, pair)


def _as_detections(head: Candidates, row: int, layout: Layout, size: tuple[int, int]) -> Detections:
    """Every class of the best candidates, in the picture's pixels."""
    scores = head.logits[row].detach().sigmoid()
    best = scores.flatten().topk(min(5000, scores.numel()))
    index, labels = best.indices // scores.shape[1], best.indices % scores.shape[1]
    found = Detections.of(torch.column_stack([head.boxes[row, index], best.values, labels]))
    if head.oriented:
        found = replace(found, oriented=head.shapes[row, index].detach().cpu().numpy())
    scale = np.divide(extent(size), extent(layout.size))[:2]
    return found.moved(shift=(-layout.left, -layout.top)).moved(scale.tolist()).clipped(size)


def _require_gradient(value: Tensor, images: Tensor, what: str) -> None:
    gradient = torch.autograd.grad(value, images, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None or not gradient.any():
        raise InputError(f"{what} have no gradient to the input; look for no_grad, detach, rounding or NumPy")
    if not gradient.isfinite().all():
        raise InputError(f"{what} have a gradient that is not finite")


def _check_losses(detector: Detector, layout: Layout, images: Tensor, pair: Tensor) -> None:
    box = layout.to_network(images.new_tensor([[0.3, 0.3, 0.6, 0.7]]))
    target = Objects(box, box.new_ones(1), box.new_zeros(1).long() + len(detector.names) - 1)
    alone = detector.losses(layout.place(images), layout, [target], Randomness.seeded(0, "b"))
    if set(alone) != set(detector.loss_parts) or any(part.shape != (1,) for part in alone.values()):
        raise InputError(f"`losses` must return one value for each image under each of {detector.loss_parts}")
    _require_gradient(torch.stack(list(alone.values())).sum(), images, "the losses")
    with torch.no_grad():
        together = detector.losses(pair, layout, [target[:0], target], Randomness.seeded(0, "ab"))
    for name, part in together.items():
        if not part.isfinite().all():
            raise InputError(f"the {name} loss is not finite for an image without objects")
        if not torch.allclose(part[1], alone[name][0], rtol=0.1, atol=1e-3):
            raise InputError(f"a picture's {name} loss depends on the other pictures in its batch")
