"""The detectors of mmdetection."""

from detattack.detection.adapters.mmdet import compat  # noqa: F401  (before any module here imports mmdet)
