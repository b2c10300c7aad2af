"""Finding, checking, reading and writing image files."""

import errno
import hashlib
import os
import struct
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from detattack.core.pixels import Picture, Size
from detattack.data import depth
from detattack.data.files import folded, visible_files
from detattack.data.text import file_size, opening, reading
from detattack.errors import InputError, first_line

MAX_PIXELS = 150_000_000
MAX_BYTES = 16 * MAX_PIXELS
"""Four float channels, not compressed. Some decoders read a whole file before they tell its size."""
# Formats that Pillow may not read are listed too, so that such a file is named and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2"),
    *(".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".jxl", ".dng"),
}
_PNG_BIT_DEPTH = 24
"""The offset of that byte in every PNG file."""
_UPRIGHT = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
"""Unlike IMREAD_UNCHANGED this heeds the EXIF tag. A TIFF is turned upright under either."""
_INTERLEAVED_RGB = (2, 1)
"""As the TIFF tags for photometric interpretation and planar configuration give it."""
_CHUNK = 2**20


@dataclass(frozen=True)
class Item:
    """One image of a data set."""

    name: str
    """Unique within the set; the attacked copy is `images/<name>.png`."""
    path: Path
    size: Size
    digest: str
    colour: bool = False
    levels: depth.Levels | None = None
    """None for an 8-bit image."""


def is_image(path: Path) -> bool:
    """Whether a file's suffix is an image's.

    Args:
        path: the file.
    """
    return folded(path.suffix) in SUFFIXES


def images_among(files: Sequence[Path]) -> list[Path]:
    """The image files. A broken link that may have led to a folder of more is an error.

    Args:
        files: what `visible_files` found.
    """
    for file in (file for file in files if not file.suffix):
        try:
            file.stat()
        except OSError as error:
            if error.errno != errno.ELOOP:  # a ring of links hides nothing
                file_size(file)
    return [file for file in files if is_image(file)]


def find_images(folder: Path) -> list[Path]:
    """Every image file below a folder, by name. Finding none is an error.

    Args:
        folder: where to look.
    """
    if not (found := images_among(visible_files(folder))):
        raise InputError(f"{folder}: holds no images")
    return found


def check_pixels(count: float, path: Path) -> None:
    """Refuses an image that is too large, before it is decoded.

    Args:
        count: its width times its height.
        path: its file, for the error.
    """
    if count > MAX_PIXELS:
        raise InputError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image | np.ndarray]:
    """An 8-bit image, not yet decoded, or the upright pixels of a deeper one."""
    if (size := file_size(path)) > MAX_BYTES:
        raise InputError(
            f"{path}: {size / 1e9:.1f} GB is more than an image needs within the limit of "
            f"{MAX_PIXELS // 10**6} megapixels"
        )
    # ultralytics wraps Image.open with a function that runs pip when it meets a damaged file.
    open_image = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    try:
        if _is_deep_tiff(path):
            yield _deep_pixels(path, cv2.IMREAD_UNCHANGED)
            return
        # Given a file's name, Pillow maps a plain TIFF into memory, and then turns it wrongly.
        with path.open("rb") as file, open_image(file) as image:
            check_pixels(image.width * image.height, path)
            if image.mode.startswith(("I", "F")):
                ImageOps.exif_transpose(image, in_place=True)
                yield np.atleast_3d(np.asarray(image))
            elif _may_be_truncated(image, path) and (values := _deep_pixels(path, _UPRIGHT)).dtype != np.uint8:
                yield values
            else:
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        check_pixels(np.inf, path)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in a format that can be read") from error
    except (OSError, SyntaxError, EOFError, ValueError, TypeError, OverflowError, struct.error, cv2.error) as error:
        raise InputError(f"{path}: cannot be read as an image ({first_line(error)})") from error


def _is_deep_tiff(path: Path) -> bool:
    """Whether this is a TIFF that Pillow would truncate or refuse: deep and in colour, or of 64 bits."""
    with path.open("rb") as file:
        header = file.read(16)
        if header[:4] not in TiffImagePlugin.PREFIXES:
            return False
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if b"+" in header[2:4] else header[:8])
        file.seek(tags.next)
        tags.load(file)
        check_pixels(tags.get(ExifTags.Base.ImageWidth, 0) * tags.get(ExifTags.Base.ImageLength, 0), path)
        bits, bands = max(tags.get(ExifTags.Base.BitsPerSample, [1])), tags.get(ExifTags.Base.SamplesPerPixel, 1)
        layout = tags.get(ExifTags.Base.PhotometricInterpretation), tags.get(ExifTags.Base.PlanarConfiguration, 1)
    if bits > 8 and bands > 1 and (bands > 4 or layout != _INTERLEAVED_RGB):  # OpenCV scrambles others without a word
        raise InputError(
            f"{path}: has {bands} bands that are not stored as RGB pixels; save one band, or three as interleaved RGB "
            "(GDAL's options are PHOTOMETRIC=RGB and INTERLEAVE=PIXEL)"
        )
    return bits > 32 or (bits > 8 and bands > 1)


def _may_be_truncated(image: Any, path: Path) -> bool:
    """Whether this may be a deep colour image, of which Pillow would keep the high bytes without a word."""
    if image.format == "PNG":
        return opening(path, _PNG_BIT_DEPTH + 1)[-1] == 16
    if image.format == "PPM":  # which states its own white; Pillow honours any lower one
        return image.mode == "RGB" and image.tile[0][3][-1] == depth.WHITE_16
    return image.format == "JPEG2000" and image.mode in ("RGB", "RGBA")


def _deep_pixels(path: Path, flags: int) -> np.ndarray:
    values = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if values is None:
        raise InputError(f"{path}: cannot be read as an image (it is damaged, or stored in an unusual way)")
    return np.ascontiguousarray(np.atleast_3d(values)[..., 2::-1])


def file_digest(path: Path) -> str:
    """A file's SHA-256, taken without holding the file in memory.

    Args:
        path: a regular file.
    """
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _checked(name: str, path: Path) -> Item:
    with _opened(path) as image:
        if isinstance(image, np.ndarray):
            height, width, channels = image.shape
            return Item(name, path, (height, width), file_digest(path), channels > 1, depth.levels(image, path))
        (width, height), colour = image.size, Image.getmodebase(image.mode) != "L"
        image.draft(None, (1, 1))  # a JPEG is read to its end at an eighth of the size
        image.load()
        if image.format == "TIFF":  # which Pillow turns upright as it loads
            width, height = image.size
        elif image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
    return Item(name, path, (height, width), file_digest(path), colour)


def check_images(files: Mapping[str, Path]) -> list[Item]:
    """Decodes every file once, so that a damaged one is named before any long work.

    Args:
        files: each image's file, under its name.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return list(pool.map(_checked, files, files.values()))


def levels_of(path: Path) -> depth.Levels | None:
    """How bright a deep image is; None for an 8-bit one, and for one that cannot be read.

    Args:
        path: an image that the run does not take, so that damage to it does no harm.
    """
    try:
        with _opened(path) as image:
            return depth.levels(image, path) if isinstance(image, np.ndarray) else None
    except InputError:
        return None


def read_picture(path: Path, *, colour: bool = True, full_scale: float | None = None) -> Picture:
    """A file as a viewer shows it: upright, 8-bit, without alpha.

    Args:
        path: the image file.
        colour: whether a grey image gets three channels.
        full_scale: the value that means white, if the image is deep. Without it the image itself has to show that.
    """
    with _opened(path) as image:
        if isinstance(image, np.ndarray):
            picture = depth.eight_bit(image, path, full_scale)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            picture = np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")))
    return picture.repeat(3, 2) if colour and picture.shape[2] == 1 else picture


def encode(picture: Picture, suffix: str = ".png") -> bytes:
    """A picture as the content of an image file.

    Args:
        picture: RGB or grey.
        suffix: names the format.
    """
    stored = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR) if picture.shape[2] == 3 else picture
    return cv2.imencode(suffix, stored)[1].tobytes()
