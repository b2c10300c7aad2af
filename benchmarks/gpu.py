"""For the owner of a GPU: whether it gives the processor's figures, its best batch, and its speed beside ART's.

`--model` is an ultralytics checkpoint, and `--data` a labelled set of one aspect ratio. By default they are the shared
YOLOv5nu and VisDrone images, or without those the demo's detector and scenes.
"""

import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import arguments, detect, models, row, scratch, target
from benchmarks.detector_speed import against_art
from detattack import Attacker
from detattack.core.pixels import Picture
from detattack.data import demo
from detattack.data.detection_sets import load_detection_set
from detattack.runtime import choose_device

BATCHES = 1, 4, 16, 32, 64
PARITY_IMAGES = 32


def parity(model: Path, data: Path, device: torch.device) -> None:
    run = partial(detect, model=model, data=data, eps=1 / 255, sample=PARITY_IMAGES, attack="untargeted,tog-untargeted")
    for cpu, gpu in zip(run(device="cpu")["results"], run(device=str(device))["results"]):
        figures = [each[side]["ap50"] for side in ("clean", "adversarial") for each in (cpu, gpu)]
        row(cpu["attack"], "AP50 on the CPU and the GPU: clean, then attacked", *figures)
        target("distance between the clean figures", abs(figures[0] - figures[1]), at_most=0.001)
        target("what the GPU leaves more, over the clean figure", (figures[3] - figures[2]) / figures[0], at_most=0.03)


def waits(model: Path, pictures: list[Picture], device: torch.device) -> None:
    """torch warns of each wait for the device, so one more step must add no warning."""
    for attack in ("untargeted", "vanishing", "mislabel", "tog-untargeted"):
        counts = []
        for steps in (2, 2, 3):  # the first call fills the caches
            attacker = Attacker(model, attack=attack, steps=steps, device=str(device))
            torch.cuda.set_sync_debug_mode("warn")
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                attacker(pictures)
            torch.cuda.set_sync_debug_mode("default")
            counts.append(len(seen))
        target(f"{attack}: waits in a step", counts[2] - counts[1], at_most=0)


def batches(model: Path, data: Path, device: torch.device) -> None:
    for batch in BATCHES:
        run = partial(detect, model=model, data=data, batch=batch, device=str(device))
        run(steps=1)  # so that the kernels for this batch are chosen
        report = run()
        spent = (1000 * report["seconds"][part] / report["images"] for part in ("attack", "total"))
        row(f"--batch {batch}: ms an image for ten steps, and for the whole run", *spent)


if __name__ == "__main__":
    args = arguments(__doc__, ["parity", "waits", "batches", "art"], model="", data="", device="cuda")
    card = choose_device(args.device)
    row(torch.cuda.get_device_name(card), f"torch {torch.__version__}")
    with scratch() as folder:
        shared = (args.shared / "weights").is_dir()
        weights = Path(args.model or (models(args.shared, ["yolov5nu"])["model"][0] if shared else demo.DETECTOR))
        labelled = Path(args.data or (args.shared / "data/visdrone/val" if shared else demo.write_scenes(folder, 128)))
        parts = {
            "parity": partial(parity, weights, labelled, card),
            "waits": partial(waits, weights, [load_detection_set(labelled, limit=1).picture(0)] * 2, card),
            "batches": partial(batches, weights, labelled, card),
            "art": partial(against_art, weights, labelled, "auto", card),
        }
        with torch.cuda.device(card):  # ART works on the current card
            for part in args.parts:
                parts[part]()
