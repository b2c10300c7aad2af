"""How well attacks on one MSTAR classifier carry over to the others. Missing checkpoints are trained into --weights."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from benchmarks.classifiers import Zoo
from benchmarks.common import row, target
from detattack.classification.attacks import ATTACKS, two_scales
from detattack.core import transforms


class Transfer(Zoo):
    def _results(self, **options: Any) -> list[dict[str, Any]]:
        return self.run(self.models, per_class=self.args.chips // 10, **options)

    def _tables(self, **options: Any) -> dict[tuple[str, int], float]:
        """Print a table for each attack and budget, and return the accuracy that each leaves on other models."""
        names, tables, left = [model.stem for model in self.models], defaultdict(list), {}
        for found in self._results(surrogates="each", **options):
            tables[found["attack"], round(found["eps"] * 255)].append(found)
        for (attack, levels), results in tables.items():
            row(f"{attack}, {levels} levels", *names)
            for name in names:
                row(name, *(round(100 * found["asr"]) for found in results if found["surrogates"] == [name]))
            others = [found for found in results if found["surrogates"] != [found["victim"]]]
            success = fmean(found["asr"] for found in others)
            left[attack, levels] = fmean(found["adversarial"]["accuracy"] for found in others)
            row("on other models: success, accuracy left", 100 * success, 100 * left[attack, levels])
        return left

    def tables(self) -> None:
        for eps in self.args.eps.split(","):
            noise, levels = self._results(attack="noise", eps=eps), int(float(eps) * 255)
            row(f"noise, {levels} levels", *(round(100 * found["asr"]) for found in noise))
            row("accuracy left", 100 * fmean(found["adversarial"]["accuracy"] for found in noise))
            left = self._tables(attack="mi-fgsm,tbaa,transfer", eps=eps)
            target(
                "transfer's survivors over MI-FGSM's", left["transfer", levels] / left["mi-fgsm", levels], at_most=0.5
            )

    def ablation(self) -> None:
        attacks = "i-fgsm,mi-fgsm,mi-fgsm+abn,mi-fgsm+st,mi-fgsm+qhm,tbaa-no-abn,tbaa-no-st,tbaa-no-qhm,tbaa"
        self._tables(attack=attacks, eps=0.02)

    def tuning(self) -> None:
        """`transfer` beside recipes that differ from it in one part, on training chips."""
        usual = ATTACKS["transfer"]
        trials: dict[str, dict[str, Any]] = {
            "one-scale": {"smoothing": partial(transforms.gaussian_smoothing, side=23)},
            "more-edges": {"smoothing": partial(two_scales, coarse=41, weight=0.7)},
            "small-turns": {"transforms": (partial(transforms.jitter, degrees=10),)},
            "wide-jitter": {"transforms": (partial(transforms.jitter, degrees=35, stretch=0.35),)},
            "more-steps": {"steps": 100},
        }
        ATTACKS.update({name: replace(usual, recipe=replace(usual.recipe, **parts)) for name, parts in trials.items()})
        self._tables(attack=["transfer", *trials], eps=0.02, data=self.train)


if __name__ == "__main__":
    Transfer.main(__doc__, ["tables", "ablation", "tuning"], chips=100, eps="0.02,0.06")
