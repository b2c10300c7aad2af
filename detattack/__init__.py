"""Measure how far a detector or classifier falls under adversarial input, and harden it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detattack.errors import InputError

if TYPE_CHECKING:
    from detattack.api import attack_classifier, attack_detector, demo, evaluate, train_classifier
    from detattack.attacker import Attacker
    from detattack.classification.classifier import Classifier, Preprocessing

__version__ = "0.1.0"
__all__ = [
    "Attacker",
    "Classifier",
    "InputError",
    "Preprocessing",
    "attack_classifier",
    "attack_detector",
    "demo",
    "evaluate",
    "train_classifier",
]

_HOMES = {
    "Attacker": "attacker",
    "Classifier": "classification.classifier",
    "Preprocessing": "classification.classifier",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'detattack' has no attribute {name!r}")
    return getattr(import_module(f"detattack.{_HOMES.get(name, 'api')}"), name)
