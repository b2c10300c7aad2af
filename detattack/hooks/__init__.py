"""Hooks in mmengine's registry. Importing this package also lets mmdet run on mmcv-lite."""

import detattack.detection.adapters.mmdet  # noqa: F401  (patches the framework before anything imports it)
from detattack.hooks.attack import AttackHook
from detattack.hooks.training import AdversarialTrainingHook

__all__ = ["AdversarialTrainingHook", "AttackHook"]
