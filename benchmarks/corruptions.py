"""Our corruptions beside the `imagecorruptions` library's: processor time, memory, and the AP50 that each leaves."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import imagecorruptions
import numpy as np
import torch

from benchmarks.common import arguments, models, row, target
from detattack import Attacker
from detattack.analysis.matching import ScoredClass
from detattack.analysis.precision import Matches
from detattack.core.boxes import extent
from detattack.core.corruptions import CORRUPTIONS, corrupt
from detattack.core.pixels import Picture, resize
from detattack.core.randomness import global_seed
from detattack.data.detection_sets import load_detection_set

FULL_FRAME, LARGE_FRAME, REDUCED = (1080, 1920), (3000, 4000), (360, 640)
DEFAULT_SEVERITY = 3
Corrupter = Callable[[Picture, str, int, int], Picture]


def ours(picture: Picture, name: str, severity: int, seed: int) -> Picture:
    return corrupt(picture, name, severity, np.random.default_rng(seed))


def library(picture: Picture, name: str, severity: int, seed: int) -> Picture:
    own_seed = {"seed": seed} if name in ("impulse-noise", "glass-blur") else {}
    with global_seed(seed, torch.device("cpu")):
        return imagecorruptions.corrupt(picture, severity, name.replace("-", "_"), **own_seed)


def processor_seconds(corrupter: Corrupter, picture: Picture, name: str, repeats: int) -> float:
    """The mean over a few seeds, after a small picture has paid for imports and compilation."""
    corrupter(resize(picture, (32, 32)), name, DEFAULT_SEVERITY, 0)
    start = time.process_time()
    for seed in range(repeats):
        corrupter(picture, name, DEFAULT_SEVERITY, seed)
    return (time.process_time() - start) / repeats


def cost(picture: Picture) -> None:
    frame, large = resize(picture, FULL_FRAME), resize(picture, LARGE_FRAME)
    row("corruption", "library, ms", "ours, ms", "ratio", "our peak MB of arrays at 4000x3000")
    totals = np.zeros(2)
    for name in CORRUPTIONS:
        theirs, own = processor_seconds(library, frame, name, 1), processor_seconds(ours, frame, name, 5)
        totals += theirs, own
        tracemalloc.start()
        ours(large, name, DEFAULT_SEVERITY, 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        row(name, round(1000 * theirs), round(1000 * own), theirs / own, round(peak / 1e6))
    row("all", *(round(1000 * total) for total in totals), totals[0] / totals[1], "")
    target("seconds for all fifteen on a 1920x1080 frame", totals[1], at_most=0.8)


def effect(shared: Path, step: int, severities: list[int]) -> None:
    data = load_detection_set(shared / "data/visdrone/val")
    chosen = range(0, len(data.items), step)
    originals = [data.picture(i) for i in chosen]
    pictures = [cv2.resize(picture, REDUCED[::-1], interpolation=cv2.INTER_AREA) for picture in originals]
    enlargements = [np.divide(extent(picture.shape[:2]), extent(REDUCED)) for picture in originals]
    truths = [(data.truths or [])[i] for i in chosen]
    classes = [ScoredClass(name, [i], [i]) for i, name in enumerate(data.classes)]
    attacker = Attacker(models(shared, ["yolov5nu"])["model"])

    def ap50(shown: list[Picture]) -> float:
        found = [replace(each, boxes=each.boxes * by) for each, by in zip(attacker.detect(shown), enlargements)]
        return Matches.of(found, truths, classes).figures()["ap50"]

    def mean_ap50(name: str, corrupter: Corrupter, first_seed: int) -> float:
        seeded = list(enumerate(pictures, first_seed))
        return float(np.mean([ap50([corrupter(p, name, level, seed) for seed, p in seeded]) for level in severities]))

    row(f"{len(pictures)} images, clean AP50", ap50(pictures))
    row(f"AP50, mean of severities {severities}", "library", "ours", "ours with other draws")
    table = []
    for name in CORRUPTIONS:
        score = partial(mean_ap50, name)
        table.append([score(library, 0), score(ours, 0), score(ours, len(pictures))])
        row(name, *table[-1])
    row("mPC", *np.mean(table, axis=0))


if __name__ == "__main__":
    args = arguments(__doc__, ["cost", "effect"], every=12, severity="1,3,5")
    cv2.setNumThreads(1)
    if "cost" in args.parts:
        cost(load_detection_set(args.shared / "data/visdrone/val").picture(0))
    if "effect" in args.parts:
        effect(args.shared, args.every, [int(level) for level in args.severity.split(",")])
