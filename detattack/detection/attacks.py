"""The detector attacks, by name."""

from collections.abc import Callable
from functools import partial

from detattack.core import rules
from detattack.core.attack import Attack, Capability, noise
from detattack.core.budgets import unit_length, unit_max
from detattack.core.corrupting import CORRUPTION_ATTACKS
from detattack.core.loop import Perturbed
from detattack.core.recipes import Recipe, constant, quarter, shrinking
from detattack.detection import baselines, blinding, native, objectives
from detattack.detection.job import DetectionJob, ObjectiveFactory
from detattack.detection.margin import margin
from detattack.detection.mislabel import Mislabel, with_assigned_labels
from detattack.detection.osfd import osfd
from detattack.detection.transfer import Transfer
from detattack.detection.untargeted import Untargeted

USUAL_EPS = 8 / 255
DEFAULT = "untargeted"
AUTO = ("untargeted", "vanishing", "fabrication", "tog-untargeted")
"""What `auto` tries."""
LADDER = {"untargeted": 3, "margin": 2}
"""What an audit tries on its rungs, with the steps for each rung. The first serves AP, and the second the objects."""

_STEPS = ("steps", "step_size")
_STEPS_AND_TARGETS = (*_STEPS, "ground_truth")
# An exact goal needs small steps at the end, where `untargeted` keeps large ones to spend a small budget.
_SHRINKING_STEPS = Recipe(rule=partial(rules.momentum, decay=0.7), schedule=shrinking(1.3, 0.05), rounded=True)
_TOG = Recipe(schedule=quarter, random_start=True)


def _descending(
    factory: ObjectiveFactory, by_parts: ObjectiveFactory | None = None
) -> Callable[[DetectionJob], Perturbed]:
    """`by_parts` takes over when the user names parts of the native loss."""
    return lambda job: job.descend(job.objective(by_parts if by_parts and job.settings.loss else factory))


def _vanishing(job: DetectionJob) -> Perturbed:
    return (blinding.blind if blinding.suits(job) else _descending(objectives.vanishing, native.vanishing))(job)


def _native_mislabel(job: DetectionJob) -> Perturbed:
    return with_assigned_labels(job, _descending(native.mislabel)(job))


def _mislabel(job: DetectionJob) -> Perturbed:
    return (_native_mislabel if job.settings.loss else Mislabel().run)(job)


ATTACKS = {
    "untargeted": Attack(
        summary="lower AP: push real objects down and false ones above them",
        run=_descending(Untargeted(), native.untargeted),
        recipe=Untargeted().recipe,
        reads=(*_STEPS_AND_TARGETS, "loss"),
        revision=2,
    ),
    "vanishing": Attack(
        summary="remove every detection",
        run=_vanishing,
        recipe=_SHRINKING_STEPS,
        reads=(*_STEPS_AND_TARGETS, "loss"),
        goal="vanishing",
    ),
    "mislabel": Attack(
        summary="keep each box and change its class (--target); each image stops when it is done",
        run=_mislabel,
        recipe=Mislabel().recipe,
        reads=(*_STEPS_AND_TARGETS, "loss", "target"),
        goal="mislabel",
        revision=4,
    ),
    "fabrication": Attack(
        summary="fill the image with false detections",
        run=_descending(objectives.fabrication),
        recipe=_SHRINKING_STEPS,
        goal="fabrication",
    ),
    "margin": Attack(
        summary="lose as many objects as a small budget can, the nearest to the threshold first",
        run=_descending(margin),
        recipe=Untargeted().recipe,
        reads=_STEPS_AND_TARGETS,
        revision=2,
    ),
    "transfer": Attack(
        summary="untargeted, made to carry over to other detectors (--victim)",
        run=_descending(Transfer()),
        recipe=Transfer().recipe,
        reads=_STEPS_AND_TARGETS,
        revision=2,
    ),
    "osfd": Attack(
        summary="published transfer attack: distort the backbone's features (reconstruction)",
        run=osfd,
        recipe=Recipe(
            rule=rules.momentum, schedule=constant(1 / 255), steps=200, random_start=True, start_radius=2 / 255
        ),
        needs=(Capability.FEATURES,),
        reads=_STEPS_AND_TARGETS,
    ),
    "tog-untargeted": Attack(
        summary="published PGD: ascend the training loss",
        run=_descending(native.untargeted),
        recipe=_TOG,
        needs=(Capability.LOSSES,),
        reads=(*_STEPS_AND_TARGETS, "loss"),
    ),
    "tog-vanishing": Attack(
        summary="published PGD: descend the loss against no objects",
        run=_descending(native.vanishing),
        recipe=_TOG,
        needs=(Capability.LOSSES,),
        reads=(*_STEPS_AND_TARGETS, "loss"),
        goal="vanishing",
    ),
    "tog-mislabel": Attack(
        summary="published PGD: descend the loss against swapped labels",
        run=_native_mislabel,
        recipe=_TOG,
        needs=(Capability.LOSSES,),
        reads=(*_STEPS_AND_TARGETS, "loss", "target"),
        goal="mislabel",
    ),
    "tog-fabrication": Attack(
        summary="published PGD: objectness towards 1 everywhere",
        run=_descending(native.fabrication),
        recipe=_TOG,
        goal="fabrication",
    ),
    "universal": Attack(
        summary="one vanishing pattern for every image, fitted on --fit-data",
        run=baselines.universal,
        fit=baselines.fit_universal,
        recipe=Recipe(rule=partial(rules.momentum, decay=0.9), schedule=shrinking(0.25, 0.02), steps=100),
        combines=False,
        reads=(*_STEPS, "fit_data"),
        needs=(Capability.LOSSES,),
        goal="vanishing",
        revision=2,
    ),
    "dag": Attack(
        summary="Dense Adversary Generation; two-stage detectors",
        run=baselines.dag,
        recipe=Recipe(schedule=constant(0.5 / 255), steps=150, normalise=unit_max, rounded=True),
        reads=_STEPS_AND_TARGETS,
        bounded=False,
        needs=(Capability.PROPOSALS,),
    ),
    "rap": Attack(
        summary="Robust Adversarial Perturbation; two-stage detectors",
        run=baselines.rap,
        recipe=Recipe(schedule=constant(20 / 255), steps=200, normalise=unit_length, rounded=True),
        reads=_STEPS_AND_TARGETS,
        bounded=False,
        needs=(Capability.PROPOSALS,),
    ),
    "uea": Attack(
        summary="a trained generator, fitted on --fit-data; two-stage detectors",
        run=baselines.uea,
        fit=baselines.fit_uea,
        recipe=Recipe(steps=300),
        combines=False,
        reads=("steps", "fit_data"),
        bounded=False,
        needs=(Capability.PROPOSALS,),
        revision=2,
    ),
    "poa": Attack(
        summary="Pick-Object-Attack on one class; two-stage detectors",
        run=baselines.poa,
        recipe=Recipe(schedule=constant(4 / 255), steps=60, normalise=unit_max, rounded=True),
        reads=(*_STEPS_AND_TARGETS, "target"),
        bounded=False,
        needs=(Capability.PROPOSALS,),
    ),
    "ssa": Attack(
        summary="sparse: thin crosses on at most 2% of the pixels",
        run=baselines.ssa,
        recipe=Recipe(schedule=baselines.ssa_schedule, steps=300),
        reads=(*_STEPS_AND_TARGETS, "pixels"),
        bounded=False,
        goal="vanishing",
        native_size=True,
        revision=3,
    ),
    "noise": Attack(summary="the control: random signs, same budget", run=noise, combines=False, reads=(), needs=()),
    **CORRUPTION_ATTACKS,
}
