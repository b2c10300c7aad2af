"""One picture with a model's answer drawn on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from detattack.core.pixels import Picture
from detattack.reports.examples import HUE_STEP, Captions

type Entry = dict[str, Any]

_PIXELS_PER_LINE, _PIXELS_PER_POINT = 700, 110
"""Lines and letters grow with the picture's long side, so that they can be read when it is shown reduced."""
_SMALLEST_FONT, _VERDICT_FONT = 10, 14
_SHOWN_CHIP = 256
"""A smaller chip is enlarged to this side, by a whole factor so that its pixels stay exact."""
_MARGIN = 4


def with_boxes(
    picture: Picture, found: Sequence[Entry], truth: Sequence[Entry], names: Mapping[Any, str], *, text: bool
) -> Image.Image:
    """The picture at its own size, with boxes in a colour for each class.

    Args:
        picture: RGB.
        found: detections in COCO's results format.
        truth: COCO annotations, which are outlined in white.
        names: the classes, by category id.
        text: whether the detections carry their class and score.
    """
    image, captions = Image.fromarray(picture), Captions(names, conf=None)
    pen, width = ImageDraw.Draw(image), math.ceil(max(image.size) / _PIXELS_PER_LINE)
    font = ImageFont.load_default(max(max(image.size) // _PIXELS_PER_POINT, _SMALLEST_FONT))
    categories = dict.fromkeys([*names, *(entry["category_id"] for entry in found)])
    hues = {key: round(position * HUE_STEP) % 360 for position, key in enumerate(categories)}

    def outline(entry: Entry, colour: str) -> tuple[list[tuple[float, float]], str]:
        ((points, name),) = captions.of([{"score": 1, **entry}])[1]
        corners = [(x, y) for x, y in points]
        pen.line([*corners, corners[0]], fill=colour, width=width)
        return corners, name

    for entry in truth:
        outline(entry, "white")
    for entry in sorted(found, key=lambda entry: entry["score"]):  # the surest end up on top
        colour = f"hsl({hues[entry['category_id']]}, 95%, 65%)"
        corners, name = outline(entry, colour)
        if text:
            label, (x, y) = f"{name} {entry['score']:.2f}", min(corners, key=lambda corner: corner[::-1])
            _, top, right, bottom = pen.textbbox((0, 0), label, font)
            x, y = round(max(min(x, image.width - right), 0)), round(max(y - bottom - 1, -top))
            pen.rectangle((x, y + top - 1, x + right, y + bottom), fill=colour)
            pen.text((x, y), label, "black", font)
    return image


def with_verdict(chip: Picture, verdict: Entry) -> Image.Image:
    """The chip above a line of text, which is green for a right answer and red for a wrong one.

    Args:
        chip: RGB or grey.
        verdict: its entry in clean.json or adversarial.json.
    """
    factor = math.ceil(_SHOWN_CHIP / max(chip.shape[:2]))
    shown = Image.fromarray(chip.repeat(factor, 0).repeat(factor, 1).repeat(3 // chip.shape[2], 2))
    is_right = verdict["predicted"] == verdict["label"]
    line = f"{verdict['predicted']} {verdict['score']:.2f}" + ("" if is_right else f", truly {verdict['label']}")
    font = ImageFont.load_default(max(max(shown.size) // _PIXELS_PER_POINT, _VERDICT_FONT))
    _, _, right, bottom = (math.ceil(edge) + 2 * _MARGIN for edge in font.getbbox(line))
    image = Image.new("RGB", (max(shown.width, right), shown.height + bottom), "darkgreen" if is_right else "darkred")
    image.paste(shown)
    ImageDraw.Draw(image).text((_MARGIN, shown.height + _MARGIN // 2), line, "white", font)
    return image
