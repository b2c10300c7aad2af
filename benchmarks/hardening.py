"""`harden` with its defaults, and whether the gain holds against stronger and transferred attacks on other images."""

import shutil
import time
from pathlib import Path
from typing import Any

import detattack
from benchmarks.common import DETECTORS, arguments, detect, models, row, scratch, target

EPS = 1 / 255
LONG_ATTACK = 100
"""Steps. A masked gradient gives way to many more than were trained against."""


def one_model(shared: Path, name: str) -> dict[str, Any]:
    return {option: value for option, value in models(shared, [name]).items() if value}


def split_val(shared: Path, folder: Path, step: int) -> tuple[Path, Path]:
    """Two VisDrone folders: the images that `harden` is given as --val, and every `step`-th of the others."""
    source = shared / "data/visdrone/val"
    names = sorted(path.stem for path in (source / "images").iterdir())
    parts = {"given": names[::3], "others": [name for i, name in enumerate(names) if i % 3][::step]}
    for part, chosen in parts.items():
        for kind, suffix in (("images", ".jpg"), ("annotations", ".txt")):
            (folder / part / kind).mkdir(parents=True)
            for name in chosen:
                shutil.copyfile(source / kind / f"{name}{suffix}", folder / part / kind / f"{name}{suffix}")
    return folder / "given", folder / "others"


def attack_both(original: dict[str, Any], hardened: Path, data: Path) -> tuple[float, float]:
    """Print the AP50 of both models under each attack. Return the hardened one's clean and worst, over the clean."""
    own, common = original | {"model": [hardened]}, {"data": data, "eps": EPS}
    before, after = detect(**original | {"victim": [*original["model"], hardened]}, **common)["results"]
    clean = before["clean"]["ap50"]
    row("original", "clean", clean)
    row("original", "untargeted", before["adversarial"]["ap50"])
    row("hardened", "clean", after["clean"]["ap50"])
    row("hardened", "untargeted, made on the original", after["adversarial"]["ap50"])
    left = [after["adversarial"]["ap50"]]
    for name, settings in (("auto", {"attack": "auto"}), (f"untargeted, {LONG_ATTACK} steps", {"steps": LONG_ATTACK})):
        report = detect(**own, **common, **settings)
        left.append(report["adversarial"]["ap50"])
        row("hardened", name, left[-1], *report["warnings"])
    return after["clean"]["ap50"] / clean, min(left) / clean


if __name__ == "__main__":
    args = arguments(__doc__, list(DETECTORS), every=1, epochs=0, sample=0)
    for part in args.parts:
        with scratch() as folder:
            (given, others), original = split_val(args.shared, folder, args.every), one_model(args.shared, part)
            smaller, started = {"epochs": args.epochs or None, "sample": args.sample or None}, time.perf_counter()
            training = args.shared / "data/visdrone/train"
            report = detattack.harden(**original, data=training, val=given, eps=EPS, out=folder / "out", **smaller)
            minutes = (time.perf_counter() - started) / 60
            for model in report["audit"]["models"]:
                point = model["breaking_point"]
                row(part, model["name"], "breaking point, dB", point["psnr"], *(point["interval"] or [point["reason"]]))
            kept, left = attack_both(original, report.folder / report["hardening"]["checkpoint"], others)
            if part == "yolov5nu":
                target("minutes", minutes, at_most=20)
                target("clean AP50, over the original's", kept, at_least=0.85)
                target("the worst attacked AP50, over the original's clean", left, at_least=0.55)
