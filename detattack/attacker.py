"""Attacking batches in memory, with no data set or run folder: for notebooks, the hooks and the trainers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detattack.core.attack import resolve
from detattack.core.loop import gradients_on
from detattack.core.pixels import Picture, same_size_batches
from detattack.core.randomness import Randomness
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import Detections, Detector, Inference, Layout
from detattack.detection.attacks import ATTACKS, DEFAULT, USUAL_EPS
from detattack.detection.canvas import Canvas
from detattack.detection.job import DetectionJob, check
from detattack.detection.surrogate import Surrogate, as_fractions
from detattack.errors import InputError
from detattack.options import Options
from detattack.runtime import choose_device, cpu_threads


class Chosen:
    """One detector attack at one budget, checked when it is chosen."""

    def __init__(self, given: dict[str, Any]) -> None:
        options = Options.of("hook", given)
        self.options = options = replace(options, attack=options.attack or (DEFAULT,))
        if len(options.attack) > 1 or len(options.eps) > 1:
            raise InputError("give one attack and one eps here; several need a run (attack_detector)")
        self.name = options.attack[0]
        if self.name == "auto" or resolve(ATTACKS, self.name).fit:
            raise InputError(f"{self.name} works on a whole data set, so it needs a run (attack_detector)")
        self.attack = resolve(ATTACKS, self.name)
        options.refuse_unread(self.attack.reads)
        self.budget = self.attack.budget(options.norm, next(iter(options.eps), None), USUAL_EPS)
        self.recipe = self.attack.recipe.overridden(options.steps, options.step_size)

    def check(self, detector: Detector) -> None:
        check(self.name, self.attack, detector, self.options)

    @gradients_on()
    def on_inputs(
        self,
        detector: Detector,
        inputs: Tensor,
        objects: Sequence[Tensor],
        mask: Tensor,
        names: Iterable[object],
    ) -> tuple[Tensor, dict[str, list]]:
        """Attack a batch that a framework has resized and padded already. `objects` are in its pixels."""
        size = inputs.shape[2], inputs.shape[3]
        clean = inputs.clone(memory_format=torch.channels_last)
        rng = Randomness.seeded(self.options.seed, names)

        def find() -> list[Tensor]:
            return [as_fractions(rows, size, clean.device) for rows in objects]

        surrogate = Surrogate(detector, Layout(size, size), clean, find, self.options, rng)
        job = DetectionJob(
            clean=clean,
            budget=self.budget,
            recipe=self.recipe,
            rng=rng,
            mask=mask,
            surrogates=[surrogate],
            options=self.options,
        )
        result = self.attack.run(job)
        return result.images, result.notes


class Hardening:
    """Adversarial training's attack, which aims at the labels, and its choice of images."""

    def __init__(self, ratio: float, given: dict[str, Any]) -> None:
        if not 0 < ratio <= 1:
            raise InputError(f"ratio {ratio} must be above 0 and at most 1")
        self._ratio = ratio
        usual = {"eps": 2 / 255} if given.get("norm", "linf") == "linf" else {}
        self.chosen = Chosen(usual | ({} if given.get("attack") == "noise" else {"steps": 2}) | given)

    def pick(self, size: int, iteration: int) -> list[int]:
        """Evenly spread over successive batches, so that the share holds for batches of one too."""
        start = iteration * size
        return [i for i in range(size) if int((start + i + 1) * self._ratio) > int((start + i) * self._ratio)]


class Attacker:
    """A detector and an attack, for pictures in memory: (height, width, 3) uint8 RGB arrays of any sizes.

    `model` is anything that `attack_detector` takes. It is copied once, so later changes to it are not seen.
    """

    def __init__(self, model: Any, *, config: Any = None, model_code: Any = None, **options: Any) -> None:
        self._chosen = Chosen(options)
        self._options = self._chosen.options
        if self._options.ground_truth:
            raise InputError("ground_truth needs labels, so it needs a run (attack_detector)")
        files = Options.of("det", {"model": model, "config": config, "model_code": model_code})
        files.require("model")
        if len(files.model) > 1:
            raise InputError("give one model here; an ensemble needs a run (attack_detector)")
        self.detector = load_detector(
            files.model[0],
            choose_device(self._options.device),
            Inference.of(self._options),
            config=next(iter(files.config), None),
            model_code=files.model_code,
        )
        self._chosen.check(self.detector)

    @property
    def names(self) -> list[str]:
        return self.detector.names

    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        """For each picture, rows of x1, y1, x2, y2, score and class, down to the lowest scores."""
        return self._in_batches(pictures, lambda batch, positions: self.detector.predict(batch))

    def __call__(self, pictures: Sequence[Picture], masks: Sequence[np.ndarray] | None = None) -> list[Picture]:
        """The attacked pictures. Pixels change only where a picture's boolean (height, width) mask is set."""
        chosen, detector = self._chosen, self.detector
        if masks is not None and [mask.shape for mask in masks] != [picture.shape[:2] for picture in pictures]:
            raise InputError("give one (height, width) mask for each picture")

        def attack(batch: list[Picture], positions: list[int]) -> list[Picture]:
            canvas = Canvas(batch, [detector], chosen.budget, native=chosen.attack.native_size or masks is not None)

            def find() -> list[Tensor]:
                return [as_fractions(rows, canvas.original, detector.device) for rows in detector.predict(batch)]

            rng = Randomness.seeded(self._options.seed, positions)
            job = DetectionJob.on(canvas, [(detector, find)], chosen.budget, chosen.recipe, self._options, rng)
            if masks is not None:
                job.mask = torch.from_numpy(np.stack([masks[i] for i in positions]) != 0)[:, None].to(detector.device)
            return canvas.restored(chosen.attack.run(job).images)

        return self._in_batches(pictures, attack)

    @gradients_on()
    def _in_batches(self, pictures: Sequence[Picture], work: Callable[[list[Picture], list[int]], list]) -> list:
        if not all(isinstance(p, np.ndarray) and p.dtype == np.uint8 and p.shape[2:] == (3,) for p in pictures):
            raise InputError("expected a list of (height, width, 3) uint8 RGB arrays")
        results: dict[int, Any] = {}
        with cpu_threads(self._options.threads):
            for positions in same_size_batches([picture.shape[:2] for picture in pictures], self.detector.usual_batch):
                results.update(zip(positions, work([pictures[i] for i in positions], positions)))
        return [results[position] for position in range(len(pictures))]
