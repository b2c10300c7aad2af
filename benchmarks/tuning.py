"""Tune an attack's constants on images that no reported figure uses: VisDrone's training images and COCO's last 50.

A case is `model[>victim]:levels:steps[:target]`, as in `yolov5n:1:10` or `coco:8:0:least-likely`. Levels below one are
an RMS, and with 0 steps the attack takes its own number. A trial changes some of today's constants, as in
`false_weight=0.5,decay=0.8`, and `-` changes none. Lower costs are better. The same trial varies by about a fifth
between draws of 24 images, so confirm a gain with another `--seed`. The VisDrone models have seen these images, and
the COCO models have not.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import log
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import arguments, models, row
from detattack.analysis.matching import ScoredClass
from detattack.analysis.outcomes import Tally
from detattack.analysis.precision import Matches
from detattack.core.attack import Attack, Plan
from detattack.core.boxes import Detections
from detattack.core.budgets import Linf, Rms
from detattack.core.pixels import same_size_batches
from detattack.data.class_names import pair_up, position
from detattack.data.detection_sets import load_detection_set
from detattack.detection import perturb
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import Predictor, predictions
from detattack.detection.attacks import ATTACKS
from detattack.detection.mislabel import Mislabel
from detattack.detection.transfer import Transfer
from detattack.detection.untargeted import Untargeted
from detattack.runtime import choose_device
from detattack.settings import AttackSettings, Model

TUNABLE: dict[str, Any] = {"untargeted": Untargeted, "transfer": Transfer, "mislabel": Mislabel}
COCO_MODELS = {"coco": "weights/yolov5n_coco.pt", "detr": "hf:facebook/detr-resnet-50"}
COCO_TUNING_IMAGES = 50
TOLERATED_FABRICATION, FABRICATION_COST = 0.06, 5
COST_FLOOR = 0.003
"""Keeps the logarithm of a share that is nearly 0 from deciding everything."""


@cache
def loaded(shared: Path, name: str) -> Predictor:
    if name in COCO_MODELS:
        source = COCO_MODELS[name]
        return load_detector(source if source.startswith("hf:") else shared / source, choose_device(None))
    options = models(shared, [name])
    return load_detector(Model(str(options["model"][0]), config=options.get("config")), choose_device(None))


@dataclass
class Case:
    """One setting in which an attack is judged, on `count` images that `seed` draws."""

    text: str
    shared: Path
    count: int
    seed: int

    def __post_init__(self) -> None:
        pair, levels, steps, *target = self.text.split(":")
        names = pair.split(">")
        self.made_on, self.victim = loaded(self.shared, names[0]), loaded(self.shared, names[-1])
        self.budget = (Linf if float(levels) >= 1 else Rms)(float(levels) / 255)
        self.settings = AttackSettings(steps=int(steps) or None, target=next(iter(target), None))
        if names[0] in COCO_MODELS:
            self.data = load_detection_set(self.shared / "data/coco")
            chosen = list(range(len(self.data.items)))[-COCO_TUNING_IMAGES:][: self.count]
        else:
            self.data = load_detection_set(self.shared / "data/visdrone/train", sample=self.count, seed=self.seed)
            chosen = list(range(len(self.data.items)))
        batches = same_size_batches([self.data.items[i].size for i in chosen], self.made_on.usual_batch)
        self.order = [chosen[i] for batch in batches for i in batch]
        self.batches = [[self.data.picture(chosen[i]) for i in batch] for batch in batches]
        self.clean = [found for pictures in self.batches for found in predictions(self.victim, pictures)]

    def judge(self, attack: Attack) -> dict[str, float]:
        """The figures of an attack. The first is its cost."""
        plan, records = Plan("trial", attack, self.budget, self.settings), []
        found: list[Detections] = []
        for pictures in self.batches:
            names = self.order[len(found) :][: len(pictures)]
            attacked, notes = perturb.perturb(plan, [self.made_on], perturb.Batch(pictures=pictures, names=names))
            found += predictions(self.victim, attacked)
            records += notes
        figures = self._relabelled(found, records) if attack.goal == "mislabel" else self._left(found)
        return figures | {"gradients": fmean(record.get("gradients", 0) for record in records)}

    def _relabelled(self, found: Sequence[Detections], records: Sequence[dict]) -> dict[str, float]:
        names = self.victim.names
        tally, label = Tally(names, range(len(names)), self.settings.conf), position(str(self.settings.target), names)
        for i, before, after, record in zip(self.order, self.clean, found, records):
            tally.add(before, after, self.data.items[i].size, record.get("assigned", [label])[0])
        total = tally.total()
        success, fabricated = total["relabelled"] / total["aimed"], total["fabricated"] / total["clean"]
        cost = log(1 - success + COST_FLOOR) + FABRICATION_COST * max(fabricated - TOLERATED_FABRICATION, 0)
        return {"cost": cost, "success": success, "fabricated": fabricated}

    def _left(self, found: Sequence[Detections]) -> dict[str, float]:
        classes = [ScoredClass(str(group), *group) for group in pair_up(self.victim.names, self.data.classes, ())]
        truths = [(self.data.truths or [])[i] for i in self.order]
        before, after = (Matches.of(each, truths, classes).figures() for each in (self.clean, found))
        # One lucky detection of a rare class can double the plain mean, so the cost weighs the classes by their size.
        whole, left = (sum(c["ap50"] * c["objects"] ** 0.5 for c in f["per_class"].values()) for f in (before, after))
        return {
            "cost": log(left / whole + COST_FLOOR),
            "left": after["ap50"] / before["ap50"],
            "recall": after["recall50"],
        }


def changed(name: str, trial: str) -> Attack:
    """The attack called `name`, with a `trial`'s changes. Those of the papers have none, and are here to compare."""
    if name not in TUNABLE:
        return ATTACKS[name]
    pairs = (pair.split("=") for pair in trial.split(",") if "=" in pair)
    tuned = TUNABLE[name](**{key: int(value) if value.isdecimal() else float(value) for key, value in pairs})
    run = tuned.run if name == "mislabel" else lambda job: job.descend(job.objective(tuned))
    return replace(ATTACKS[name], run=run, recipe=tuned.recipe)


if __name__ == "__main__":
    args = arguments(__doc__, attack="untargeted", cases="yolov5nu:1:10", trials="-", images=24, seed=0)
    cases = [Case(text, args.shared, args.images, args.seed) for text in args.cases.split()]
    row("cost", *(case.text for case in cases), "seconds", "trial")
    for trial in args.trials.split():
        start = time.perf_counter()
        results = [case.judge(changed(args.attack, trial)) for case in cases]
        cost = fmean(figures.pop("cost") for figures in results)
        shown = (" ".join(f"{key} {value:.4g}" for key, value in figures.items()) for figures in results)
        row(cost, *shown, round(time.perf_counter() - start), trial)
