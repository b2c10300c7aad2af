"""Baselines from the Adversarial Robustness Toolbox, behind the `art` extra, scored like any of ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detattack.classification.job import ChipJob
from detattack.classification.search import USUAL_QUERIES
from detattack.core.attack import Weights
from detattack.core.loop import Perturbed
from detattack.core.randomness import global_seed
from detattack.errors import InputError

PATCH_SCALE = 0.25
"""The patch's diameter, as a share of the chip's side."""
_CLASSES_FOR_RATIO_LOSS = 3
"""AutoAttack's second member divides by the gap between the first and the third logit."""


class _Counted(nn.Module):
    def __init__(self, job: ChipJob) -> None:
        super().__init__()
        self.job, self.queries = job, 0

    def forward(self, images: Tensor) -> Tensor:
        self.queries += len(images)
        return self.job.query(images.float(), [0] * len(images))


@contextmanager
def _as_art_needs(job: ChipJob) -> Iterator[None]:
    """ART draws from the global generators, and puts every tensor on the current card, which it cannot be told."""
    with torch.cuda.device_of(job.clean), global_seed(job.rng.seeds()[0], job.clean.device):
        yield


def _art(job: ChipJob) -> tuple[Any, Any, np.ndarray]:
    """ART's attacks, the job's model as ART's estimator, and the one-hot classes to leave or reach."""
    if find_spec("art") is None:
        raise InputError('this attack comes from ART, which needs the extra: pip install ".[art]"')
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    classes = job.model(job.clean[:1]).shape[1]
    estimator = PyTorchClassifier(
        _Counted(job),
        nn.CrossEntropyLoss(),
        tuple(job.clean.shape[1:]),
        classes,
        clip_values=(0, 1),
        device_type="gpu" if job.clean.is_cuda else "cpu",
    )
    return evasion, estimator, np.eye(classes, dtype=np.float32)[job.pivots(job.everyone).cpu()]


def _generated(job: ChipJob, build: Callable[[Any, dict[str, Any]], Any]) -> Perturbed:
    if job.budget.eps == 0:
        return job.result(job.clean)
    norm = np.inf if job.settings.norm == "linf" else 2
    with _as_art_needs(job):
        evasion, estimator, labels = _art(job)
        attack = build(
            evasion, {"estimator": estimator, "norm": norm, "eps": job.budget.eps, "batch_size": len(labels)}
        )
        images = attack.generate(job.clean.contiguous().cpu().numpy(), labels)
    # ART works on whole batches, so only the mean number of queries is known.
    return job.result(
        torch.from_numpy(images).to(job.clean), queries=[estimator.model.queries / len(images)] * len(images)
    )


def square(job: ChipJob) -> Perturbed:
    """Square Attack (Andriushchenko et al. 2020), within the `queries` setting."""
    # Each of ART's iterations makes three queries.
    rounds = max((job.settings.queries or USUAL_QUERIES) // 3 - 1, 1)
    return _generated(job, lambda evasion, shared: evasion.SquareAttack(**shared, max_iter=rounds, verbose=False))


def autoattack(job: ChipJob) -> Perturbed:
    """AutoAttack (Croce and Hein 2020), with the members that ART gives it."""

    def build(evasion: Any, shared: dict[str, Any]) -> Any:
        attack = evasion.AutoAttack(**shared, eps_step=2 * shared["eps"])
        if shared["estimator"].nb_classes < _CLASSES_FOR_RATIO_LOSS:
            attack.attacks = [a for a in attack.attacks if getattr(a, "loss_type", None) != "difference_logits_ratio"]
        for member in attack.attacks:
            member.set_params(verbose=False)
        return attack

    return _generated(job, build)


def _patch_attack(job: ChipJob, rounds: int) -> tuple[Any, np.ndarray]:
    evasion, estimator, labels = _art(job)
    _, channels, height, width = job.clean.shape
    side = round(PATCH_SCALE * min(height, width))
    attack = evasion.AdversarialPatchPyTorch(
        estimator,
        learning_rate=0.05,
        max_iter=rounds,
        batch_size=len(job.clean),
        patch_shape=(channels, side, side),
        patch_location=(width // 2 - side, height // 2 - side),  # touches the centre, so every model's crop sees it
        rotation_max=0,
        targeted=job.target is not None,
        verbose=False,
    )
    return attack, labels


def fit_patch(draw: Callable[[], ChipJob]) -> Weights:
    """Train one adversarial patch (Brown et al. 2017) on a job that `draw` gives."""
    job = draw()
    with _as_art_needs(job):
        attack, labels = _patch_attack(job, job.recipe.steps)
        patch, _ = attack.generate(job.clean.contiguous().cpu().numpy(), labels)
    return {"patch": torch.from_numpy(patch)}


def patch(job: ChipJob) -> Perturbed:
    """Paste the fitted patch on each chip."""
    with _as_art_needs(job):
        attack, _ = _patch_attack(job, 1)
        images = attack.apply_patch(
            job.clean.contiguous().cpu().numpy(), PATCH_SCALE, job.fitted["patch"].cpu().numpy()
        )
    return job.result(torch.from_numpy(images).to(job.clean))
