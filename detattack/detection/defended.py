"""A detector's prediction behind an input defence."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import batched_nms

from detattack.core.defences import Defence
from detattack.core.pixels import Picture, to_pictures, to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Detections, Detector
from detattack.detection.metrics import iou


def predict(detector: Detector, pictures: Sequence[Picture], defence: Defence, rng: Randomness) -> list[Detections]:
    extent = np.array(pictures[0].shape[1::-1] * 2, np.float32)
    ballots: list[list[Detections]] = [[] for _ in pictures]
    for view in defence.views(to_tensor(pictures, detector.device), rng):
        for row, rows in enumerate(detector.predict(to_pictures(view.images))):
            if view.warps:  # where the whole picture went says how to bring the boxes back
                frame = view.move(row, torch.tensor([[0.0, 0.0, 1.0, 1.0]]))[0].numpy()
                origin, scale = np.tile(frame[:2], 2), np.tile(frame[2:] - frame[:2], 2)
                rows[:, :4] = ((rows[:, :4] / extent - origin) / scale).clip(0, 1) * extent
            ballots[row].append(rows)
    return [votes[0] if len(votes) == 1 else _vote(votes) for votes in ballots]


def _vote(ballots: list[Detections]) -> Detections:
    """Pool the draws' boxes by NMS. Each survivor scores the mean, over the draws, of its best match there."""
    pooled = torch.from_numpy(np.concatenate(ballots))
    pooled = pooled[pooled[:, 4].argsort(descending=True, stable=True)[:10_000]]
    most = max(len(rows) for rows in ballots)
    leaders = pooled[batched_nms(pooled[:, :4], pooled[:, 4], pooled[:, 5], 0.5)[: 4 * most]].numpy()
    matches = (((iou(leaders, rows) >= 0.5) & (leaders[:, 5:] == rows[:, 5])) * rows[:, 4] for rows in ballots)
    leaders[:, 4] = np.mean([scores.max(1, initial=0) for scores in matches], 0)
    return leaders[np.argsort(-leaders[:, 4], kind="stable")[:most]]
