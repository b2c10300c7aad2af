"""The cost of scoring once, and of resampling the matches, on the clean predictions for all the validation images."""

import numpy as np

from benchmarks.common import arguments, models, row, seconds, target
from detattack import Attacker
from detattack.analysis.matching import ScoredClass
from detattack.analysis.precision import Matches
from detattack.data.detection_sets import load_detection_set

RESAMPLES = 1000

if __name__ == "__main__":
    args = arguments(__doc__)
    data = load_detection_set(args.shared / "data/visdrone/val")
    attacker, count = Attacker(models(args.shared, ["yolov5nu"])["model"]), len(data.items)
    found = [attacker.detect([data.picture(i)])[0] for i in range(count)]
    classes = [ScoredClass(name, [i], [i]) for i, name in enumerate(data.classes)]
    matches = Matches.of(found, data.truths or [], classes)
    once = seconds(lambda: Matches.of(found, data.truths or [], classes).figures(), 1)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    resampling = seconds(lambda: matches.ap50(weights), 1)
    row(f"{count} images: AP50, seconds to score once", matches.figures()["ap50"], once)
    target(f"seconds for {RESAMPLES} resamples of AP50", resampling, at_most=5)
    row("the same, in scorings", resampling / once)
    difference = abs(matches.ap50(np.ones((1, count), int))[0] - matches.figures()["ap50"])
    target("the summary's distance from pycocotools", difference, at_most=1e-6)
