"""The pictures on the page. They are stored beside it, so that it can be made again without the data or a model."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from detattack.core.boxes import outlines
from detattack.core.pixels import Picture
from detattack.data.images import encode, read_picture

FILE = "examples.json"

type Caption = tuple[str, list[tuple[list[list[float]], str]]]
"""A line of text, and the corner points and class of each box."""
type Zoom = tuple[list[float], str]
"""An object's corners, and a caption."""

HUE_STEP = 137.5
"""In degrees: the golden angle. Successive classes' hues this far apart stay distinct, however many there are."""
ZOOMS = 4
"""The most objects of one image that are shown enlarged."""
_ZOOM_CONTEXT, _SMALLEST_ZOOM, _LARGEST_ZOOM = 2.5, 48, 160
"""A zoom's side, as a multiple of its object's; and its limits in pixels."""
_LONG_SIDE = 720
_UNCLIPPED_SHARE, _SPARSE_SHARE = 0.8, 0.2
"""The share of the changes that amplifying leaves unclipped, and the share of changed values that is sparse."""
_LARGEST_PNG = 100_000
"""In values. Chips stay exact, and photographs become JPEGs."""
_SHOWN = 2
"""Of the most damaged images, and of the least."""
_WORTH_SHOWING = 0.5
"""The least correct answer that an image must have had, where any has."""


@dataclass(frozen=True)
class Captions:
    """Describes the rows of `clean.json` or `adversarial.json`, given the `names` of their category ids and `conf`."""

    names: Mapping[Any, str]
    conf: float | None

    def of(self, rows: Sequence[dict[str, Any]]) -> Caption:
        """The caption of one image, from its rows."""
        if rows and "predicted" in rows[0]:
            return f"{rows[0]['predicted']} ({rows[0]['score']:.2f})", []
        sure = [row for row in rows if row["score"] >= (self.conf or 0)]
        named = [(_points(row), self.names.get(row["category_id"], f"class {row['category_id']}")) for row in sure]
        return f"{len(sure)} detections", named


def _points(row: dict[str, Any]) -> list[list[float]]:
    x, y, width, height = row["bbox"]
    oriented = row.get("oriented", [x + width / 2, y + height / 2, width, height, 0])
    return outlines(torch.tensor(oriented, dtype=torch.float64)).round(decimals=1).tolist()


def choose(before: Sequence[float], after: Sequence[float]) -> list[tuple[str, int]]:
    """The titles and positions of the images that lost the most of their correct answer, and that kept the most."""
    candidates = [i for i, score in enumerate(before) if score > _WORTH_SHOWING] or list(range(len(before)))
    most = sorted(candidates, key=lambda i: after[i] - before[i])[: min(_SHOWN, (len(candidates) + 1) // 2)]
    least = sorted(set(candidates) - set(most), key=lambda i: (-after[i] / (before[i] or 1), i))[:_SHOWN]
    return [*(("Most damaged", i) for i in most), *(("Least damaged", i) for i in least)]


def example(
    title: str, name: str, original: Picture | None, path: Path, captions: Sequence[Caption], zooms: Sequence[Zoom] = ()
) -> dict[str, Any]:
    """One image's panels.

    Args:
        title: the heading that it stands under.
        name: the image's.
        original: the clean picture. Without it, only the attacked one is shown.
        path: the attacked image's file.
        captions: of the clean and of the attacked picture.
        zooms: objects to show enlarged, before and after.
    """
    attacked = read_picture(path, colour=original is not None and original.shape[2] == 3)
    panels = [("Attacked", _embedded(attacked, cv2.INTER_AREA), *captions[1])]
    if original is not None and original.shape == attacked.shape:
        amplified, gain = _amplified(original, attacked)
        panels[:0] = [
            ("Clean", _embedded(original, cv2.INTER_AREA), *captions[0]),
            ("Perturbation", _embedded(amplified, cv2.INTER_NEAREST), f"amplified {gain:.3g} times", []),
        ]
    enlarged = (
        [] if original is None or len(panels) == 1 else [_zoom(zoom, (original, attacked), captions) for zoom in zooms]
    )
    return {"title": title, "name": name, "size": attacked.shape[:2], "panels": panels, "zooms": enlarged}


def _amplified(original: Picture, attacked: Picture) -> tuple[Picture, float]:
    """The change round mid-grey, and its gain. A sparse one is thickened, or the reduction would lose it."""
    up, down = cv2.subtract(attacked, original), cv2.subtract(original, attacked)
    sizes = (up + down)[(up + down) > 0]
    gain = 127 / (float(np.quantile(sizes, _UNCLIPPED_SHARE)) if sizes.size else 1)
    if sizes.size < _SPARSE_SHARE * up.size:
        cell = np.ones((-(-max(up.shape[:2]) // _LONG_SIDE),) * 2, np.uint8)
        up, down = cv2.dilate(up, cell), cv2.dilate(down, cell)
    return cv2.addWeighted(up, gain, down, -gain, 128).reshape(attacked.shape), gain


def _zoom(zoom: Zoom, pictures: Sequence[Picture], captions: Sequence[Caption]) -> dict[str, Any]:
    """A square round one object, in each picture, with the boxes that reach into it."""
    corners, size = np.reshape(zoom[0], (2, 2)), np.array(pictures[0].shape[1::-1])
    side = int(min(max(_ZOOM_CONTEXT * np.ptp(corners, axis=0).max(), _SMALLEST_ZOOM), *size))
    left, top = (origin := (corners.mean(0) - side / 2).clip(0, size - side).astype(int)).tolist()
    views = []
    for picture, (_, boxes) in zip(pictures, captions):
        near = [
            box for box in boxes if (np.max(box[0], 0) > origin).all() and (np.min(box[0], 0) < origin + side).all()
        ]
        crop = np.ascontiguousarray(picture[top : top + side, left : left + side])
        views.append((_embedded(crop, cv2.INTER_AREA, _LARGEST_ZOOM), near))
    return {"caption": zoom[1], "window": [left, top, side], "views": views}


def _embedded(picture: Picture, interpolation: int, long_side: int = _LONG_SIDE) -> str:
    scale = long_side / max(picture.shape[:2])
    if scale < 1:
        size = [max(round(length * scale), 1) for length in picture.shape[1::-1]]
        picture = np.atleast_3d(cv2.resize(picture, size, interpolation=interpolation))
    kind = "png" if picture.size < _LARGEST_PNG else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encode(picture, '.' + kind)).decode()}"
