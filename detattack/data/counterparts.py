"""A folder that holds an image for each of a data set's: its attacked copy, or its mask."""

from collections.abc import Sequence
from pathlib import Path

from detattack.data.images import Item, check_images, find_images, folded
from detattack.errors import InputError, some


def files_by_name(folder: Path) -> dict[str, Path]:
    """The images below `folder`, by their path without its suffix, in any letter case. A PNG wins a shared name.

    Args:
        folder: any folder of images.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    paths = sorted(find_images(folder), key=lambda path: path.suffix == ".png")
    return {folded(path.relative_to(folder).with_suffix("").as_posix()): path for path in paths}


def counterparts(folder: Path, originals: Sequence[Item], advice: str = "") -> list[Item]:
    """For each of the `originals`, the image of its name and size in `folder`.

    Args:
        folder: where they are.
        originals: the data set's images.
        advice: ends the error for a missing image.
    """
    files = files_by_name(folder)
    if missing := [item.name for item in originals if folded(item.name) not in files]:
        raise InputError(f"{folder}: has no image for {some(missing)}{advice}")
    items = check_images({item.name: files[folded(item.name)] for item in originals})
    for item, original in zip(items, originals):
        if item.size != original.size:
            raise InputError(
                f"{item.path}: is {item.size[1]}x{item.size[0]} px, "
                f"where {original.size[1]}x{original.size[0]} is expected"
            )
    return items
