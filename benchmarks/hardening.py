"""A short adversarial fine-tune against a plain one of the same length, scored under the 1/255 attack."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from benchmarks.common import arguments, detect, every, models, row, scratch, target
from detattack.data import coco, visdrone
from detattack.runtime import cpu_threads

SETTINGS = {"attack": "untargeted", "eps": 1 / 255}


def tuned_yolo(shared: Path, folder: Path, epochs: int, adversarial: bool) -> dict[str, Any]:
    import torch

    from detattack.trainers import adversarial_trainer

    # isort: split
    from ultralytics import YOLO

    data = visdrone.load(every(1, shared, folder, "train"), None)
    root = data.items[0].path.parents[1]
    (root / "labels").mkdir(exist_ok=True)
    for item, truth in zip(data.items, data.truths or []):
        boxes = truth.boxes.clip(0, item.size[::-1] * 2) / (item.size[::-1] * 2)
        lines = (f"{k} {(a + c) / 2} {(b + d) / 2} {c - a} {d - b}\n" for k, (a, b, c, d) in zip(truth.labels, boxes))
        (root / "labels" / f"{item.name}.txt").write_text("".join(lines))
    (root / "few.txt").write_text(str(data.items[0].path))  # the trainer insists on validating once
    (root / "train.yaml").write_text(yaml.safe_dump({"train": "images", "val": "few.txt", "names": data.classes}))
    model, threads = YOLO(models(shared, ["yolov5nu"])["model"][0]), torch.get_num_threads()
    model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(threads))
    with cpu_threads(threads), mock.patch("ultralytics.data.utils.check_font"):
        model.train(
            trainer=adversarial_trainer(0.5, **SETTINGS) if adversarial else None,
            data=root / "train.yaml",
            project=folder,
            **{
                "epochs": epochs,
                "batch": 4,
                "nbs": 4,
                "optimizer": "AdamW",
                "lr0": 3e-4,
                "lrf": 0.1,
                "warmup_epochs": 0,
            },
            **{"rect": True, "scale": 0.1, "val": False, "plots": False, "amp": False, "verbose": False, "cache": True},
        )
    return {"model": model.trainer.last}


def tuned_cascade(shared: Path, folder: Path, epochs: int, adversarial: bool) -> dict[str, Any]:
    import detattack.hooks  # noqa: F401

    # isort: split
    from mmengine import Config
    from mmengine.runner import Runner

    options, data = models(shared, ["cascade"]), visdrone.load(shared / "data/visdrone/train", None)
    (folder / "train.json").write_text(
        json.dumps(coco.as_coco(replace(data, image_ids=list(range(len(data.items)))), folder))
    )
    config = Config.fromfile(options["config"])
    load, resize, boxes, _ = config.test_pipeline
    pipeline = [load, boxes, resize, {"type": "RandomFlip", "prob": 0.5}, {"type": "PackDetInputs"}]
    dataset = {**config.test_dataloader.dataset, "data_root": str(folder), "ann_file": "train.json", "test_mode": False}
    config.update(
        train_dataloader={
            "batch_size": 2,
            "sampler": {"type": "DefaultSampler"},
            "dataset": dataset | {"pipeline": pipeline},
        },
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 1e-4}},
        param_scheduler=[{"type": "CosineAnnealingLR", "convert_to_iter_based": True}],
        custom_hooks=[{"type": "AdversarialTrainingHook", **SETTINGS}] if adversarial else [],
        load_from=str(options["model"][0]),
        work_dir=str(folder / f"cascade-{adversarial}"),
        randomness={"seed": 0},
        log_level="ERROR",
    )
    Runner.from_cfg(config).train()
    return options | {"model": Path(config.work_dir) / f"epoch_{epochs}.pth"}


if __name__ == "__main__":
    tuners = {"ultralytics": tuned_yolo, "mmdet": tuned_cascade}
    args = arguments(__doc__, list(tuners), every=6, epochs=2)
    with scratch() as folder:
        for part in args.parts:
            left = []
            for adversarial in (False, True):
                tuned = tuners[part](args.shared, folder, args.epochs, adversarial)
                report = detect(data=every(args.every, args.shared, folder), **tuned, **SETTINGS)
                left.append(report["adversarial"]["ap50"])
                row(
                    part,
                    "adversarial" if adversarial else "plain",
                    "AP50: clean, attacked",
                    report["clean"]["ap50"],
                    left[-1],
                )
            target("attacked AP50, adversarial over plain", left[1] / max(left[0], 1e-9), at_least=1)
