"""Our objectives. They aim at the metric and read raw candidates, so they serve every detector alike.

The constants were chosen on VisDrone training images.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates
from detattack.detection.surrogate import Surrogate, overlaps

_ABSENT = -30.0


def _attacked(surrogate: Surrogate, logits: Tensor) -> Tensor:
    """The last axis, cut down to the classes under attack."""
    return logits[..., surrogate.wanted] if surrogate.options.classes else logits


def _own_class(head: Candidates, objects: Tensor) -> Tensor:
    """(object, class), true at each object's label."""
    return F.one_hot(objects[:, 5].long() * (not head.proposals), head.logits.shape[2]).bool()


def _nearest(head: Candidates, row: int, objects: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each object, the candidates most likely to stand for it; and which candidates touch it at all."""
    overlap = overlaps(objects[:, None, :4], head.boxes[row])
    touching = overlap > 0.3
    likelihood = overlap + 0.3 * head.logits[row].amax(1).sigmoid() * touching
    return likelihood.topk(min(count, overlap.shape[1]), sorted=False).indices, touching


def _around(
    head: Candidates, objects: Sequence[Tensor], near: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the objects of the whole batch: their image, own class, and their near candidates' logits and IoU."""
    rows = torch.cat([index.new_full((len(index),), row) for row, index in enumerate(near)])
    everything, index = torch.cat(list(objects)), torch.cat(list(near))
    overlap = overlaps(everything[:, None, :4], head.boxes[rows[:, None], index])
    return rows, _own_class(head, everything)[:, None], head.logits[rows[:, None], index], overlap


def _soft_maximum(values: Tensor) -> Tensor:
    return (4 * values).logsumexp(1) / 4


def _detected_as(surrogate: Surrogate, head: Candidates, view: View, objects: Sequence[Tensor]) -> Tensor:
    """A margin for each object: its best candidate has its label, stays on its box, and outscores all rivals."""
    placed = surrogate.placed(view, objects)
    near = surrogate.matched("label", head, view, lambda row: _nearest(head, row, placed[row], 24)[0])
    rows, own, logits, overlap = _around(head, placed, near)
    threshold = torch.logit(torch.tensor(surrogate.options.conf), 1e-3).item()
    hold = 10 if head.fixed else 20  # boxes that are refined from proposals drift more
    good = _soft_maximum((logits * own).sum(2) - hold * F.softplus(0.65 - overlap, beta=20))
    rivals = logits.masked_fill(own | (overlap[..., None] < 0.3), _ABSENT).flatten(1)
    bad = _soft_maximum(F.pad(rivals, (0, 1), value=threshold))
    margins = F.softplus(bad + 4 - good) + F.softplus(threshold + 2 - good)
    return logits.new_zeros(len(placed)).index_add(0, rows, margins)


def _over_heads(surrogate: Surrogate, head_loss: Callable[[Candidates, View], Tensor], sparing: float) -> Objective:
    """The sum over the heads. An attack on some classes holds the others' detections, with the weight `sparing`,
    and leaves the proposals, which have no class, alone."""

    def loss(view: View) -> Tensor:
        heads = surrogate.heads(view)
        if not surrogate.options.classes:
            return torch.stack([head_loss(head, view) for head in heads]).sum(0)
        return head_loss(heads[0], view) + sparing * _detected_as(surrogate, heads[0], view, surrogate.bystanders)

    return loss


def mislabel(surrogate: Surrogate) -> Objective:
    objects = surrogate.desired
    return lambda view: torch.stack(
        [_detected_as(surrogate, head, view, objects) for head in surrogate.heads(view)]
    ).sum(0)


def vanishing(surrogate: Surrogate) -> Objective:
    """Press on every score, and the harder the higher it is.

    A proposal head always proposes its best boxes, so lowering them all only brings up new ones that the attack
    has not seen. It is lowered on the objects and raised a little elsewhere, which keeps it proposing background.
    """

    def proposal_weights(head: Candidates, view: View, row: int) -> Tensor:
        objects = surrogate.place(view, row, surrogate.found[view.index[row]][:100])
        return torch.where(_nearest(head, row, objects, 1)[1].any(0), 0.1, -0.001)

    def head_loss(head: Candidates, view: View) -> Tensor:
        pressure = F.softplus(_attacked(surrogate, head.logits) + 5).square().sum(2)
        if head.proposals:
            pressure = pressure * torch.stack(
                surrogate.matched("on", head, view, partial(proposal_weights, head, view))
            )
        return pressure.sum(1)

    return _over_heads(surrogate, head_loss, 3)


def fabrication(surrogate: Surrogate) -> Objective:
    """Raise the soft share of the candidates that pass."""

    def head_loss(head: Candidates, view: View) -> Tensor:
        return torch.sigmoid(-_attacked(surrogate, head.logits).amax(2) / 2).mean(1)

    return _over_heads(surrogate, head_loss, 1e-4)


def _likely_objects(surrogate: Surrogate) -> tuple[list[Tensor], list[Tensor]]:
    """Detections down to low scores, since AP counts those too, and a weight for each that favours rare classes."""
    objects, weights = [], []
    for rows in surrogate.found:
        rows = rows[surrogate.wanted[rows[:, 5].long()]]
        rows = rows[: max(100, int((rows[:, 4] >= surrogate.options.conf).sum()))]
        class_mass = (rows[:, 5:6] == rows[:, 5]).float() @ rows[:, 4]
        objects.append(rows)
        weights.append(F.normalize(rows[:, 4] / (1 + class_mass).sqrt(), p=1, dim=0))
    return objects, weights


def untargeted(surrogate: Surrogate) -> Objective:
    """AP falls when false detections outrank true ones.

    Each likely object's best score is lowered, where sliding off its box counts as much as losing confidence.
    The scores that belong to no object are raised, the highest first.
    """
    objects, weights = _likely_objects(surrogate)

    def match(head: Candidates, placed: list[Tensor], row: int) -> tuple[Tensor, Tensor]:
        near, touching = _nearest(head, row, placed[row], 16)
        belief = _own_class(head, placed[row]) * (placed[row][:, 4:5] / 0.1).clamp(max=1)
        return near, 1 - (touching.T.float() @ belief).clamp(max=1)

    def head_loss(head: Candidates, view: View) -> Tensor:
        placed = surrogate.placed(view, objects)
        near, false = zip(*surrogate.matched("real", head, view, partial(match, head, placed)))
        rows, own, logits, overlap = _around(head, placed, near)
        best = (logits - 3 * ~own + F.logsigmoid(16 * (overlap - 0.65))[..., None]).flatten(1).logsumexp(1)
        pressure = torch.cat([weights[i] for i in view.index]) * F.softplus(best + 3)
        false_mass = _attacked(surrogate, torch.stack(false) * torch.sigmoid((head.logits - 1) / 0.6)).sum((1, 2))
        return (-0.36 * torch.log(false_mass + head.logits.shape[2])).index_add(0, rows, pressure) * (
            0.2 if head.proposals else 1
        )

    return _over_heads(surrogate, head_loss, 0.01)
