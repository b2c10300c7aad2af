"""Writing an audit: its rows, its `audit` block, and the few of its images that are kept."""

import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from detattack.analysis.audit import Reading, Subject, comparisons, subject_of
from detattack.analysis.worst_case import Result
from detattack.core.pixels import Picture
from detattack.data.images import encode
from detattack.errors import InputError
from detattack.reports import examples
from detattack.reports.report import ReportWriter, Row
from detattack.runs import changes
from detattack.runs.condition import LADDER, Condition
from detattack.runs.ledger import ATTACK, image_path

_OBJECTS_FILE = "breaking_points.json"
_SHOWN_IMAGES = 2
"""For each model."""


class ImagesGone(InputError):
    """An image that the report needs was removed, and so was the perturbation that it could be made from."""


class AuditWriter(ReportWriter):
    """Writes the files of a finished audit."""

    def write(self) -> dict[str, Any]:
        conditions, names = self.run.conditions, self.about.model_names
        rows: dict[Condition, list[Row]] = {}
        readings: dict[int, dict[Condition, Reading]] = {victim: {} for victim in self.victims}
        for condition in conditions:
            rows[condition] = self._rows(condition, kept=condition.keeps_images)
            for victim in condition.victims or self.victims:
                readings[victim][condition] = Reading.of(self.analysis, condition, victim)
            self.analysis.forget()
        pairs = dict.fromkeys((c.victims[0], c.defence) for c in conditions if c.part == LADDER and c.victims)
        subjects = [subject_of(self.analysis, readings[i], i, names[i], defence) for i, defence in pairs]
        shown = []
        for subject in subjects:
            rows |= {rung: self._rows(rung, kept=True) for rung in subject.bracket if not rung.keeps_images}
            subject.block["kept_folders"] = [str(rung.folder) for rung in subject.bracket]
            shown += self._first_to_break(subject)
            self.analysis.forget()
        self.folder.write_json(_OBJECTS_FILE, {subject.name: self._objects(subject) for subject in subjects})
        audit = {"models": [subject.block for subject in subjects], "comparisons": comparisons(self.analysis, subjects)}
        report = self._report([*chain(*rows.values())], shown, PurePosixPath(), self.run.ledger.seconds[ATTACK], audit)
        shutil.rmtree(self.folder.root / changes.FOLDER, ignore_errors=True)
        return report

    def _rows(self, condition: Condition, *, kept: bool) -> list[Row]:
        rows, victims = [], condition.victims or self.victims
        for victim, place in zip(victims, self._places(condition, victims)):
            result = self.analysis.result(condition, victim)
            if kept:
                self._victim_files(condition, victim, result, place)
            about: Row = {"part": condition.part, "warnings": [], "files": str(place) if kept else None}
            rows.append(self._row(condition, victim, result) | about)
        if kept:
            self._per_image(condition, victims)
        return rows

    def _image(self, result: Result, image: int, place: PurePosixPath) -> bytes:
        if not result.sources[image].keeps_changes:
            return super()._image(result, image, place)
        stored = self.folder.root / image_path(place, self.about.image_names[image])
        return stored.read_bytes() if stored.exists() else encode(self._restored(result.sources[image], image))

    def _restored(self, leaf: Condition, image: int) -> Picture:
        path = self.folder.root / changes.change_path(leaf.folder, self.about.image_names[image])
        if not path.exists():
            raise ImagesGone(f"{path}: is missing; run the audit again")
        return changes.with_change(self.about.picture(image), path.read_bytes())

    def _objects(self, subject: Subject) -> list[dict[str, Any]]:
        psnr = [*(entry["psnr"] for entry in subject.block["curve"]), None]
        described = subject.objects.records(self.about.image_names)
        return [record | {"psnr": psnr[rung]} for record, rung in zip(described, subject.first_lost.tolist())]

    def _first_to_break(self, subject: Subject) -> list[dict[str, Any]]:
        """The images whose objects broke first, as they are at the rung past the breaking point."""
        rung, scorer = subject.bracket[-1], self.analysis.scorers[subject.model]
        result, shown = self.analysis.result(rung, subject.model), []
        lost = ~scorer.found_objects(result.clean, result.attacked)[scorer.found_objects(result.clean, result.clean)]
        # Among those that broke at the same rung, the ones that the model was surest of come first.
        order: Sequence[int] = [i for i in np.lexsort((-subject.objects.scores, subject.first_lost)) if lost[i]]
        for image in list(dict.fromkeys(subject.objects.images[order].tolist()) or [0])[:_SHOWN_IMAGES]:
            first = [i for i in order if subject.objects.images[i] == image][: examples.ZOOMS]
            psnr = [subject.block["curve"][subject.first_lost[i]]["psnr"] for i in first]
            zooms = subject.objects[first].zooms([f"lost from {value:.1f} dB" for value in psnr])
            title = f"{subject.name} at {subject.block['curve'][subject.rungs.index(rung)]['psnr']:.1f} dB"
            shown.append(self._example(title, image, subject.model, result, rung.folder, zooms))
        return shown
