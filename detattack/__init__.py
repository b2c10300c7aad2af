"""Measure how far a detector or classifier falls under adversarial input, and harden it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detattack.errors import GateFailed, InputError
from detattack.settings import Model

if TYPE_CHECKING:
    from detattack.api import attack_classifier, attack_detector, audit, demo, evaluate, harden, train_classifier
    from detattack.attacker import Attacker
    from detattack.classification.classifier import Classifier, Preprocessing
    from detattack.core.boxes import Detections
    from detattack.detection.adapters.base import Candidates, Detector, Layout, Predictor
    from detattack.detection.adapters.contract import check_detector
    from detattack.detection.adapters.wrapped import wrap_module, wrap_predictor
    from detattack.reports.result import Report
    from detattack.reports.stored import load_run

__version__ = "0.1.0"
__all__ = [
    "Attacker",
    "Candidates",
    "Classifier",
    "Detections",
    "Detector",
    "GateFailed",
    "InputError",
    "Layout",
    "Model",
    "Predictor",
    "Preprocessing",
    "Report",
    "attack_classifier",
    "attack_detector",
    "audit",
    "check_detector",
    "demo",
    "evaluate",
    "harden",
    "load_run",
    "train_classifier",
    "wrap_module",
    "wrap_predictor",
]

_HOMES = {
    "api": ("attack_classifier", "attack_detector", "audit", "demo", "evaluate", "harden", "train_classifier"),
    "attacker": ("Attacker",),
    "classification.classifier": ("Classifier", "Preprocessing"),
    "core.boxes": ("Detections",),
    "detection.adapters.base": ("Candidates", "Detector", "Layout", "Predictor"),
    "detection.adapters.contract": ("check_detector",),
    "detection.adapters.wrapped": ("wrap_module", "wrap_predictor"),
    "reports.result": ("Report",),
    "reports.stored": ("load_run",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"detattack.{home}"), name)
    raise AttributeError(f"module 'detattack' has no attribute {name!r}")


def __dir__() -> list[str]:
    """The public names, for `help` and for an editor's completion."""
    return [*__all__, "__version__"]
