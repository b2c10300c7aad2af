"""The detectors of mmdetection."""
