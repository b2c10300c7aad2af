"""Finding, checking, reading and writing image files."""

import hashlib
import io
import os
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from detattack.core.pixels import Picture, Size
from detattack.data.subsets import Subset
from detattack.data.text import reading
from detattack.errors import InputError, first_line

MAX_PIXELS = 150_000_000
# Formats that Pillow may not read are listed too, so that such a file is named and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2"),
    *(".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".jxl", ".dng"),
}


@dataclass(frozen=True)
class Item:
    """One image of a data set."""

    name: str
    """Unique within the set; the attacked copy is `images/<name>.png`."""
    path: Path
    size: Size
    digest: str
    colour: bool = False


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder`, without run folders and what operating systems and editors leave behind."""
    found: list[Path] = []
    with reading(folder):
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                continue
            if not entry.is_dir():
                found.append(entry)
            elif (entry / "state" / "run.json").exists():
                continue  # attacked images are never taken for data
            elif not folder.resolve().is_relative_to(entry.resolve()):  # a link back up would never end
                found += visible_files(entry)
    return found


def find_images(folder: Path) -> list[Path]:
    found = [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder}: holds no images")
    return found


def folded(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def name_files(paths: Sequence[Path], root: Path | None = None, subset: Subset | None = None) -> dict[str, int]:
    """The files of `subset`, in order of name, as name → position in `paths`.

    A name is the path below `root` (by default the files' common folder). It keeps its suffix only where two
    files would otherwise share a name.
    """
    absolute = [Path(os.path.abspath(path)) for path in paths]
    base = os.path.abspath(root) if root else os.path.commonpath([path.parent for path in absolute])
    relative = [path.relative_to(base) for path in absolute]
    stems = Counter(folded(path.with_suffix("").as_posix()) for path in relative)
    names, taken = {}, set()
    for position in sorted(range(len(paths)), key=lambda i: relative[i].as_posix()):
        name = relative[position].with_suffix("").as_posix()
        if stems[folded(name)] > 1:
            name = relative[position].as_posix()
        while folded(name) in taken:
            name += "~"
        taken.add(folded(name))
        names[name] = position
    return {name: names[name] for name in (subset or Subset()).of(list(names))}


@contextmanager
def opened(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    # ultralytics wraps Image.open with a function that runs pip when it meets a damaged file.
    open_image = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    try:
        with open_image(path if content is None else io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in a format that can be read") from error
    except (OSError, SyntaxError, EOFError) as error:
        raise InputError(f"{path}: cannot be read as an image ({first_line(error)})") from error


def _checked(name: str, path: Path) -> Item:
    with reading(path):
        content = path.read_bytes()
    with opened(path, content) as image:
        (width, height), colour = image.size, Image.getmodebase(image.mode) != "L"
        image.draft(None, (1, 1))  # a JPEG is read to its end at an eighth of the size
        image.load()
        if image.format == "TIFF":  # which Pillow turns upright as it loads
            width, height = image.size
        elif image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
    return Item(name, path, (height, width), hashlib.sha256(content).hexdigest(), colour)


def check_images(files: dict[str, Path]) -> list[Item]:
    """Decode every file once, so that a damaged one is named before any long work."""
    with ThreadPoolExecutor() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return list(pool.map(_checked, files, files.values()))


def eight_bit(values: np.ndarray, path: Path, full_scale: float | None = None) -> Picture:
    """The rule for deeper pixels: 16-bit keeps its high byte; floats are scaled so that the brightest is 255."""
    if values.dtype.kind == "f":
        if not np.isfinite(values).all() or values.min() < 0:
            raise InputError(f"{path}: holds negative or non-finite values, where magnitudes are expected")
        values = np.rint(values / (full_scale or values.max() or 1) * 255).clip(0, 255)
    elif values.dtype != np.uint8:
        if values.min() < 0 or values.max() > 65535:
            raise InputError(f"{path}: holds whole numbers outside the 16-bit range")
        values = (values * (256 / ((full_scale or 65535) + 1))).clip(0, 255)
    return np.atleast_3d(values.astype(np.uint8, copy=False))


def read_picture(path: Path, *, colour: bool = True, full_scale: float | None = None) -> Picture:
    """A file as a viewer shows it: upright, 8-bit, without alpha. Grey stays one channel unless `colour`."""
    with opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            picture = eight_bit(np.asarray(image), path, full_scale)
        else:
            picture = np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")))
    return picture.repeat(3, 2) if colour and picture.shape[2] == 1 else picture


def encode(picture: Picture, suffix: str = ".png") -> bytes:
    stored = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR) if picture.shape[2] == 3 else picture
    return cv2.imencode(suffix, stored)[1].tobytes()
