"""The runner's evaluator, copied so that a hook can score clean and attacked images side by side."""

import copy
import re
from pathlib import Path
from typing import Any

_AP_KEYS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")
_OUTPUT_SETTING = re.compile(r"(out|save|dump|proposals|pred_).*(file|path|prefix|dir)|outfile")


def second_evaluator(evaluator: Any, tag: str) -> Any:
    """A copy of an evaluator whose files have a tag in their names, so that it overwrites none of the first's.

    Args:
        evaluator: a loop's.
        tag: `clean` or `adv`.
    """
    second = copy.deepcopy(evaluator)
    for metric in second.metrics:
        for name, value in list(vars(metric).items()):
            if _OUTPUT_SETTING.search(name) and isinstance(value, str | Path) and str(value):
                setattr(metric, name, type(value)(_tagged(Path(value), name, tag)))
    return second


def _tagged(path: Path, setting: str, tag: str) -> Path:
    if setting.endswith("dir"):
        (path / tag).mkdir(parents=True, exist_ok=True)
        return path / tag
    return path.with_name(f"{path.name}.{tag}" if setting.endswith("prefix") else f"{path.stem}.{tag}{path.suffix}")


def scores_masks(evaluator: Any) -> bool:
    """Whether an evaluator needs a mask with each detection.

    Args:
        evaluator: a loop's.
    """
    return any("segm" in getattr(metric, "metrics", ()) for metric in evaluator.metrics)


def with_zeros(metrics: dict[str, Any], evaluator: Any) -> dict[str, Any]:
    """Fill in the APs that are missing: CocoMetric reports none when there are no detections.

    Args:
        metrics: what the evaluator returned. They are added to in place.
        evaluator: a loop's.
    """
    for metric in evaluator.metrics:
        if hasattr(metric, "_coco_api") and not metric.format_only:
            for kind in (kind for kind in ("bbox", "segm") if kind in metric.metrics):
                for key in metric.metric_items or _AP_KEYS:
                    metrics.setdefault(f"{metric.prefix}/{kind}_{key}", 0.0)
    return metrics
