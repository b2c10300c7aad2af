"""Attacks on image classifiers, the model zoo, training and metrics."""
