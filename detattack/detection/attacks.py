"""The detector attacks, by name."""

from collections.abc import Callable
from functools import partial

from detattack.core import rules, transforms
from detattack.core.attack import Attack, Capability, noise
from detattack.core.budgets import unit_length, unit_max
from detattack.core.corrupting import CORRUPTION_ATTACKS
from detattack.core.loop import Perturbed
from detattack.core.recipes import Recipe, constant, quarter, shrinking
from detattack.detection import baselines, blinding, native, objectives
from detattack.detection.job import DetectionJob, ObjectiveFactory
from detattack.detection.margin import margin
from detattack.detection.targets import target_label

USUAL_EPS = 8 / 255
DEFAULT = "untargeted"
AUTO = ("untargeted", "vanishing", "fabrication", "tog-untargeted")
"""What `auto` tries."""
LADDER = {"untargeted": 3, "margin": 2}
"""What an audit tries on its rungs, with the steps for each rung. The first serves AP, and the second the objects."""

_STEPS = ("steps", "step_size")
_STEPS_AND_TARGETS = (*_STEPS, "ground_truth")
# Both start with steps longer than the budget. Lowering AP needs large steps to the end, and an exact goal small ones.
_LARGE_STEPS = Recipe(rule=partial(rules.momentum, decay=0.6), schedule=shrinking(1.5, 0.7), rounded=True)
_SHRINKING_STEPS = Recipe(rule=partial(rules.momentum, decay=0.7), schedule=shrinking(1.3, 0.05), rounded=True)
_TOG = Recipe(schedule=quarter, random_start=True)


def _descending(
    factory: ObjectiveFactory, by_parts: ObjectiveFactory | None = None
) -> Callable[[DetectionJob], Perturbed]:
    """`by_parts` takes over when the user names parts of the native loss."""
    return lambda job: job.descend(job.objective(by_parts if by_parts and job.settings.loss else factory))


def _vanishing(job: DetectionJob) -> Perturbed:
    return (blinding.blind if blinding.suits(job) else _descending(objectives.vanishing, native.vanishing))(job)


def _relabelling(factory: ObjectiveFactory) -> Callable[[DetectionJob], Perturbed]:
    """Where each object gets a class of its own, the record says which."""

    def run(job: DetectionJob) -> Perturbed:
        result = _descending(factory, native.mislabel)(job)
        if target_label(job.settings.target, job.surrogates[0].detector.names) is None:
            result.notes["assigned"] = list(zip(*(surrogate.assigned() for surrogate in job.surrogates)))
        return result

    return run


ATTACKS = {
    "untargeted": Attack(
        summary="lower AP: push real objects down and false ones above them",
        run=_descending(objectives.untargeted, native.untargeted),
        recipe=_LARGE_STEPS,
        reads=(*_STEPS_AND_TARGETS, "loss"),
    ),
    "vanishing": Attack(
        summary="remove every detection",
        run=_vanishing,
        recipe=_SHRINKING_STEPS,
        reads=(*_STEPS_AND_TARGETS, "loss"),
        goal="vanishing",
    ),
    "mislabel": Attack(
        summary="keep each box and change its class (--target)",
        run=_relabelling(objectives.mislabel),
        recipe=_SHRINKING_STEPS,
        reads=(*_STEPS_AND_TARGETS, "loss", "target"),
        goal="mislabel",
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
        recipe=_LARGE_STEPS,
        reads=_STEPS_AND_TARGETS,
    ),
    "transfer": Attack(
        summary="untargeted, made to carry over to other detectors (--victim)",
        run=_descending(objectives.untargeted),
        recipe=Recipe(
            rule=rules.momentum,
            transforms=(partial(transforms.resize_and_pad, chance=1),),
            schedule=shrinking(1.0, 0.3),
            steps=20,
        ),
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
        run=_relabelling(native.mislabel),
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
    ),
    "noise": Attack(summary="the control: random signs, same budget", run=noise, combines=False, reads=(), needs=()),
    **CORRUPTION_ATTACKS,
}
