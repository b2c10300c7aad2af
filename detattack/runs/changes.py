"""A perturbation stored by itself, which at a small budget takes a fraction of its image's time and space."""

import zlib
from pathlib import PurePosixPath

import numpy as np

from detattack.core.pixels import Picture

FOLDER = PurePosixPath("state/changes")


def change_path(folder: PurePosixPath, name: str) -> PurePosixPath:
    """Where the perturbation of the image `name` is, for a condition in `folder`."""
    return FOLDER / folder / f"{name}.deflate"


def packed_change(clean: Picture, attacked: Picture) -> bytes:
    """The difference of two pictures, modulo 256, with its runs of zeros compressed."""
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return compressor.compress(np.ascontiguousarray(attacked - clean).data) + compressor.flush()


def with_change(clean: Picture, packed: bytes) -> Picture:
    """The attacked picture that `packed_change` was given."""
    return clean + np.frombuffer(zlib.decompress(packed), np.uint8).reshape(clean.shape)
