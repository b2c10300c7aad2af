"""Attacks on object detectors, and the metrics that score them."""
