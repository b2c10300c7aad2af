"""Loading an mmdetection model, from a config and checkpoint or a live object."""

from collections.abc import Sequence
from typing import Any

import mmcv.ops
import torch
from mmdet.models import detectors
from mmdet.models.roi_heads import SparseRoIHead
from mmdet.utils import register_all_modules
from mmengine import DefaultScope
from mmengine.model import revert_sync_batchnorm

from detattack.core.modules import frozen_copy
from detattack.detection.adapters import trident_fpn  # noqa: F401  (registers the neck)
from detattack.detection.adapters.mmdet import checkpoints, configs
from detattack.detection.adapters.mmdet.base import MMDetector, unsupported
from detattack.detection.adapters.mmdet.dense import DenseDetector
from detattack.detection.adapters.mmdet.queries import SparseDetector, TransformerDetector
from detattack.detection.adapters.mmdet.two_stage import TwoStageDetector
from detattack.errors import InputError
from detattack.settings import Model


def adapter_for(model: Any) -> type[MMDetector]:
    """The adapter for a model's kind of head. A model that is no detector of boxes is refused.

    Args:
        model: an mmdet model.
    """
    configs.refuse_by_parts(type(model).__name__, dir(model))
    if not hasattr(model, "panoptic_fusion_head"):
        if (roi_head := getattr(model, "roi_head", None)) is not None:
            return SparseDetector if isinstance(roi_head, SparseRoIHead) else TwoStageDetector
        if getattr(model, "bbox_head", None) is not None:
            return TransformerDetector if hasattr(model, "forward_transformer") else DenseDetector
    raise unsupported(model, None, "it has no box head whose output is its prediction")


def private_copy(model: Any, device: torch.device) -> Any:
    """A frozen copy of the network that makes a model's predictions.

    Args:
        model: an mmdet model. It is left as it is.
        device: where the copy goes.
    """
    own = frozen_copy(model, device)
    if isinstance(own, detectors.SemiBaseDetector):
        preprocessor = getattr(own.data_preprocessor, "data_preprocessor", own.data_preprocessor)
        own = getattr(own, own.semi_test_cfg.get("predict_on", "teacher"))
        own.data_preprocessor = preprocessor
    # torch's own SyncBatchNorm is an ordinary one in evaluation mode, and can be folded. mmcv's needs a GPU.
    if any(isinstance(module, mmcv.ops.SyncBatchNorm) for module in own.modules()):
        own = revert_sync_batchnorm(own).eval()
    return own


def class_names(count: int, stated: Sequence[Any], usual: Any = None) -> list[str]:
    """A name for each of a model's classes.

    Args:
        count: how many it has.
        stated: the lists of classes that the user gave, the most trusted first. Each may be None.
        usual: those of the data set's type, which are only used if no list was given.
    """
    given = [[names] if isinstance(names, str) else list(names) for names in stated if names]
    for names in given or [list(usual or ())]:
        if len(names) == count:
            return names
    # A head that was trained on fewer classes than it has, with `num_classes` left at COCO's 80.
    if fewer := [names for names in given if len(names) < count]:
        return fewer[0] + [f"unused-{label}" for label in range(len(fewer[0]), count)]
    if given:
        raise InputError(f"the model has {count} classes, but its data set names {len(given[0])}")
    raise InputError(f"nothing names the model's {count} classes; set `metainfo` on the config's test dataset")


def _test_settings(detector: MMDetector, settings: Model) -> dict[str, Any]:
    """Put the user's settings in the model's, and return those that are then in force."""
    own = detector.final_head.test_cfg
    if own is None:
        raise InputError("the config's model has no `test_cfg`, without which mmdet cannot predict")
    if settings.max_det:
        own["max_per_img"] = min(settings.max_det, detector.most_detections or settings.max_det)
        if "topk" in own:  # CenterNet's
            own["topk"] = settings.max_det
    nms, key = (own, "iou_thr") if "iou_thr" in own else (own.get("nms") or {}, "iou_threshold")  # the first: YOLACT's
    if settings.iou is not None:
        if not nms:
            raise InputError(f"--iou has no effect on {type(detector.model).__name__}, which has no NMS")
        nms[key] = settings.iou
    return {"iou": nms.get(key), "max_det": own.get("max_per_img"), "score_thr": own.get("score_thr")}


def load(settings: Model, device: torch.device) -> MMDetector:
    """The adapter for an mmdet model.

    Args:
        settings: its `source` is a checkpoint, which needs a `config`, or a live model, which may carry one as `cfg`.
        device: where it runs.
    """
    source, path = settings.source, configs.located(settings.config) if settings.config else None
    register_all_modules(init_default_scope=False)
    with configs.finding_custom_imports(path):
        config = configs.read(path) if path else getattr(source, "cfg", None)
        if config is None:
            raise InputError(
                "a live mmdet model needs its config: set `model.cfg`, as init_detector does, or pass config="
            )
        with DefaultScope.overwrite_default_scope(config.get("default_scope") or "mmdet"):
            if isinstance(source, torch.nn.Module):
                model, meta = source, getattr(source, "dataset_meta", None)
            else:
                checkpoint, model = checkpoints.load_from_local(source), configs.build_model(config)
                checkpoints.load_weights(model, checkpoint, source)
                about = checkpoint.get("meta") or {}
                meta = about.get("dataset_meta") or about  # mmdet 2 kept `CLASSES` at the top
            own = private_copy(model, device)
            kind, saved = adapter_for(own), {key.lower(): value for key, value in (meta or {}).items()}.get("classes")
            stated = saved, configs.stated_classes(config)
            names = class_names(kind.class_count(own), stated, configs.usual_classes(config))
            detector = kind(own, names, configs.build_pipeline(config), settings.precision)
    detector.settings = _test_settings(detector, settings) | {"config_crc": configs.checksum(config)}
    return detector
