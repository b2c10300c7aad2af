"""What AttackHook writes with `out`: a folder like a run's, whose pictures are the resized ones that it attacked."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mmengine import dist

from detattack.analysis.detection import DetectionScorer
from detattack.analysis.worst_case import Analysis
from detattack.core.attack import Plan
from detattack.core.boxes import Detections
from detattack.core.pixels import Picture, Size, distances
from detattack.data.annotations import DetectionSet, Truth
from detattack.data.images import Item, encode
from detattack.detection.targets import target_name
from detattack.errors import InputError
from detattack.options import Options
from detattack.reports.report import About, ReportWriter
from detattack.runs.condition import Condition
from detattack.runs.finished import FinishedRun
from detattack.runs.folder import FORMAT, RunFolder
from detattack.runs.ledger import ATTACK, Ledger, Record, attacked_key, clean_key, image_path
from detattack.settings import Scoring

_NO_LABELS = "The pipeline loads no labels: AP is scored against the model's own clean detections."
_RESIZED = "The images are the resized ones that the hook attacked, and all boxes and sizes are in their pixels."


@dataclass(frozen=True)
class Entry:
    """One image's results: its `name`, `size` and `truth`, its `clean` and `attacked` detections, and its `record`."""

    name: str
    size: Size
    truth: Truth | None
    clean: Detections
    attacked: Detections
    record: Record
    seconds: float


def _free_folder(out: Path, numbered: bool) -> Path:
    candidate, number = out, 1
    while candidate.exists() and (not candidate.is_dir() or any(candidate.iterdir())):
        if not numbered:
            raise InputError(
                f"AttackHook: out={out} is not empty, and the hook overwrites nothing; choose a new folder"
            )
        candidate = out.with_name(f"{out.name}-{(number := number + 1)}")
    return candidate


class HookOutput:
    """One evaluation's folder. Every rank makes one at the same time, and saves its own images.

    Args:
        out: a folder that holds nothing.
        numbered: whether a folder that is in use gets a number, and is not refused.
    """

    def __init__(self, out: Path, *, numbered: bool) -> None:
        # No rank writes before all have looked. The token keeps any command from taking this for a run to resume.
        (root, token), *_ = dist.all_gather_object((_free_folder(out, numbered), uuid.uuid4().hex))
        self.folder = RunFolder(root, {"format": FORMAT, "settings": {"hook": token}}, dist.get_rank())
        self.folder.state.mkdir(parents=True, exist_ok=True)
        self._started = time.perf_counter()

    def save(self, name: str, clean: Picture, attacked: Picture) -> Record:
        """Write one image before and after the attack, and return the distances between the two.

        Args:
            name: the image's.
            clean: the picture before.
            attacked: the picture after.
        """
        self.folder.write(f"clean/{name}.png", encode(clean))
        self.folder.write(image_path(PurePosixPath(), name), encode(attacked))
        return distances(clean, attacked)

    def report(self, entries: Sequence[Entry], plan: Plan, options: Options, model: str, classes: list[str]) -> None:
        """Write the report.

        Args:
            entries: of every image, from all ranks.
            plan: the attack.
            options: the hook's.
            model: the model's name.
            classes: the classes of the model and the data.
        """
        names, labels = [entry.name for entry in entries], list(range(len(classes)))
        items = [Item(entry.name, self.folder.root / f"clean/{entry.name}.png", entry.size, "") for entry in entries]
        truths = [entry.truth for entry in entries if entry.truth] or None
        data = DetectionSet(items, list(names), classes, list(labels), truths)
        condition = Condition(
            name=plan.name,
            plan=plan,
            budget=plan.budget,
            norm=options.norm,
            surrogates=(0,),
            target=target_name(plan),
            defence=plan.defence,
        )
        ledger = Ledger()
        for position, entry in enumerate(entries):
            ledger.predictions[clean_key(condition, 0)][position] = entry.clean.packed()
            ledger.predictions[attacked_key(condition, 0)][position] = entry.attacked.packed()
            ledger.records[str(condition.folder)][position] = entry.record
        ledger.seconds[ATTACK] = ledger.seconds[str(condition.folder)] = sum(entry.seconds for entry in entries)
        scoring = Scoring(conf=options.conf, classes=options.classes)
        scorer = DetectionScorer(data, classes, [([label], [label]) for label in labels], scoring)
        about = About(
            image_names=names,
            picture=data.picture,
            model_names=[model],
            settings=options.plain("hook"),
            model_settings={0: {}},
            notes=[_RESIZED, *([] if truths else [_NO_LABELS]), *(plan.defence.notes if plan.defence else ())],
            started=self._started,
        )
        ReportWriter(FinishedRun(self.folder, [condition], ledger), Analysis(ledger, {0: scorer}), about).write()
