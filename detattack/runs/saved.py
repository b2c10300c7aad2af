"""Attacked images that exist already, for `eval`."""

from collections.abc import Sequence
from pathlib import Path

from detattack.core.pixels import Picture
from detattack.data.counterparts import counterparts
from detattack.data.images import Item, read_picture
from detattack.errors import InputError


class SavedImages:
    """Pairs each of the `originals` with the file of its name in `folder`, which may also be a whole run folder.

    `full_scale` is for deep images, which another tool may have saved.
    """

    def __init__(self, folder: Path, originals: Sequence[Item], full_scale: float | None = None) -> None:
        self._full_scale = full_scale
        if (folder / "report.json").exists() and (folder / "images").is_dir():
            folder = folder / "images"
        self.items = counterparts(folder, originals, "; give the --limit or --sample of the run that made it")

    def picture(self, position: int, clean: Picture) -> Picture:
        """The attacked copy of the `clean` picture at `position`."""
        picture = read_picture(self.items[position].path, colour=clean.shape[2] == 3, full_scale=self._full_scale)
        if picture.shape != clean.shape:
            raise InputError(f"{self.items[position].path}: is in colour, but its original is grey")
        return picture
