"""The published detector attacks that the loss-targeted ones are compared with."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.attack import Weights, nothing_left
from detattack.core.boxes import Objects, extent, overlaps
from detattack.core.generators import TrainingBatch, generate, train_generator
from detattack.core.loop import Objective, Perturbed, descend
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.detection import native
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate
from detattack.detection.targets import target_label

# The papers' own settings. Proposals are given as their number, and the IoU of their NMS.
_DAG_PROPOSALS, _POA_PROPOSALS, _UEA_PROPOSALS = (3000, 0.9), (1000, 0.7), (300, 0.7)
_DAG_LEAST_IOU = _DAG_LEAST_SCORE = 0.1
_RAP_LEAST_IOU, _RAP_LEAST_SCORE = 0.3, 0.01
_RAP_MOST_ERROR = 1e-4
"""The mean squared change at a PSNR of 40 dB."""
_UEA_FEATURE_WEIGHTS = 1e-4, 2e-4
_UEA_DISTANCE_WEIGHT, _UEA_RATE = 0.005, 2e-3
"""The paper has 0.05 and 0.0001. With those, a short fitting mostly learns to change less."""
_PATTERN_SIDE = 32
"""In the network's pixels. A convolution treats every place alike, so each repeat of a pattern is one more example."""
_SSA_THICKNESS = 3
"""Of a cross, in the network's pixels."""
_SSA_PIXELS_PER_CHANGE = 50
_SSA_MARGIN = 0.9
"""Scores are pressed until they are under this share of the confidence threshold."""
_SSA_PATIENCE = 25
"""In steps. On a crowded picture, a last few detections come and go for as long as the attack runs."""
_SSA_FIRST_STEP, _SSA_HALVINGS = 32 / 255, (10, 25, 60, 100, 190)


def _proposals(surrogate: Surrogate, count: int, iou: float) -> list[Objects]:
    """On the clean images, as fractions of the picture."""
    found = surrogate.detector.propose(surrogate.inputs(surrogate.clean_view), surrogate.layout, count, iou)
    return [proposals.mapped(surrogate.layout.to_fractions) for proposals in found]


def _logits(surrogate: Surrogate, view: View, proposals: list[Objects]) -> list[Tensor]:
    boxes = [placed.boxes for placed in surrogate.placed(view, proposals)]
    return surrogate.detector.score_boxes(surrogate.inputs(view), surrogate.layout, boxes)


def _best_overlap(boxes: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
    """For each box, its highest IoU with an object, and that object's class."""
    overlap, nearest = F.pad(overlaps(boxes[:, None], objects.boxes), (0, 1)).max(1)
    return overlap, F.pad(objects.labels, (0, 1))[nearest]


def _dag(surrogate: Surrogate) -> Objective:
    boxes, labels, wrong = [], [], []
    proposals, classes = _proposals(surrogate, *_DAG_PROPOSALS), len(surrogate.detector.names)
    clean_logits = _logits(surrogate, surrogate.clean_view, proposals)
    for proposed, logits, objects, stream in zip(proposals, clean_logits, surrogate.targets, surrogate.rng.streams):
        overlap, label = _best_overlap(proposed.boxes, objects)
        keep = (overlap > _DAG_LEAST_IOU) & (logits.softmax(1).gather(1, label[:, None])[:, 0] > _DAG_LEAST_SCORE)
        # With one class, the only other is the background.
        shifts = label.new_tensor(stream.integers(1, max(classes, 2), classes).tolist())
        boxes.append(proposed[keep])
        labels.append(label[keep])
        wrong.append((label + shifts[label])[keep] % max(classes, 2))

    def loss(view: View) -> Tensor:
        sums = []
        for i, logits in zip(view.index, _logits(surrogate, view, boxes)):
            lead = logits.gather(1, labels[i][:, None]) - logits.gather(1, wrong[i][:, None])
            sums.append(lead[logits.argmax(1) == labels[i]].sum())
        return torch.stack(sums)

    return loss


def dag(job: DetectionJob) -> Perturbed:
    """Dense Adversary Generation (Xie et al. 2017): turn every frozen proposal that is still correct."""
    return job.descend(job.objective(_dag), stop=nothing_left)


def _rap(surrogate: Surrogate) -> Objective:
    detector, layout = surrogate.detector, surrogate.layout
    clean_offsets = detector.rpn(surrogate.inputs(surrogate.clean_view), layout).offsets

    def loss(view: View) -> Tensor:
        head, values = detector.rpn(surrogate.inputs(view), layout), []
        assert head.offsets is not None and clean_offsets is not None
        for row, (i, objects) in enumerate(zip(view.index, surrogate.placed(view, surrogate.targets))):
            alive = (head.logits[row, :, 0].sigmoid() > _RAP_LEAST_SCORE).nonzero()[:, 0]
            alive = alive[_best_overlap(head.boxes[row, alive].detach(), objects)[0] > _RAP_LEAST_IOU]
            logits, moved = head.logits[row, alive, 0], head.offsets[row, alive] - clean_offsets[i, alive]
            values.append(
                (F.softplus(logits).mean() + torch.exp(-moved.abs().mean())) / 2 if len(alive) else logits.sum()
            )
        return torch.stack(values)

    return loss


def rap(job: DetectionJob) -> Perturbed:
    """Robust Adversarial Perturbation (Li et al. 2018): against the proposal head alone, down to 40 dB PSNR."""

    def stop(images: Tensor, losses: Tensor) -> Tensor:
        return nothing_left(images, losses) | ((images - job.clean).square().mean((1, 2, 3)) >= _RAP_MOST_ERROR)

    return job.descend(job.objective(_rap), stop=stop)


def poa(job: DetectionJob) -> Perturbed:
    """Pick-Object-Attack (Nezami et al. 2021): the most frequent class, from inside its own proposals."""
    masks = []

    def factory(surrogate: Surrogate) -> Objective:
        names, proposals = surrogate.detector.names, _proposals(surrogate, *_POA_PROPOSALS)
        target = target_label(job.settings.target, names)
        picked, boxes = [], []
        for proposed, logits, objects in zip(
            proposals, _logits(surrogate, surrogate.clean_view, proposals), surrogate.targets
        ):
            others = objects.labels[objects.labels != (-1 if target is None else target)]
            picked.append(int(others.mode().values) if len(others) else -1)
            boxes.append(proposed[logits.argmax(1) == picked[-1]])
        masks.append(surrogate.covering(boxes) > 0)

        def loss(view: View) -> Tensor:
            sums = []
            for i, logits in zip(view.index, _logits(surrogate, view, boxes)):
                best, likelihood = logits.argmax(1), logits.log_softmax(1)
                if target is None:
                    sums.append((likelihood[:, picked[i]] - 1).sum() * (best == picked[i]).any())
                else:
                    sums.append(-likelihood[:, target].sum() * (best != target).any())
            return torch.stack(sums)

        return loss

    objective = job.objective(factory)
    return job.descend(objective, mask=torch.stack(masks).any(0), stop=nothing_left)


def _crosses(job: DetectionJob) -> Tensor:
    """A cross, three network pixels thick, through each detection: the surest first, while the pixel budget lasts."""
    height, width = job.clean.shape[2:]
    thickness = max(round(_SSA_THICKNESS * width / job.surrogates[0].layout.size[1]), 1)
    masks = torch.zeros(len(job.clean), 1, height, width, dtype=torch.bool)
    for i, mask in enumerate(masks[:, 0]):
        left = job.settings.pixels or height * width // _SSA_PIXELS_PER_CHANGE
        objects = Objects.joined([surrogate.targets[i] for surrogate in job.surrogates])
        surest_first = objects.boxes[objects.scores.argsort(descending=True)].cpu()
        corners = surest_first.clamp(0, 1) * torch.tensor(extent((height, width)))
        for x1, y1, x2, y2 in corners.round().long().tolist():
            inside = mask[y1:y2, x1:x2]
            cross = inside.clone()
            row, column = (max((length - thickness) // 2, 0) for length in cross.shape)
            cross[row : row + thickness] = cross[:, column : column + thickness] = True
            if (cost := int(cross.sum() - inside.sum())) <= left:
                inside.copy_(cross)
                left -= cost
    return masks.to(job.clean.device)


def ssa(job: DetectionJob) -> Perturbed:
    """The sparse attack (Bao 2020): free values on thin crosses, against the sum of the top scores."""

    def factory(surrogate: Surrogate) -> Objective:
        def loss(view: View) -> Tensor:
            scores = surrogate.attacked_classes(surrogate.heads(view)[0].logits).amax(2).sigmoid()
            return (scores * (scores > _SSA_MARGIN * job.settings.conf)).sum(1)

        return loss

    return job.settle(job.objective(factory), _SSA_PATIENCE, mask=_crosses(job))


def ssa_schedule(step: int, steps: int, eps: float) -> float:
    """The sparse attack's step, which halves five times."""
    return _SSA_FIRST_STEP / 2 ** sum(step >= halving for halving in _SSA_HALVINGS)


def _attention(surrogate: Surrogate, proposals: list[Objects]) -> Tensor:
    weights = surrogate.covering(proposals)
    return weights / weights.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)


def _uea_batch(draw: Callable[[], DetectionJob]) -> TrainingBatch:
    job = draw()
    proposals = [_proposals(surrogate, *_UEA_PROPOSALS) for surrogate in job.surrogates]
    attention = _attention(job.surrogates[0], proposals[0])

    def member_loss(surrogate: Surrogate, boxes: list[Objects], view: View) -> Tensor:
        logits = torch.cat(_logits(surrogate, view, boxes))
        # The lead of the best class over the runner-up, for the proposals that are not yet background.
        total = (logits.topk(2).values @ logits.new_tensor([1, -1]))[logits.argmax(1) < logits.shape[1] - 1].sum()
        weights = surrogate.inputs(view.showing(attention))
        for weight, features in zip(_UEA_FEATURE_WEIGHTS, surrogate.features(view)):
            unrelated = Randomness.seeded(0, [0]).uniform(features[:1].detach())
            total = (
                total + weight * (F.interpolate(weights, features.shape[2:]) * (features - unrelated)).square().sum()
            )
        return total

    def loss(attacked: Tensor) -> Tensor:
        view = job.surrogates[0].clean_view.showing(attacked)
        fooling = sum(member_loss(surrogate, boxes, view) for surrogate, boxes in zip(job.surrogates, proposals))
        return (fooling + _UEA_DISTANCE_WEIGHT * (attacked - job.clean).square().sum()) / len(attacked)

    return TrainingBatch(job, loss, attention)


def fit_uea(draw: Callable[[], DetectionJob]) -> Weights:
    """Train UEA's generator on the jobs that `draw` gives."""
    return train_generator(partial(_uea_batch, draw), rate=_UEA_RATE, discriminator=True)


def uea(job: DetectionJob) -> Perturbed:
    """Unified and Efficient Adversary (Wei et al. 2019): a generator's output, weighted by the proposals."""
    return job.result(generate(job, _attention(job.surrogates[0], _proposals(job.surrogates[0], *_UEA_PROPOSALS))))


def _with_pattern(job: DetectionJob, pattern: Tensor) -> Tensor:
    """The pattern lies on the network's pixels from the top left corner, and repeats."""
    height, width = job.surrogates[0].layout.size
    tiled = pattern.repeat(1, 1, -(-height // pattern.shape[2]), -(-width // pattern.shape[3]))[:, :, :height, :width]
    return job.clean + F.interpolate(tiled, job.clean.shape[2:], mode="nearest-exact")


def fit_universal(draw: Callable[[], DetectionJob]) -> Weights:
    """TOG's universal perturbation: the loop runs on one pattern, and each step sees other images."""
    first = draw()
    grey = first.clean.new_full((1, 3, _PATTERN_SIDE, _PATTERN_SIDE), 128 / 255)

    def loss(view: View) -> Tensor:
        job = draw()
        attacked = job.surrogates[0].clean_view.showing(_with_pattern(job, view.images - grey).clamp(0, 1))
        return job.objective(native.vanishing)(attacked).sum()[None]

    return {"pattern": descend(grey, loss, first.recipe, first.budget, first.rng[[0]]).images - grey}


def universal(job: DetectionJob) -> Perturbed:
    """Add the fitted pattern."""
    return job.result(_with_pattern(job, job.fitted["pattern"].to(job.clean.device)))
