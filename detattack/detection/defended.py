"""A model's prediction behind an input defence."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import batched_nms

from detattack.core.boxes import MATCHING_IOU, Detections, extent, iou, sides
from detattack.core.defences import Defence
from detattack.core.pixels import Picture, to_pictures, to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Predictor, predictions

_MOST_POOLED = 10_000
_CANDIDATES_PER_SLOT = 4
"""Voting reorders the pooled boxes, so it is done for this many times as many as are kept."""


def predict(
    model: Predictor, pictures: Sequence[Picture], defence: Defence | None, seed: int, names: Sequence[object]
) -> list[Detections]:
    """The detections on pictures of one size, in their own pixels.

    Args:
        model: any predictor.
        pictures: before the defence.
        defence: None for the model's plain prediction.
        seed: with `names`, one for each picture, it decides a random defence's draws.
    """
    if defence is None:
        return predictions(model, pictures)
    size = pictures[0].shape[0], pictures[0].shape[1]
    ballots: list[list[Detections]] = [[] for _ in pictures]
    whole = torch.tensor([0.0, 0.0, 1.0, 1.0], device=model.device).expand(len(pictures), 1, 4)
    for view in defence.views(to_tensor(pictures, model.device), Randomness.for_purpose("defence", seed, names)):
        for row, found in enumerate(predictions(model, to_pictures(view.images))):
            if view.warps:  # where the whole picture went says how to bring the boxes back
                frame = view.move(whole)[row, 0].cpu().numpy()
                found = found.moved(shift=-(frame * extent(size))[:2]).moved(1 / sides(frame)).clipped(size)
            ballots[row].append(found)
    return [votes[0] if len(votes) == 1 else _vote(votes) for votes in ballots]


def _vote(ballots: list[Detections]) -> Detections:
    """Pool the draws' boxes by NMS. Each survivor scores the mean, over the draws, of its best match there."""
    pooled, most = Detections.joined(ballots).best_first()[:_MOST_POOLED], max(map(len, ballots))
    kept = batched_nms(*map(torch.tensor, (pooled.boxes, pooled.scores, pooled.labels)), MATCHING_IOU)
    leaders = pooled[kept[: _CANDIDATES_PER_SLOT * most].numpy()]

    def best_match(found: Detections) -> np.ndarray:
        same = (iou(leaders.shapes, found.shapes) >= MATCHING_IOU) & (leaders.labels[:, None] == found.labels)
        return (same * found.scores).max(1, initial=0)

    scores = np.mean([best_match(found) for found in ballots], 0)
    return Detections(leaders.boxes, scores, leaders.labels, leaders.oriented).best_first()[:most]
