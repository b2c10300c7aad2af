"""How far our detector attacks and the published ones bring the shared detectors down, on the saved files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import detattack
from benchmarks.common import DETECTORS, arguments, detect, every, models, peak_gigabytes, row, scratch, target

CLEAN = {"yolov5nu": 0.1649, "yolov5n": 0.1436, "cascade": 0.1543}
"""AP50 on all 137 images, by each framework's own prediction and pycocotools."""


def removal(attack: str, shared: Path, data: Path, names: list[str]) -> None:
    for name in names:
        report, two_stage = detect(data=data, attack=attack, **models(shared, [name])), name == "cascade"
        clean, left = report["clean"]["ap50"], report["adversarial"]["ap50"]
        row(
            name,
            attack,
            f"{report['images']} images; clean AP50, AP, attacked AP50",
            clean,
            report["clean"]["ap"],
            left,
        )
        if report["images"] == 137:
            target("distance from the framework's clean AP50", abs(clean - CLEAN[name]), at_most=0.003)
        target("share of AP50 removed", 1 - left / clean, at_least=0.95 if two_stage else 0.97)
        if attack == "vanishing":
            target("ASR", report["asr"], at_least=0.98 if two_stage else 0.99)
        target("peak memory so far, GB", peak_gigabytes(), at_most=4 if two_stage else 3)


def trucks(shared: Path, data: Path, names: list[str]) -> None:
    for name in names:
        report = detect(data=data, attack="mislabel", target="truck", **models(shared, [name]))
        target(f"{name}: relabelled as truck", report["asr"], at_least=0.85 if name == "cascade" else 0.9)


def small_budgets(shared: Path, data: Path, names: list[str]) -> None:
    for name in names:
        options, left = {"data": data, "quiet": True, **models(shared, [name])}, []
        options.pop("victim")
        for attack in ("untargeted", "tog-untargeted"):
            with scratch() as folder:
                report = detattack.attack_detector(attack=attack, eps=1 / 255, out=folder / "run", **options)
                uncapped = detattack.evaluate(images=folder / "run", max_det=30_000, out=folder / "all", **options)
            figures = [report[key]["ap50"] for key in ("clean", "adversarial")]
            recalls = [uncapped[key]["recall50"] for key in ("clean", "adversarial")]
            row(name, attack, "clean and at 1/255: AP50, then recall with no cap", *figures, *recalls)
            left.append(figures[1])
        target("AP50 left, over tog-untargeted's", left[0] / left[1], at_most=0.5)


def mislabel_targets(shared: Path, data: Path, names: list[str]) -> None:
    for goal in ("truck", "most-likely", "least-likely"):
        results = detect(
            data=data, attack="mislabel,tog-mislabel", eps="8/255,2/255", target=goal, **models(shared, names[:1])
        )["results"]
        row(goal, "ASR of ours at 8 and 2, TOG at 8 and 2", *(result["asr"] for result in results))
        row(goal, "fabricated", *(result["outcomes"]["fabricated"] for result in results))
        if goal == "truck":
            target("relabelled as truck at 8/255", results[0]["asr"], at_least=0.97)
            target("relabelled as truck at 2/255", results[1]["asr"], at_least=0.9)


def baselines(shared: Path, data: Path, names: list[str]) -> None:
    row("model", "attack", "AP50", "AP", "ASR (not kept)", "SSIM", "L∞", "L2", "pixels", "s/image", "fitting, s")
    for name in names:
        attacks = ["untargeted", "vanishing", "tog-untargeted", "tog-vanishing", "universal", "ssa", "noise"]
        attacks += ["dag", "rap", "uea", "poa"] if name == "cascade" else []
        report = detect(data=data, attack=attacks, fit_data=shared / "data/visdrone/train", **models(shared, [name]))
        row(name, f"clean, {report['images']} images", report["clean"]["ap50"], report["clean"]["ap"])
        for result in report["results"]:
            scores, spent = result["adversarial"], result["seconds"]
            sizes = [result[key] for key in ("ssim", "linf", "l2", "changed_pixels")]
            each = (spent["attack"] - spent["fit"]) / result["images"]
            row(
                name,
                result["attack"],
                scores["ap50"],
                scores["ap"],
                result["asr_by_goal"]["untargeted"],
                *sizes,
                each,
                spent["fit"],
            )


def transfer(shared: Path, data: Path, names: list[str]) -> None:
    results = detect(data=data, attack="transfer,tog-vanishing,noise", surrogates="each", **models(shared, names))[
        "results"
    ]
    left = {(r["attack"], *r["surrogates"], r["victim"]): r["adversarial"]["ap50"] for r in results}
    for result in results[: len(names) ** 2]:
        pair, clean = (*result["surrogates"], result["victim"]), result["clean"]["ap50"]
        ours, published, noise = (left[(attack, *pair)] for attack in ("transfer", "tog-vanishing", "noise"))
        row(*pair, "AP50: clean, ours, TOG, noise", clean, ours, published, noise)
        if sum("cascade" in model for model in pair) == 1:
            best = max((clean - ours) / max(clean - published, 1e-9), published / max(ours, 1e-9))
            target("the better of: AP50 taken over TOG's, TOG's AP50 left over ours", best, at_least=2)


PARTS: dict[str, Callable[[Path, Path, list[str]], None]] = {
    "untargeted": partial(removal, "untargeted"),
    "vanishing": partial(removal, "vanishing"),
    "truck": trucks,
    "small": small_budgets,
    "mislabel": mislabel_targets,
    "baselines": baselines,
    "transfer": transfer,
}

if __name__ == "__main__":
    args = arguments(__doc__, list(PARTS), every=6, models=",".join(DETECTORS))
    with scratch() as folder:
        for part in args.parts:
            PARTS[part](args.shared, every(args.every, args.shared, folder), args.models.split(","))
