"""What the gradient attacks on classifiers lower."""

from collections.abc import Callable

import torch
from torch import Tensor

from detattack.classification.job import ChipJob
from detattack.core.attack import Weights
from detattack.core.generators import TrainingBatch, generate, train_generator
from detattack.core.loop import Perturbed
from detattack.core.transforms import View


def cross_entropy(job: ChipJob) -> Perturbed:
    """Raise the true class's cross-entropy, or lower the target's."""

    def loss(view: View) -> Tensor:
        odds = job.resistance(job.fast_model(view.images), view.index)
        # This has the cross-entropy's gradient, with a floor where a very sure model would round it to zero.
        return odds * torch.sigmoid(-odds if job.target is None else odds).detach().clamp(min=1e-15)

    return job.descend(loss)


def log_odds(job: ChipJob) -> Perturbed:
    """Every copy of a transform weighs the same, however sure the model is of it."""
    return job.descend(lambda view: job.resistance(job.fast_model(view.images), view.index))


def _training_batch(job: ChipJob) -> TrainingBatch:
    def loss(attacked: Tensor) -> Tensor:
        margin = job.resistance(job.query(attacked, job.everyone), job.everyone, hard=True).clamp(min=-5)
        return (margin + 0.1 * (attacked - job.clean).square().sum((1, 2, 3))).mean()

    return TrainingBatch(job, loss)


def fit_generator(draw: Callable[[], ChipJob], *, discriminator: bool) -> Weights:
    """Train a generator on the jobs that `draw` gives, with or without a `discriminator`."""
    return train_generator(lambda: _training_batch(draw()), rate=1e-3, discriminator=discriminator)


def generated(job: ChipJob) -> Perturbed:
    """Apply the fitted generator."""
    return job.result(generate(job))
