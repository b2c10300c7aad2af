"""The attack on tiled inference, judged by SAHI on the saved files, and its time and memory on large frames."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

import detattack
from benchmarks.common import arguments, command, every, models, row, scratch, target
from detattack.data.images import encode, find_images, read_picture
from detattack.detection.adapters.nms import USUAL_IOU
from detattack.detection.adapters.tiles import grid
from detattack.detection.adapters.yolo import compat  # noqa: F401  (before SAHI imports ultralytics)
from detattack.runtime import cpu_threads
from detattack.settings import USUAL_CONFIDENCE

TILE, OVERLAP = 640, 0.2


def sahi_count(weights: Path, folder: Path) -> int:
    """SAHI's detections on all the images in `folder`."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(weights), confidence_threshold=USUAL_CONFIDENCE
    )
    model.model.overrides["iou"] = USUAL_IOU
    sliced: dict[str, Any] = {
        "slice_height": TILE,
        "slice_width": TILE,
        "overlap_height_ratio": OVERLAP,
        "overlap_width_ratio": OVERLAP,
    }
    with cpu_threads(torch.get_num_threads()):
        results = (
            get_sliced_prediction(read_picture(path), model, verbose=0, **sliced) for path in find_images(folder)
        )
        return sum(len(result.object_prediction_list) for result in results)


def strength(shared: Path, folder: Path, step: int) -> None:
    (weights,), data = models(shared, ["yolov5nu"])["model"], every(step, shared, folder)
    clean = sahi_count(weights, data / "images")
    for name, tiles in (("untiled", {}), ("tiled", {"tile": TILE, "tile_overlap": OVERLAP})):
        report = detattack.attack_detector(weights, data, attack="vanishing", out=folder / name, quiet=True, **tiles)
        kept = sahi_count(weights, folder / name / "images") / clean
        figures = [report[side]["ap50"] for side in ("clean", "adversarial")]
        row(name, f"{report['images']} images: AP50 clean and attacked, share that SAHI keeps", *figures, kept)
    row("clean detections: SAHI's, ours", clean, report["clean"]["detections"])
    target("share of its detections that SAHI keeps", kept, at_most=0.02)


def scale(shared: Path, folder: Path, step: int) -> None:
    (weights,), frame = (
        models(shared, ["yolov5nu"])["model"],
        read_picture(find_images(shared / "data/visdrone/val/images")[0]),
    )
    costs = []
    for height, width in ((3000, 4000), (6000, 8000)):
        mosaic = np.tile(frame, (height // frame.shape[0] + 1, width // frame.shape[1] + 1, 1))[:height, :width]
        (path := folder / f"{width}.jpg").write_bytes(encode(np.ascontiguousarray(mosaic), ".jpg"))
        options = ["--attack=vanishing", "--steps=2", f"--tile={TILE}", "--quiet", "--out", folder / str(width)]
        seconds, gigabytes = command("det", "--model", weights, "--data", path, *options)
        tiles = len(grid((height, width), TILE, OVERLAP))
        costs.append(json.loads((folder / str(width) / "report.json").read_text())["seconds"]["total"] / tiles)
        row(f"{width}x{height}, {tiles} tiles, 2 steps: seconds, GB", seconds, gigabytes)
    target("peak memory on 8000x6000, GB", gigabytes, at_most=4)
    target("time for each tile, the larger frame's over the smaller's", costs[1] / costs[0], at_most=1.2)


if __name__ == "__main__":
    parts = {"strength": strength, "scale": scale}
    args = arguments(__doc__, list(parts), every=6)
    for part in args.parts:
        with scratch() as folder:
            parts[part](args.shared, folder, args.every)
