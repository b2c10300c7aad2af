"""How far our detector attacks and the published ones bring the shared detectors down, on the saved files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import detattack
from benchmarks.common import DETECTORS, NO_CAP, arguments, detect, every, models, peak_gigabytes, row, scratch, target

CLEAN = {"yolov5nu": 0.1649, "yolov5n": 0.1436, "cascade": 0.1543}
"""AP50 on all 137 images, by each framework's own prediction and pycocotools."""
COCO_REPORTED_IMAGES = 106
"""The others are for tuning."""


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
                uncapped = detattack.evaluate(images=folder / "run", max_det=NO_CAP, out=folder / "all", **options)
            figures = [report[key]["ap50"] for key in ("clean", "adversarial")]
            recalls = [uncapped[key]["recall50"] for key in ("clean", "adversarial")]
            row(name, attack, "clean and at 1/255: AP50, then recall with no cap", *figures, *recalls)
            left.append(figures[1])
        target("AP50 left, over tog-untargeted's", left[0] / left[1], at_most=0.25)


def mislabel_targets(shared: Path, data: Path, names: list[str]) -> None:
    for goal, levels, least in (("truck", 8, 0.98), ("truck", 2, 0.88), ("least-likely", 8, 0.8)):
        options = {"eps": levels / 255, "target": goal, **models(shared, names[:1])}
        for result in detect(data=data, attack="mislabel,tog-mislabel", **options)["results"]:
            fabricated = result["outcomes"]["fabricated"] / result["clean"]["detections"]
            figures = result["asr"], result["asr_per_class"].get("car"), fabricated, result["gradients"]
            row(goal, levels, result["attack"], "ASR, on cars, fabricated over clean, gradients", *figures)
            if result["attack"] == "mislabel":
                target("ASR", result["asr"], at_least=least)
                target("fabricated boxes, over the clean count", fabricated, at_most=0.1)


def baselines(shared: Path, data: Path, names: list[str], only: Sequence[str] = ()) -> None:
    row("model", "attack", "AP50", "AP", "ASR (not kept)", "SSIM", "L∞", "L2", "pixels", "s/image", "fitting, s")
    for name in names:
        attacks = ["untargeted", "vanishing", "tog-untargeted", "tog-vanishing", "universal", "ssa", "noise"]
        attacks += ["dag", "rap", "uea", "poa"] if name == "cascade" else []
        report = detect(
            data=data, attack=only or attacks, fit_data=shared / "data/visdrone/train", **models(shared, [name])
        )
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


def _carried_over(attacks: str, **options: Any) -> dict[str, tuple[float, float]]:
    """For each attack: the share of the victim's AP50 that it leaves, and its seconds."""
    found = {}
    for result in detect(attack=attacks, **options)["results"]:
        clean, left, spent = result["clean"], result["adversarial"], result["seconds"]["attack"] / result["images"]
        figures = clean["ap50"], left["ap50"], clean["recall50"], left["recall50"], spent
        row(result["attack"], result["victim"], f"{result['images']} images: AP50, recall, s/image", *figures)
        found[result["attack"]] = left["ap50"] / clean["ap50"], spent
    return found


def transfer(shared: Path, data: Path, names: list[str]) -> None:
    found = _carried_over("transfer,tog-vanishing,noise", data=data, **models(shared, names[:1], ["cascade"]))
    target("share of Cascade R-CNN's AP50 left", found["transfer"][0], at_most=0.25)


def beside_osfd(shared: Path, data: Path, names: list[str]) -> None:
    found = _carried_over("transfer,osfd", data=data, **models(shared, names[:1], ["cascade"]))
    target("AP50 left, over osfd's", found["transfer"][0] / found["osfd"][0], at_most=1)
    target("time, over osfd's", found["transfer"][1] / found["osfd"][1], at_most=0.5)


def to_detr(shared: Path, data: Path, names: list[str]) -> None:
    """On as many of COCO's first images as `data` has."""
    pair = {"model": shared / "weights/yolov5n_coco.pt", "victim": "hf:facebook/detr-resnet-50"}
    count = min(len(list((data / "images").iterdir())), COCO_REPORTED_IMAGES)
    _carried_over("transfer,noise", data=shared / "data/coco", limit=count, **pair)


PARTS: dict[str, Callable[[Path, Path, list[str]], None]] = {
    "untargeted": partial(removal, "untargeted"),
    "vanishing": partial(removal, "vanishing"),
    "truck": trucks,
    "small": small_budgets,
    "mislabel": mislabel_targets,
    "baselines": baselines,
    "uea": lambda shared, data, names: baselines(shared, data, ["cascade"], ["uea", "noise"]),
    "transfer": transfer,
    "osfd": beside_osfd,
    "detr": to_detr,
}

if __name__ == "__main__":
    args = arguments(__doc__, list(PARTS), every=6, models=",".join(DETECTORS))
    with scratch() as folder:
        for part in args.parts:
            PARTS[part](args.shared, every(args.every, args.shared, folder), args.models.split(","))
