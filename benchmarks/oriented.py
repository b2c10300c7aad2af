"""Oriented boxes: train a small model briefly on the DOTA sample, then attack it and compare its AP with `val`'s."""

import shutil
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.common import arguments, detect, row, scratch, target
from detattack.core.boxes import iou
from detattack.detection.adapters.yolo.compat import tasks

# isort: split
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset
from ultralytics.models.yolo.obb import OBBValidator
from ultralytics.utils import ROOT

SIDE, EPOCHS, BATCH = 512, 60, 4
"""About two minutes on one core."""


def tiles(shared: Path, folder: Path) -> Path:
    """The data.yaml of a copy of all eight tiles. ultralytics writes a cache beside the labels that it reads."""
    for part in ("images", "labels"):
        (folder / part).mkdir()
        for file in (shared / "data/dota/dota8" / part).glob("*/*"):
            shutil.copyfile(file, folder / part / file.name)
    names = yaml.safe_load((ROOT / "cfg/datasets/dota8.yaml").read_bytes())["names"]
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": names}))
    return folder / "data.yaml"


def train(shared: Path, data: Path, checkpoint: Path) -> None:
    """Give the VisDrone YOLOv5nu an oriented head, and fit it to the tiles that it will be scored on."""
    torch.manual_seed(0)
    start, names = YOLO(shared / "weights/yolov5nu_visdrone.pt").model, yaml.safe_load(data.read_bytes())["names"]
    *neck, (inputs, *_) = start.yaml["head"]
    design = start.yaml | {"nc": len(names), "head": [*neck, [inputs, 1, "OBB", ["nc", 1]]]}
    model = tasks.OBBModel(design, verbose=False)
    model.load(start, verbose=False)
    model.names, model.args = names, get_cfg()
    images = YOLODataset(str(data.parent / "images"), SIDE, augment=False, task="obb", data={"names": names})
    batches = torch.utils.data.DataLoader(images, BATCH, shuffle=True, collate_fn=images.collate_fn)
    optimiser = torch.optim.AdamW(model.train().to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, EPOCHS * len(batches), pct_start=0.1)
    for _ in range(EPOCHS):
        for batch in batches:
            optimiser.zero_grad()
            model.loss(batch | {"img": batch["img"] / 255})[0].sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimiser.step()
            schedule.step()
    model.criterion = None
    torch.save({"model": model.eval(), "train_args": {"imgsz": SIDE, "task": "obb"}}, checkpoint)


class ExactValidator(OBBValidator):
    """ultralytics' scorer, with the polygons' own IoU in the place of ProbIoU."""

    def _process_batch(self, found: dict[str, Any], labels: dict[str, Any]) -> dict[str, Any]:
        overlaps = torch.tensor(iou(labels["bboxes"].numpy(), found["bboxes"].numpy()))
        return {"tp": self.match_predictions(found["cls"], labels["cls"], overlaps).numpy()}


def validated(checkpoint: Path, data: Path, validator: type | None = None, **options: Any) -> tuple[float, float]:
    """AP50 and AP by ultralytics' `val`."""
    figures = YOLO(checkpoint).val(validator, data=data, plots=False, project=data.parent, **options).box
    return float(figures.map50), float(figures.map)


def main() -> None:
    options = arguments(__doc__, checkpoint="")
    with scratch() as folder:
        data, checkpoint = tiles(options.shared, folder), Path(options.checkpoint or folder / "oriented.pt")
        if not checkpoint.exists():
            train(options.shared, data, checkpoint)
        own, exact = validated(checkpoint, data), validated(checkpoint, data, ExactValidator)
        unpadded = validated(checkpoint, data, rect=False)  # the input that `predict` gives a square tile
        like_val = detect(model=checkpoint, data=data, attack="noise", like_val=True)["clean"]
        attacks = "vanishing", "untargeted", "mislabel", "fabrication", "tog-vanishing", "tog-untargeted"
        reports = {name: detect(model=checkpoint, data=data, attack=name, eps=8 / 255) for name in attacks}
    clean = reports["vanishing"]["clean"]
    row("clean", "AP50", "AP")
    row("ultralytics' val", *own)
    row("val with the exact IoU", *exact)
    row("detattack --like-val", like_val["ap50"], like_val["ap"])
    row("val with rect=False", *unpadded)
    row("detattack", clean["ap50"], clean["ap"])
    row("attack at 8/255", "AP50", "ASR")
    for name, report in reports.items():
        row(name, report["adversarial"]["ap50"], report["asr"])
    target("ASR of vanishing", reports["vanishing"]["asr"], at_least=0.97)
    target("clean AP50 of --like-val, apart from val's", abs(like_val["ap50"] - own[0]), at_most=0.01)
    target("clean AP50, apart from val's with rect=False", abs(clean["ap50"] - unpadded[0]), at_most=0.01)


if __name__ == "__main__":
    main()
