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
from detattack.options import Options, documented
from detattack.runtime import choose_device, cpu_threads


class Attacker:
    """A detector and an attack, for pictures in memory: (height, width, 3) uint8 RGB arrays of any sizes.

    Attributes:
        detector: the adapter of the model, or of the first model of an ensemble.
    """

    @documented("attacker")
    def __init__(self, model: Any, **options: Any) -> None:
        """`model` is anything that `attack_detector` takes. It is copied once, so later changes to it are not seen."""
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

    def _check(self) -> None:
        for detector in self._detectors:
            perturb.check(self._plan, detector)

    @property
    def names(self) -> list[str]:
        """The model's classes, in the order of its labels."""
        return self.detector.names

    def detect(self, pictures: Sequence[Picture], names: Sequence[str] | None = None) -> list[Detections]:
        """Each picture's detections, best first and down to the lowest scores, behind the defence if there is one.

        Args:
            pictures: the pictures.
            names: one for each picture, as for a call. They matter only behind a random defence.
        """

        def work(batch: list[Picture], batch_names: list[str], positions: list[int]) -> list[Detections]:
            return defended.predict(self.detector, batch, self._plan.defence, self._options.seed, batch_names)

        return self._in_batches(pictures, names, work)

    def predict(self, pictures: Sequence[Picture]) -> list[np.ndarray]:
        """The same as `detect`, as rows of x1, y1, x2, y2, score and class.

        Args:
            pictures: the pictures.
        """
        return [found.rows() for found in self.detect(pictures)]

    def __call__(
        self, pictures: Sequence[Picture], masks: Sequence[np.ndarray] | None = None, names: Sequence[str] | None = None
    ) -> list[Picture]:
        """The attacked pictures.

        Args:
            pictures: the clean pictures. They are not changed.
            masks: for each picture, (height, width) and true where pixels may change.
            names: one for each picture. With the seed, it decides the picture's random draws, as in a run. By default
                it is a hash of the picture, so its place in the list does not matter.
        """
        self._check()
        allowed = None if masks is None else [np.asarray(mask) for mask in masks]
        if allowed is not None and [mask.shape for mask in allowed] != [np.shape(each)[:2] for each in pictures]:
            raise InputError("give one (height, width) mask for each picture")
        idle: list[bool] = []

        def work(batch: list[Picture], batch_names: list[str], positions: list[int]) -> list[Picture]:
            chosen = None if allowed is None else [allowed[i] for i in positions]
            given = perturb.Batch(pictures=batch, names=batch_names, masks=chosen)
            attacked, records = perturb.perturb(self._plan, self._detectors, given)
            idle.extend(record["idle"] for record in records)
            return attacked

        attacked = self._in_batches(pictures, names, work)
        if all(idle):
            open_pictures = [each for i, each in enumerate(pictures) if allowed is None or allowed[i].any()]
            if any(perturb.has_targets(self._plan, self.detector, found) for found in self.detect(open_pictures)):
                self._plan.require_effect(idle)
        return attacked

    def _in_batches(
        self,
        pictures: Sequence[Picture],
        names: Sequence[str] | None,
        work: Callable[[list[Picture], list[str], list[int]], list],
    ) -> list:
        if not all(
            isinstance(p, np.ndarray) and p.dtype == np.uint8 and p.shape[2:] == (3,) and p.size for p in pictures
        ):
            raise InputError("expected a list of (height, width, 3) uint8 RGB arrays")
        if names is None:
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
