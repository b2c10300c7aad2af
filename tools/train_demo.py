"""Rebuild the demo's detector: a narrow YOLOv5u, trained on generated scenes. About two minutes on two cores."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tqdm import trange

from detattack.core.pixels import resize, to_tensor
from detattack.data import demo
from detattack.detection.adapters.yolo.compat import loss, tasks

IMGSZ = 320
ARCHITECTURE = {
    "nc": len(demo.CLASSES),
    "backbone": [
        [-1, 1, "Conv", [16, 6, 2, 2]],
        [-1, 1, "Conv", [24, 3, 2]],
        [-1, 1, "C3", [24]],
        [-1, 1, "Conv", [48, 3, 2]],
        [-1, 1, "C3", [48]],
        [-1, 1, "Conv", [64, 3, 2]],
        [-1, 1, "C3", [64]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 4], 1, "Concat", [1]],
        [-1, 1, "C3", [48, False]],
        [[9, 6], 1, "Detect", ["nc"]],
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--out", type=Path, default=demo.DETECTOR)
    args = parser.parse_args()
    torch.manual_seed(0)
    scenes = (demo.scene(np.random.default_rng([1, position])) for position in range(1500))
    pictures, labels = zip(*((resize(picture, (192, IMGSZ)), torch.tensor(rows).float()) for picture, rows in scenes))
    model = tasks.DetectionModel(ARCHITECTURE, verbose=False).to(memory_format=torch.channels_last).train()
    model.names, model.args = dict(enumerate(demo.CLASSES)), SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    criterion = loss.v8DetectionLoss(model)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=args.steps, pct_start=0.1)
    for _ in trange(args.steps):
        chosen = torch.randint(len(pictures), (8,)).tolist()
        rows = torch.cat([labels[i] for i in chosen])
        owners = torch.cat([torch.full((len(labels[i]),), float(row)) for row, i in enumerate(chosen)])
        outputs = model(to_tensor([pictures[i] for i in chosen]))
        optimiser.zero_grad()
        criterion(outputs, {"batch_idx": owners, "cls": rows[:, 0], "bboxes": rows[:, 1:]})[0].sum().backward()
        optimiser.step()
        schedule.step()
    model.args = {}
    model.zero_grad()
    torch.save({"model": model.eval().half(), "train_args": {"task": "detect", "imgsz": IMGSZ}}, args.out)


if __name__ == "__main__":
    main()
