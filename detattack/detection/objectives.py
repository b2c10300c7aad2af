"""Our objectives. They aim at the metric and read raw candidates, so they serve every detector alike."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.loop import Objective
from detattack.core.transforms import View
from detattack.detection.adapters.base import Candidates
from detattack.detection.surrogate import Surrogate, overlaps

P = dict(
    K=128,
    smin=0.03,
    near=0.35,
    pw=0.5,
    t1=-3.0,
    T1=1.0,
    t2=-1.0,
    T2=1.5,
    lam=0.3,
    other=1.0,
    far=0.2,
    vt=-6.0,
    vT=1.0,
    vp=1.0,
    m=2.0,
    kap=10.0,
    hold=0.65,
    mT=1.0,
    rpn=1.0,
    nk=24,
    box=0.0,
)
_ABSENT = -30.0


def _attacked(surrogate: Surrogate, head: Candidates) -> Tensor:
    """The logits of the classes under attack."""
    return head.logits[..., surrogate.wanted] if surrogate.options.classes else head.logits


def _heads(surrogate: Surrogate, view: View) -> list[Candidates]:
    """Proposals have no class, so an attack on some classes leaves them alone."""
    return [head for head in surrogate.heads(view) if not (head.proposals and surrogate.options.classes)]


def _nearest(surrogate: Surrogate, head: Candidates, view: View, row: int, objects: Tensor) -> Tensor:
    """For each object, the candidates that are most likely to stand for it."""
    overlap = overlaps(surrogate.place(view, row, objects)[:, None, :4], head.boxes[row])
    return (
        (overlap + 0.3 * head.logits[row].amax(1).sigmoid() * (overlap > 0.3))
        .topk(min(P["nk"], overlap.shape[1]))
        .indices
    )


def _detected_as(surrogate: Surrogate, head: Candidates, view: View, objects: Sequence[Tensor], purpose: str) -> Tensor:
    """A margin for each object: its best candidate has its label, stays on its box, and outscores all rivals."""
    threshold = torch.logit(torch.tensor(surrogate.options.conf), 1e-3).item()
    losses = []
    all_boxes = head.boxes
    for row, i in enumerate(view.index):
        near = surrogate.matched(purpose, head, view, row, partial(_nearest, surrogate, head, view, row, objects[i]))
        logits = head.logits[row][near]
        overlap = overlaps(surrogate.place(view, row, objects[i])[:, None, :4], all_boxes[row][near])
        own = F.one_hot(objects[i][:, 5].long() * (not head.proposals), logits.shape[2]).bool()[:, None]
        good = ((logits * own).sum(2) - P["kap"] * (P["hold"] - overlap).relu()).mul(2).logsumexp(1) / 2
        rivals = logits.masked_fill(own | (overlap[..., None] < 0.4), _ABSENT).flatten(1)
        bad = F.pad(rivals, (0, 1), value=threshold).mul(2).logsumexp(1) / 2
        losses.append(F.softplus((bad - good + P["m"]) / P["mT"]).sum() * (P["rpn"] if head.proposals else 1))
    return torch.stack(losses)


def _sparing(surrogate: Surrogate, heads: list[Candidates], view: View) -> Tensor | float:
    """Holds the detections of the classes that are not under attack."""
    return _detected_as(surrogate, heads[0], view, surrogate.bystanders, "spare") if surrogate.options.classes else 0


def mislabel(surrogate: Surrogate) -> Objective:
    return lambda view: torch.stack(
        [_detected_as(surrogate, head, view, surrogate.desired, "relabel") for head in surrogate.heads(view)]
    ).sum(0)


def vanishing(surrogate: Surrogate) -> Objective:
    def loss(view: View) -> Tensor:
        heads = _heads(surrogate, view)
        parts = [
            F.softplus((_attacked(surrogate, head) - P["vt"]) / P["vT"]).pow(P["vp"]).sum((1, 2))
            * (P["rpn"] if head.proposals else 1)
            for head in heads
        ]
        return torch.stack(parts).sum(0) + _sparing(surrogate, heads, view)

    return loss


def _beliefs(surrogate: Surrogate, head: Candidates, view: View, row: int) -> tuple[Tensor, Tensor]:
    found = surrogate.found[view.index[row]]
    objects = surrogate.place(view, row, found[found[:, 4] > P["smin"]][: P["K"]])
    overlap = overlaps(objects[:, None, :4], head.boxes[row])
    weights = objects[:, 4:5] ** P["pw"]
    own = F.one_hot(objects[:, 5].long() * (not head.proposals), head.logits.shape[2])
    hits = (overlap > P["near"]).float()
    real = hits.T @ (weights * (own + P["other"] * (1 - own)))
    real = real / hits.sum(0).clamp(min=1)[:, None] ** P.get("avg", 0.5)
    empty = ((overlap > P["far"]).sum(0) == 0).float()[:, None]
    if P.get("self"):
        s0 = head.logits[row].sigmoid()
        real = real * s0.pow(P["self"]) + P.get("self2", 0) * s0
    if P.get("cut"):
        empty = empty * (head.logits[row] < P["cut"])
    return real, empty


def untargeted(surrogate: Surrogate) -> Objective:
    def loss(view: View) -> Tensor:
        heads = _heads(surrogate, view)
        total = _sparing(surrogate, heads, view)
        for head in heads:
            rows = range(len(view.index))
            beliefs = [
                surrogate.matched("real", head, view, row, partial(_beliefs, surrogate, head, view, row))
                for row in rows
            ]
            real, empty = (torch.stack(part) for part in zip(*beliefs))
            z = head.logits
            down = real * F.softplus((z - P["t1"]) / P["T1"]) * P["T1"]
            up = empty * torch.sigmoid((z - P["t2"]) / P["T2"]) * P["T2"]
            total = total + (down - P["lam"] * up).sum((1, 2)) * (P["rpn"] if head.proposals else 1)
        return total

    return loss


def fabrication(surrogate: Surrogate) -> Objective:
    def loss(view: View) -> Tensor:
        heads = _heads(surrogate, view)
        parts = [torch.sigmoid(-_attacked(surrogate, head).amax(2) / 2).sum(1) for head in heads]
        return torch.stack(parts).sum(0) + _sparing(surrogate, heads, view)

    return loss
