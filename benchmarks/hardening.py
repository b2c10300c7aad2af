"""`harden` with its defaults, and whether the gain holds against stronger and transferred attacks on other images."""

import shutil
import time
from pathlib import Path
from typing import Any

import detattack
from benchmarks.common import DETECTORS, arguments, detect, models, row, scratch, target
from detattack import resolving
from detattack.hardening.images import choose_images
from detattack.options import Options
from detattack.runtime import choose_device

EPS = 1 / 255
LONG_ATTACK = 100
"""Steps. A masked gradient gives way to many more than were trained against."""


def one_model(shared: Path, name: str) -> dict[str, Any]:
    return {option: value for option, value in models(shared, [name]).items() if value}


def other_images(options: dict[str, Any], folder: Path, step: int) -> Path:
    """A VisDrone folder with every `step`-th of the validation images that had no part in choosing the epoch."""
    images = choose_images(resolving.hardening_settings(Options.of("harden", options)), choose_device(None))
    others, subset = [item for i, item in enumerate(images.val.items) if i not in images.checked], folder / str(step)
    for kind, suffix in (("images", ".jpg"), ("annotations", ".txt")):
        (subset / kind).mkdir(parents=True, exist_ok=True)
        for name in (f"{kind}/{item.name}{suffix}" for item in others[::step]):
            shutil.copyfile(options["val"] / name, subset / name)
    return subset


def attack_both(original: dict[str, Any], hardened: Path, data: Path, few: Path) -> tuple[float, float]:
    """Print each attack's AP50. Return the hardened model's clean and `auto` ones, over the original's clean one.

    The attacks that take long get only the images in `few`.
    """
    before, after = detect(**original, victim=[*original["model"], hardened], data=data, eps=EPS)["results"]
    row(f"AP50 on {before['images']} images", "original", "hardened")
    row("clean", before["clean"]["ap50"], after["clean"]["ap50"])
    row("untargeted, made on the original", before["adversarial"]["ap50"], after["adversarial"]["ap50"])
    own, clean = original | {"model": [hardened], "data": few, "eps": EPS}, detect(**original, data=few, attack="noise")
    worst, long = detect(**own, attack="auto"), detect(**own, steps=LONG_ATTACK)
    row(f"AP50 on {worst['images']} images", "original", "hardened")
    row("clean", clean["clean"]["ap50"], worst["clean"]["ap50"])
    row("auto", "", worst["adversarial"]["ap50"], *worst["warnings"])
    row("untargeted", "", worst["results"][0]["auto"]["ap50"]["untargeted"])
    row(f"untargeted, {LONG_ATTACK} steps", "", long["adversarial"]["ap50"])
    return after["clean"]["ap50"] / before["clean"]["ap50"], worst["adversarial"]["ap50"] / clean["clean"]["ap50"]


if __name__ == "__main__":
    args = arguments(__doc__, list(DETECTORS), every=1, few=1, epochs=0, sample=0, audited=0)
    for part in args.parts:
        original, drone = one_model(args.shared, part), args.shared / "data/visdrone"
        smaller = {"epochs": args.epochs or None, "sample": args.sample or None, "val_sample": args.audited or None}
        options: dict[str, Any] = original | smaller | {"data": drone / "train", "val": drone / "val", "eps": EPS}
        with scratch() as folder:
            started, used = time.perf_counter(), time.process_time()
            report = detattack.harden(**options, out=folder / "out")
            minutes = (time.perf_counter() - started) / 60
            row(part, "minutes: wall, processor", minutes, (time.process_time() - used) / 60)
            for model in report["audit"]["models"]:
                point = model["breaking_point"]
                row(model["name"], "breaking point, dB", point["psnr"], *(point["interval"] or [point["reason"]]))
            data, few = (other_images(options, folder, step) for step in (args.every, args.every * args.few))
            kept, left = attack_both(original, report.folder / report["hardening"]["checkpoint"], data, few)
            if part == "yolov5nu":
                target("minutes", minutes, at_most=20)
                target("clean AP50, over the original's", kept, at_least=0.85)
                target("AP50 under auto, over the original's clean one", left, at_least=0.55)
