"""The attack inside another framework's loop, whose batches are resized and padded already."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detattack import resolving
from detattack.core.boxes import Detections
from detattack.core.own_defences import load_defence
from detattack.core.pixels import Picture, same_size_batches, to_pictures, to_tensor
from detattack.core.randomness import Randomness
from detattack.detection import perturb
from detattack.detection.adapters.base import Detector
from detattack.errors import InputError
from detattack.options import Options

_TRAINING_EPS, _TRAINING_STEPS = 2 / 255, 2
_PATIENCE = 32
"""After this many images with objects, an attack that has changed none of them is refused."""


class LoopAttack:
    """One attack, chosen by `options`, for a hook or a trainer.

    Attributes:
        plan: the attack. Its defence is set by the first batch.
    """

    def __init__(self, options: Options) -> None:
        self.options, self.plan = options, resolving.single_plan(options)
        self._defence_pending = bool(options.defence)
        self._idle: list[bool] = []

    def start(self, detector: Detector, sample: Picture) -> None:
        """Check the attack against `detector`, and load the defence, which is tried on the picture `sample`."""
        perturb.check(self.plan, detector)
        if self._defence_pending:
            defence = load_defence(self.options.defence[0], to_tensor([sample], detector.device))
            self.plan, self._defence_pending = replace(self.plan, defence=defence), False

    def __call__(
        self,
        detector: Detector,
        pictures: Sequence[Picture],
        objects: Sequence[Detections],
        masks: Sequence[np.ndarray],
        names: Sequence[object],
    ) -> tuple[list[Picture], list[dict[str, Any]]]:
        """The attacked pictures, and a record of notes for each.

        Args:
            detector: the adapter of the loop's model.
            pictures: the network's inputs, of any sizes.
            objects: what to aim at in each, in its own pixels.
            masks: true where its pixels may change.
            names: with the seed, they decide its random draws.
        """
        results: dict[int, tuple[Picture, dict[str, Any]]] = {}
        for rows in same_size_batches([picture.shape[:2] for picture in pictures], lambda size: len(pictures)):
            aimed_at = [objects[i] for i in rows]
            batch = perturb.Batch(
                pictures=[pictures[i] for i in rows],
                names=[names[i] for i in rows],
                resized=True,
                masks=[masks[i] for i in rows],
                objects=lambda member, found=aimed_at: found,  # type: ignore[misc]
            )
            results.update(zip(rows, zip(*perturb.perturb(self.plan, [detector], batch))))
        attacked, records = [results[i][0] for i in sorted(results)], [results[i][1] for i in sorted(results)]
        self._watch(detector, objects, records)
        return attacked, records

    def _watch(self, detector: Detector, objects: Sequence[Detections], records: Sequence[Any]) -> None:
        if all(self._idle):  # one image that the attack changed settles it
            aimed = (perturb.has_targets(self.plan, detector, found) for found in objects)
            self._idle += [record["idle"] for record, has_targets in zip(records, aimed) if has_targets]
            if len(self._idle) >= _PATIENCE:
                self.plan.require_effect(self._idle)


class Hardening(LoopAttack):
    """Adversarial training's attack, which aims at the labels.

    Args:
        ratio: the share of the images that are attacked.
        given: the user's other options, as keywords.
    """

    def __init__(self, ratio: float, **given: Any) -> None:
        if not 0 < ratio <= 1:
            raise InputError(f"ratio {ratio} must be above 0 and at most 1")
        self._ratio, options = ratio, Options.of("training", given)
        if isinstance(options.masks, Path):
            raise InputError("training moves and mixes its images, so masks must be `objects` or `background` here")
        options = replace(options, eps=options.eps or ((_TRAINING_EPS,) if options.norm == "linf" else ()))
        takes_steps = "steps" in resolving.single_plan(options).attack.reads
        super().__init__(replace(options, steps=options.steps or (_TRAINING_STEPS if takes_steps else None)))

    def harden(
        self,
        detector: Detector,
        pictures: Sequence[Picture],
        objects: Sequence[Detections],
        masks: Sequence[np.ndarray],
        iteration: int,
        rank: int,
    ) -> list[Picture]:
        """What the model is to be trained on: a share of the pictures attacked, and all behind the defence if any.

        The attacked ones are spread evenly over successive `iteration`s, so the share holds for batches of one too.
        `rank` keeps the random draws of several processes apart. The other arguments are those of a call.
        """
        self.start(detector, pictures[0])
        first, names = iteration * len(pictures), [(iteration, rank, i) for i in range(len(pictures))]
        rows = [i for i in range(len(pictures)) if int((first + i + 1) * self._ratio) > int((first + i) * self._ratio)]
        chosen: Any = ([each[i] for i in rows] for each in (pictures, objects, masks, names))
        attacked = dict(zip(rows, self(detector, *chosen)[0]))
        return [self._defended(attacked.get(i, picture), names[i], detector) for i, picture in enumerate(pictures)]

    def _defended(self, picture: Picture, name: object, detector: Detector) -> Picture:
        if (defence := self.plan.defence) is None:
            return picture
        rng = Randomness.for_purpose("defence", self.plan.settings.seed, [name])
        if (view := defence.once(to_tensor([picture], detector.device), rng)).warps:
            raise InputError(
                f"defence {defence.name} moves the pixels away from their labels, so it cannot be trained on"
            )
        return to_pictures(view.images)[0]
