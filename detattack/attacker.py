"""Attacking pictures in memory, with no data set or run folder."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detattack import resolving
from detattack.core.boxes import Detections
from detattack.core.own_defences import load_defence
from detattack.core.pixels import Picture, same_size_batches, to_tensor
from detattack.detection import defended, perturb
from detattack.detection.adapters import load_detector
from detattack.errors import InputError
from detattack.options import Options, documented, parse_options
from detattack.picture_forms import Pictures
from detattack.runtime import choose_device, cpu_threads


class Attacker:
    """A detector and an attack, for pictures in memory.

    A picture is a path, a PIL image, a (height, width, 3) array or a (3, height, width) tensor. Arrays and tensors are
    RGB or grey, and hold uint8 or floats from 0 to 1. Every method takes one picture and returns one result, or takes
    a batch or a list of any sizes and returns a result for each.

    Attributes:
        detector: the adapter of the model, or of the first model of an ensemble.
    """

    @documented("attacker")
    def __init__(self, model: Any, *, full_scale: float | None = None, **options: Any) -> None:
        """`model` is anything that `attack_detector` takes. It is copied once, so later changes to it are not seen.

        `full_scale` is the value that means white in files and PIL images of more than 8 bits.
        """
        self._full_scale = parse_options("det", {"full_scale": full_scale}).get("full_scale")
        self._options = given = Options.of("attacker", {"model": model, **options})
        given.require("model")
        if isinstance(given.masks, Path):
            raise InputError("a folder of masks needs a run (attack_detector); here, pass masks with the pictures")
        self._plan, device = resolving.single_plan(given), choose_device(given.device)
        models = resolving.detector_models(given, resolving.built(given.model))
        self._detectors = [load_detector(each, device) for each in models]
        self.detector = self._detectors[0]
        self._defence_pending = bool(given.defence)
        if given.attack or self.detector.capabilities:  # a model that only predicts may be here for `predict` alone
            self._check()

    def __repr__(self) -> str:
        return f"Attacker(attack={self._plan.name!r}, norm={self._options.norm!r}, eps={self._plan.budget.eps:.4g})"

    def _check(self) -> None:
        for detector in self._detectors:
            perturb.check(self._plan, detector)

    @property
    def names(self) -> list[str]:
        """The model's classes, in the order of its labels."""
        return self.detector.names

    def detect(self, pictures: Any, names: str | Sequence[str] | None = None) -> Any:
        """Each picture's `Detections`, best first and down to the lowest scores, behind the defence if there is one.

        Args:
            pictures: the pictures.
            names: one for each picture, as for a call. They matter only behind a random defence.
        """
        given = Pictures(pictures, self._full_scale)
        return given.results(self._detect(given.arrays, names))

    def _detect(self, pictures: Sequence[Picture], names: str | Sequence[str] | None = None) -> list[Detections]:
        def work(batch: list[Picture], batch_names: list[str], positions: list[int]) -> list[Detections]:
            return defended.predict(self.detector, batch, self._plan.defence, self._options.seed, batch_names)

        return self._in_batches(pictures, names, work)

    def predict(self, pictures: Any) -> Any:
        """The same as `detect`, as an array with rows of x1, y1, x2, y2, score and class.

        Args:
            pictures: the pictures.
        """
        given = Pictures(pictures, self._full_scale)
        return given.results([found.rows() for found in self._detect(given.arrays)])

    def __call__(self, pictures: Any, masks: Any = None, names: str | Sequence[str] | None = None) -> Any:
        """The attacked pictures, in RGB and in the form, dtype and device that they came in. A path gives an array.

        Floats are attacked as their nearest 8-bit picture, and the change is added to the floats themselves.

        Args:
            pictures: the clean pictures. They are not changed.
            masks: for each picture, one of its size in any of its forms, true or not black where pixels may change.
            names: one for each picture. With the seed, it decides the picture's random draws, as in a run. By default
                it is a hash of the picture, so its place in the list does not matter.
        """
        self._check()
        clean = Pictures(pictures, self._full_scale)
        allowed = None if masks is None else clean.masks(masks)
        idle: list[bool] = []

        def work(batch: list[Picture], batch_names: list[str], positions: list[int]) -> list[Picture]:
            chosen = None if allowed is None else [allowed[i] for i in positions]
            given = perturb.Batch(pictures=batch, names=batch_names, masks=chosen)
            attacked, records = perturb.perturb(self._plan, self._detectors, given)
            idle.extend(record["idle"] for record in records)
            return attacked

        attacked = self._in_batches(clean.arrays, names, work)
        if all(idle):
            open_pictures = [each for i, each in enumerate(clean.arrays) if allowed is None or allowed[i].any()]
            if any(perturb.has_targets(self._plan, self.detector, found) for found in self._detect(open_pictures)):
                self._plan.require_effect(idle)
        return clean.restored(attacked)

    def _in_batches(
        self,
        pictures: Sequence[Picture],
        names: str | Sequence[str] | None,
        work: Callable[[list[Picture], list[str], list[int]], list],
    ) -> list:
        if isinstance(names, str):
            names = [names]
        elif names is None:
            names = [
                hashlib.sha1(np.ascontiguousarray(each).data, usedforsecurity=False).hexdigest() for each in pictures
            ]
        if len(names) != len(pictures):
            raise InputError("give one name for each picture")
        results: dict[int, Any] = {}
        with cpu_threads(self._options.threads):
            if self._defence_pending and len(pictures):  # a user's own defence is tried on a real picture
                defence = load_defence(self._options.defence[0], to_tensor(pictures[:1], self.detector.device))
                self._plan, self._defence_pending = replace(self._plan, defence=defence), False
            for positions in same_size_batches([picture.shape[:2] for picture in pictures], self.detector.usual_batch):
                batch = [pictures[i] for i in positions]
                results.update(zip(positions, work(batch, [names[i] for i in positions], positions)))
        return [results[position] for position in range(len(pictures))]
