"""Whether the audit's breaking point is tight, what an audit costs, and the audits that the manual shows."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import detattack
from benchmarks.common import DETECTORS, arguments, command, detect, every, models, peak_gigabytes, row, scratch, target
from detattack.data.images import encode
from detattack.reports.terminal import summary

STEPS, UNDER, OVER = 30, 0.8, 1.25
SIDE, DETECTIONS = 64, 500


def audited(**options: Any) -> detattack.Report:
    with scratch() as out:
        return detattack.audit(
            out=out, quiet=True, **{name: value for name, value in options.items() if name != "victim"}
        )


def tight_and_cheap(shared: Path, data: Path, step: int) -> None:
    options = {"data": data, **models(shared, ["yolov5nu"])}
    detect(**options, limit=1)  # so that neither time holds the imports
    start = time.process_time()
    detect(**options)
    one_run, memory = time.process_time() - start, peak_gigabytes()
    report = audited(**options)
    target(
        f"{report['images']} images: the audit's processor time, in default runs",
        (time.process_time() - start) / one_run - 1,
        at_most=10,
    )
    row("peak memory after the default run and after the audit, GB", memory, peak_gigabytes())
    print(summary(report))
    rms = report["audit"]["models"][0]["breaking_point"]["rms"]
    rows = detect(norm="rms", eps=[UNDER * rms, OVER * rms], steps=STEPS, **options)["results"]
    under, over = (each["adversarial"]["ap50"] / each["clean"]["ap50"] for each in rows)
    target(f"share of AP50 that {STEPS} steps leave at {UNDER} of the breaking point", under, at_least=0.5)
    target(f"the same at {OVER}", over, at_most=0.5)


def crowded() -> detattack.Predictor:
    """A stand-in for a detector that costs no time, and gives as many detections as a real one."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, SIDE, (DETECTIONS, 2))
    rows = np.column_stack([corners, corners + 4, rng.random(DETECTIONS) ** 40, np.zeros(DETECTIONS)])
    return detattack.wrap_predictor(lambda picture: rows, ["object"])


def memory(shared: Path, data: Path, step: int) -> None:
    """Images are held a batch at a time, so it is their detections that could add up."""
    peaks = []
    for count in (40, 400):
        with scratch() as folder:
            (images := folder / "images").mkdir()
            for number in range(count):
                picture = np.random.default_rng(number).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
                (images / f"{number}.png").write_bytes(encode(picture))
            words = "--model", f"{__file__}:crowded", "--data", images, "--out", folder / "run", "--quiet"
            peaks.append(command("audit", *words)[1])
            row(f"{count} images: peak memory, GB", peaks[-1])
    target("memory at ten times the images, over the usual", peaks[1] / peaks[0], at_most=1.1)


def visdrone(shared: Path, data: Path, step: int) -> None:
    print(summary(audited(data=data, **models(shared, list(DETECTORS)))))


def coco(shared: Path, data: Path, step: int) -> None:
    pair = [shared / "weights/yolov5n_coco.pt", "hf:facebook/detr-resnet-50"]
    images = len(list((shared / "data/coco").rglob("*.jpg")))
    print(summary(audited(model=pair, data=shared / "data/coco", sample=-(-images // step))))


if __name__ == "__main__":
    parts = {"tight": tight_and_cheap, "memory": memory, "visdrone": visdrone, "coco": coco}
    args = arguments(__doc__, list(parts), every=6)
    with scratch() as folder:
        for part in args.parts:
            parts[part](args.shared, every(args.every, args.shared, folder), args.every)
