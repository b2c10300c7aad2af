"""Tensors only: the gradient loop and its parts. Images are (batch, channel, height, width) in [0, 1]."""
