"""What an mmdet config says about a model: how to build it, its test pipeline, and its class names."""

import copy
import os
import sys
import zlib
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmdet.registry import DATASETS, MODELS, TRANSFORMS
from mmengine import Config
from mmengine.dataset import BaseDataset

from detattack.detection.adapters.mmdet.compat import package_folder
from detattack.detection.adapters.mmdet.pipeline import Pipeline, step_name
from detattack.errors import InputError, first_line, out_of_memory

_PLAIN_LOADERS = "LoadImageFromFile", "LoadImageFromNDArray", "InferencerLoader"
_META_KEYS = "img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "border"
"""All that a prediction reads. A config's own list may ask for labels, or lack one of these."""


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """A config is a program, and can raise anything. What it raises is refused as `what`, with the cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise
        cause: BaseException = error
        while isinstance(cause, ImportError) and cause.__context__:  # mmengine's wrappers omit which import failed
            cause = cause.__context__
        raise InputError(f"{what} ({type(cause).__name__}: {first_line(cause)})") from error


def located(name: str | Path) -> Path:
    """The file of a config.

    Args:
        name: its path, or `mmdet::` and its path among the configs that mmdet ships.
    """
    package, stock, inside = str(name).partition("::")
    path = Path(package_folder(package), ".mim/configs", inside) if stock and package.isidentifier() else Path(name)
    if not path.is_file():
        raise InputError(f"{name}: no such file")
    return path


def finding_custom_imports(path: Path | None) -> Any:
    """A context in which modules in the working folder, or beside a config, can be imported.

    Args:
        path: the config's file, if it has one.
    """
    return patch.object(sys, "path", [*sys.path, os.getcwd(), str(path.parent.resolve())] if path else sys.path)


def read(path: Path) -> Config:
    """Run a config.

    Args:
        path: its file.
    """
    with _blaming(f"{path}: not a readable mmdet config"):
        config = Config.fromfile(path)
        if not isinstance(config.get("model"), dict) or "type" not in config.model:
            raise InputError(f"{path}: not an mmdet config: it has no `model` with a `type`")
    return config


def sections(settings: Any) -> Iterator[Any]:
    """Every mapping in a part of a config, the outer ones first.

    Args:
        settings: any nest of mappings and lists.
    """
    if isinstance(settings, dict):
        yield settings
    for part in settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else ():
        yield from sections(part)


def build_model(config: Config) -> Any:
    """The config's model, with random weights. Nothing is downloaded, and a teacher for distillation is left out.

    Args:
        config: a whole config. mmdet writes to it while it builds, and `checksum` has always counted that.
    """
    with _blaming(f"{config.filename}: its model cannot be built"), ExitStack() as stack:
        settings = config.model
        refuse_by_parts(step_name(settings), settings)
        if step_name(settings) in ("KnowledgeDistillationSingleStageDetector", "LAD"):
            student = {key: value for key, value in settings.items() if "teacher" not in key}
            settings = type(settings)(student, type="SingleStageDetector")
        # timm's backbones fetch their weights as they are built. mmdet's own do so only when training starts.
        for section in (section for section in sections(settings) if section.get("pretrained") is True):
            section["pretrained"] = False
            stack.callback(section.update, pretrained=True)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        return MODELS.build(settings)


def refuse_by_parts(name: str, parts: Container[str]) -> None:
    """Refuse a model that is more than a detector of images, before anything is built or fetched for it.

    Args:
        name: of its class.
        parts: the names of its parts, in its config or as attributes.
    """
    for part, why in (("language_model", "it needs a text prompt"), ("tracker", "it is a tracker; give its detector")):
        if part in parts:
            raise InputError(f"mmdet's {name} is not supported: {why}")


def _test_dataset(config: Config) -> Any:
    dataset = (config.get("test_dataloader") or config.get("val_dataloader") or {}).get("dataset", {})
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return dataset


def build_pipeline(config: Config) -> Pipeline:
    """The config's test pipeline.

    Args:
        config: a whole config.
    """
    with _blaming("the config's test pipeline cannot be built"):
        steps = copy.deepcopy(_test_dataset(config).get("pipeline") or config.get("test_pipeline") or ())
        steps = [dict(step) for step in steps if "Annotations" not in step_name(step)]
        if len(steps) < 2:
            raise InputError("the config has no test pipeline that loads and packs an image")
        if step_name(steps[0]) not in _PLAIN_LOADERS or "grayscale" in steps[0].get("color_type", ""):
            how = f"{step_name(steps[0])}{' as grayscale' * (step_name(steps[0]) in _PLAIN_LOADERS)}"
            raise InputError(f"the test pipeline loads its images with {how}; we can only stand in for a colour load")
        complete = (step | ({"meta_keys": _META_KEYS} if "meta_keys" in step else {}) for step in steps)
        return Pipeline([TRANSFORMS.build(step) for step in complete])


def stated_classes(config: Config) -> Any:
    """The classes in the `metainfo` of the config's test data set, if there are any.

    Args:
        config: a whole config.
    """
    with _blaming("the config's `metainfo` cannot be read"):
        return BaseDataset._load_metainfo(_test_dataset(config).get("metainfo")).get("classes")


def usual_classes(config: Config) -> Any:
    """The classes that the type of the config's test data set has, such as COCO's, if there are any.

    Args:
        config: a whole config.
    """
    kind = _test_dataset(config).get("type")
    return getattr(DATASETS.get(kind) if isinstance(kind, str) else kind, "METAINFO", {}).get("classes")


def checksum(config: Config) -> int:
    """A checksum of all that decides the predictions. Stored runs hold it, so it must stay as it is.

    Args:
        config: a whole config.
    """
    described = config.get("model"), _test_dataset(config).get("pipeline"), config.get("test_pipeline")
    return zlib.crc32(repr(described).encode())
