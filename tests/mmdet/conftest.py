import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from detattack.data import coco, demo
from detattack.data.detection_sets import load_detection_set

pytest.importorskip("mmengine", reason="needs the mmdet extra")

import detattack.hooks  # noqa: F401

# isort: split
from mmengine import Config, DefaultScope

from benchmarks.mmdet_families import small_config, untrained

PACK = {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")}
LOAD, BOXES = {"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_bbox": True}
RESIZE = {"type": "Resize", "scale": (320, 320), "keep_ratio": True}
NOISE = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
"""The picture on which `untrained` models are calibrated. They are near linear round it."""
RETINANET = "retinanet/retinanet_r50_fpn_1x_coco"


@pytest.fixture(autouse=True, scope="module")
def scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


@pytest.fixture(autouse=True)
def quick_logs(monkeypatch):
    """mmengine takes seconds to describe the machine, and to lay out each config that it writes."""
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)
    monkeypatch.setattr("yapf.yapflib.yapf_api.FormatCode", lambda text, **options: (text, False))
    monkeypatch.setattr("mmengine.config.config.FormatCode", lambda text, **options: (text, False), raising=False)


def as_json(data, folder, limit):
    loaded = load_detection_set(data, limit=limit)
    path = folder / "val.json"
    path.write_text(json.dumps(coco.as_coco(replace(loaded, image_ids=list(range(limit))), folder)))
    return path


def use_data(config, annotations, classes, pipeline, work_dir):
    dataset = {
        "type": "CocoDataset",
        "metainfo": {"classes": classes},
        "data_root": str(annotations.parent),
        "ann_file": annotations.name,
        "data_prefix": {"img": ""},
        "pipeline": pipeline,
    }
    loader = {"batch_size": 2, "sampler": {"type": "DefaultSampler", "shuffle": False}, "dataset": dataset}
    for split in ("val", "test"):
        config[f"{split}_dataloader"], config[f"{split}_cfg"] = loader, {"type": f"{split.title()}Loop"}
        config[f"{split}_evaluator"] = {"type": "CocoMetric", "ann_file": str(annotations), "metric": "bbox"}
    config.work_dir, config.log_level = str(work_dir), "ERROR"
    return loader


def stock_config(folder, base, **model):
    """One of mmdet's own configs, with three classes, no download, and a light backbone where it is a ResNet."""
    (folder / "base.py").write_text(f"_base_ = {str(base)!r}\n")
    config = Config.fromfile(folder / "base.py")
    config.model.backbone.init_cfg = None
    if config.model.backbone.type == "ResNet":
        config.model.backbone.update(depth=18, base_channels=16, stem_channels=16, frozen_stages=-1, norm_eval=False)
        config.model.neck.update(in_channels=[16, 32, 64, 128])
    heads = config.model.roi_head.bbox_head if "roi_head" in config.model else config.model.bbox_head
    for head in heads if isinstance(heads, list) else [heads]:
        head.num_classes = len(demo.CLASSES)
    config.merge_from_dict({f"model.{key}": value for key, value in model.items()})
    return config


@pytest.fixture(scope="session")
def cascade(shared):
    return {
        "model": shared / "weights/cascade-rcnn_visdrone.pth",
        "config": shared / "weights/cascade-rcnn_visdrone.py",
    }


def live(name, pipeline=None):
    """A small untrained model of a stock config, which carries its config."""
    config = small_config(name)
    model = untrained(config, NOISE)
    if pipeline:
        config.test_dataloader.dataset.pipeline = pipeline
    return model


def saved(model, folder):
    """The options that name a live model's checkpoint and config."""
    model.cfg.dump(folder / "model.py")
    torch.save({"state_dict": model.state_dict(), "meta": {"dataset_meta": model.dataset_meta}}, folder / "model.pth")
    return {"model": folder / "model.pth", "config": folder / "model.py"}


def noise_set(folder, picture=NOISE):
    """The COCO file of a data set of one `picture`."""
    folder.mkdir(exist_ok=True)
    Image.fromarray(picture).save(folder / "noise.png")
    image = {"id": 1, "file_name": "noise.png", "height": 96, "width": 128}
    (folder / "noise.json").write_text(json.dumps({"images": [image], "annotations": [], "categories": []}))
    return folder / "noise.json"
