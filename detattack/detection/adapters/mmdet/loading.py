"""Loading an mmdetection model, from a config and checkpoint or a live object."""

import copy
import zlib
from pathlib import Path
from typing import Any

import torch

from detattack.core.modules import frozen_copy
from detattack.detection.adapters import trident_fpn  # noqa: F401  (registers the neck)
from detattack.detection.adapters.mmdet import checkpoints
from detattack.detection.adapters.mmdet.base import MMDetector
from detattack.detection.adapters.mmdet.dense import DenseDetector
from detattack.detection.adapters.mmdet.two_stage import TwoStageDetector
from detattack.errors import InputError, first_line
from detattack.settings import Model

# isort: split
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.utils import register_all_modules
from mmengine import Config, DefaultScope
from mmengine.dataset import Compose
from mmengine.model import revert_sync_batchnorm


def adapt(model: Any, names: list[str], pipeline: Any, settings: Model, *, shared: bool = False) -> MMDetector:
    kind = TwoStageDetector if hasattr(model, "roi_head") else DenseDetector
    return kind(model, names, pipeline, settings, shared=shared)


def read_config(path: Path) -> Config:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        config = Config.fromfile(path)
    except Exception as error:  # a config is a program, and can raise anything
        raise InputError(f"{path}: not a readable mmdet config ({first_line(error)})") from error
    if "model" not in config:
        raise InputError(f"{path}: not an mmdet config: it has no `model`")
    return config


def _test_dataset(config: Config) -> Any:
    dataset = (config.get("test_dataloader") or config.get("val_dataloader") or {}).get("dataset", {})
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return dataset


def _pipeline(config: Config) -> Compose:
    """The config's test pipeline, for an array in place of a file."""
    steps = copy.deepcopy(_test_dataset(config).get("pipeline") or config.get("test_pipeline"))
    if not steps:
        raise InputError("the config has no test pipeline")
    steps = [{**steps[0], "type": "LoadImageFromNDArray"}, *steps[1:]]
    for step in steps:
        step.pop("meta_keys", None)  # the defaults hold all that prediction reads, and do not ask for annotations
    return Compose([TRANSFORMS.build(step) for step in steps if "Annotations" not in str(step["type"])])


def _test_settings(model: Any, settings: Model) -> dict[str, Any]:
    """Put the user's settings in the model's, and return those that are then in force."""
    own = (model.roi_head if hasattr(model, "roi_head") else model.bbox_head).test_cfg
    if settings.max_det:
        own["max_per_img"] = settings.max_det
    if settings.iou is not None:
        own["nms"]["iou_threshold"] = settings.iou
    iou, most = own.get("nms", {}).get("iou_threshold"), own.get("max_per_img")
    return {"iou": iou, "max_det": most, "score_thr": own.get("score_thr")}


def load(settings: Model, device: torch.device) -> MMDetector:
    source, config_path = settings.source, Path(settings.config) if settings.config else None
    register_all_modules(init_default_scope=False)
    live = isinstance(source, torch.nn.Module)
    config = read_config(config_path) if config_path else getattr(source, "cfg", None)
    if config is None:
        raise InputError("a live mmdet model needs its config: set `model.cfg`, as init_detector does, or pass config=")
    with DefaultScope.overwrite_default_scope(config.get("default_scope", "mmdet")):
        if live:
            model, meta = source, getattr(source, "dataset_meta", None)
        else:
            checkpoint = checkpoints.load_from_local(source)
            try:
                with torch.random.fork_rng(devices=[]):
                    model = MODELS.build(config.model)
            except (AssertionError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{config_path}: its model cannot be built ({first_line(error)})") from error
            checkpoints.load_weights(model, checkpoint, source)
            about = checkpoint.get("meta", {})
            meta = about.get("dataset_meta") or about
        meta = {key.lower(): value for key, value in (meta or {}).items()}
        names = meta.get("classes") or _test_dataset(config).get("metainfo", {}).get("classes")
        if not names:
            raise InputError("neither the model nor its config names the classes; set `metainfo` on the test dataset")
        own = frozen_copy(model, device)
        own = revert_sync_batchnorm(own).eval()
        detector = adapt(own, [names] if isinstance(names, str) else list(names), _pipeline(config), settings)
    described = repr((config.get("model"), _test_dataset(config).get("pipeline"), config.get("test_pipeline")))
    detector.settings = _test_settings(detector.model, settings) | {"config_crc": zlib.crc32(described.encode())}
    return detector
