"""The published detector attacks that the loss-targeted ones are compared with."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from detattack.core.attack import Weights, nothing_left
from detattack.core.generators import Lesson, generate, train_generator
from detattack.core.loop import Objective, Perturbed, descend
from detattack.core.randomness import Randomness
from detattack.core.transforms import View
from detattack.data.class_names import find_class
from detattack.detection import native
from detattack.detection.job import DetectionJob
from detattack.detection.surrogate import Surrogate, overlaps


def _proposals(surrogate: Surrogate, count: int, iou: float) -> list[Tensor]:
    """On the clean images: rows of fractional corners and score."""
    found = surrogate.detector.propose(surrogate.inputs(surrogate.clean_view), surrogate.layout, count, iou)
    return [torch.cat([surrogate.layout.to_fractions(rows[:, :4]), rows[:, 4:]], 1) for rows in found]


def _logits(surrogate: Surrogate, view: View, boxes: list[Tensor]) -> list[Tensor]:
    placed = [rows[:, :4] for rows in surrogate.placed(view, boxes)]
    return surrogate.detector.score_boxes(surrogate.inputs(view), surrogate.layout, placed)


def _best_overlap(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """For each box, its highest IoU with an object, and that object's class."""
    overlap, nearest = F.pad(overlaps(boxes[:, None, :4], objects[:, :4]), (0, 1)).max(1)
    return overlap, F.pad(objects[:, 5], (0, 1))[nearest].long()


def _dag(surrogate: Surrogate) -> Objective:
    boxes, labels, wrong = [], [], []
    proposals, classes = _proposals(surrogate, 3000, 0.9), len(surrogate.detector.names)
    clean_logits = _logits(surrogate, surrogate.clean_view, proposals)
    for rows, logits, objects, stream in zip(proposals, clean_logits, surrogate.targets, surrogate.rng.streams):
        overlap, label = _best_overlap(rows, objects)
        keep = (overlap > 0.1) & (logits.softmax(1).gather(1, label[:, None])[:, 0] > 0.1)
        # With one class, the only other is the background.
        shifts = label.new_tensor(stream.integers(1, max(classes, 2), classes).tolist())
        boxes.append(rows[keep])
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
            alive = (head.logits[row, :, 0].sigmoid() > 0.01).nonzero()[:, 0]
            alive = alive[_best_overlap(head.boxes[row, alive].detach(), objects)[0] > 0.3]
            logits, moved = head.logits[row, alive, 0], head.offsets[row, alive] - clean_offsets[i, alive]
            values.append(
                (F.softplus(logits).mean() + torch.exp(-moved.abs().mean())) / 2 if len(alive) else logits.sum()
            )
        return torch.stack(values)

    return loss


def rap(job: DetectionJob) -> Perturbed:
    """Robust Adversarial Perturbation (Li et al. 2018): against the proposal head alone, down to 40 dB PSNR."""

    def stop(images: Tensor, losses: Tensor) -> Tensor:
        return nothing_left(images, losses) | ((images - job.clean).square().mean((1, 2, 3)) >= 1e-4)

    return job.descend(job.objective(_rap), stop=stop)


def poa(job: DetectionJob) -> Perturbed:
    """Pick-Object-Attack (Nezami et al. 2021): the most frequent class, from inside its own proposals."""
    masks = []

    def aim(surrogate: Surrogate) -> Objective:
        names, proposals = surrogate.detector.names, _proposals(surrogate, 1000, 0.7)
        target = find_class(job.options.target, names) if job.options.target else None
        picked, boxes = [], []
        for rows, logits, objects in zip(
            proposals, _logits(surrogate, surrogate.clean_view, proposals), surrogate.targets
        ):
            others = objects[objects[:, 5] != (-1 if target is None else target), 5]
            picked.append(int(others.mode().values) if len(others) else -1)
            boxes.append(rows[logits.argmax(1) == picked[-1]])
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

    objective = job.objective(aim)
    return job.descend(objective, mask=torch.stack(masks).any(0), stop=nothing_left)


def _crosses(job: DetectionJob) -> Tensor:
    """A cross, three network pixels thick, through each detection: the surest first, while the pixel budget lasts."""
    height, width = job.clean.shape[2:]
    thickness = max(round(3 * width / job.surrogates[0].layout.size[1]), 1)
    masks = torch.zeros(len(job.clean), 1, height, width, dtype=torch.bool)
    for i, mask in enumerate(masks[:, 0]):
        left = job.options.pixels or height * width // 50
        objects = torch.cat([surrogate.targets[i] for surrogate in job.surrogates]).cpu()
        corners = objects[objects[:, 4].argsort(descending=True), :4].clamp(0, 1) * torch.tensor([width, height] * 2)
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

    def aim(surrogate: Surrogate) -> Objective:
        def loss(view: View) -> Tensor:
            scores = surrogate.heads(view)[0].logits[..., surrogate.wanted].amax(2).sigmoid()
            return (scores * (scores > 0.9 * job.options.conf)).sum(1)

        return loss

    return job.descend(job.objective(aim), mask=_crosses(job), stop=nothing_left)


def ssa_schedule(step: int, steps: int, eps: float) -> float:
    return 32 / 255 / 2 ** sum(step >= halving for halving in (10, 25, 60, 100, 190))


def _attention(surrogate: Surrogate, proposals: list[Tensor]) -> Tensor:
    weights = surrogate.covering(proposals)
    return weights / weights.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)


def _uea_lesson(draw: Callable[[], DetectionJob]) -> Lesson:
    job = draw()
    proposals = [_proposals(surrogate, 300, 0.7) for surrogate in job.surrogates]
    attention = _attention(job.surrogates[0], proposals[0])

    def member_loss(surrogate: Surrogate, boxes: list[Tensor], view: View) -> Tensor:
        logits = torch.cat(_logits(surrogate, view, boxes))
        # The lead of the best class over the runner-up, for the proposals that are not yet background.
        total = (logits.topk(2).values @ logits.new_tensor([1, -1]))[logits.argmax(1) < logits.shape[1] - 1].sum()
        weights = surrogate.layout.place(attention)
        for weight, features in zip((1e-4, 2e-4), surrogate.detector.features(surrogate.inputs(view))):
            unrelated = Randomness.seeded(0, [0]).uniform(features[:1].detach())
            total = (
                total + weight * (F.interpolate(weights, features.shape[2:]) * (features - unrelated)).square().sum()
            )
        return total

    def loss(attacked: Tensor) -> Tensor:
        view = job.surrogates[0].clean_view.showing(attacked)
        fooling = sum(member_loss(surrogate, boxes, view) for surrogate, boxes in zip(job.surrogates, proposals))
        return (fooling + 0.05 * (attacked - job.clean).square().sum()) / len(attacked)

    return Lesson(job, loss, attention)


def fit_uea(draw: Callable[[], DetectionJob]) -> Weights:
    return train_generator(partial(_uea_lesson, draw), rate=1e-4, discriminator=True)


def uea(job: DetectionJob) -> Perturbed:
    """Unified and Efficient Adversary (Wei et al. 2019): a generator's output, weighted by the proposals."""
    return job.result(generate(job, _attention(job.surrogates[0], _proposals(job.surrogates[0], 300, 0.7))))


def _with_pattern(job: DetectionJob, pattern: Tensor) -> Tensor:
    """The pattern lies on the network's pixels from the top left corner, and repeats where it is too small."""
    height, width = job.surrogates[0].layout.size
    tiled = pattern.repeat(1, 1, -(-height // pattern.shape[2]), -(-width // pattern.shape[3]))[:, :, :height, :width]
    return job.clean + F.interpolate(tiled, job.clean.shape[2:], mode="nearest-exact")


def fit_universal(draw: Callable[[], DetectionJob]) -> Weights:
    """TOG's universal perturbation: the loop runs on one pattern, and each step sees other images."""
    first = draw()
    side = max(first.surrogates[0].layout.size)
    grey = first.clean.new_full((1, 3, side, side), 128 / 255)

    def loss(view: View) -> Tensor:
        job = draw()
        attacked = job.surrogates[0].clean_view.showing(_with_pattern(job, view.images - grey).clamp(0, 1))
        return job.objective(native.vanishing)(attacked).sum()[None]

    return {"pattern": descend(grey, loss, first.recipe, first.budget, first.rng[[0]]).images - grey}


def universal(job: DetectionJob) -> Perturbed:
    return job.result(_with_pattern(job, job.fitted["pattern"].to(job.clean.device)))
