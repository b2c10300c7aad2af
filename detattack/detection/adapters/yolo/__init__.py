"""YOLOv5 and its forks, and the detectors of the ultralytics package."""
