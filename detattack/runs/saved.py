"""Attacked images that exist already, for `eval`."""

from collections.abc import Sequence
from pathlib import Path

from detattack.core.pixels import Picture
from detattack.data.images import Item, check_images, find_images, folded, read_picture
from detattack.errors import InputError, some


class SavedImages:
    """Pairs each image of the data with the file of its name in `folder`."""

    def __init__(self, folder: Path, originals: Sequence[Item]) -> None:
        if not folder.is_dir():
            raise InputError(f"--images {folder} is not a folder")
        if (folder / "report.json").exists() and (folder / "images").is_dir():
            folder = folder / "images"
        paths = sorted(find_images(folder), key=lambda path: path.suffix == ".png")  # a PNG wins a shared name
        files = {folded(path.relative_to(folder).with_suffix("").as_posix()): path for path in paths}
        if missing := [item.name for item in originals if folded(item.name) not in files]:
            raise InputError(f"{folder}: has no image for {some(missing)}; give the --limit of the run that made it")
        self.items = check_images({item.name: files[folded(item.name)] for item in originals})
        for saved, original in zip(self.items, originals):
            if saved.size != original.size:
                raise InputError(
                    f"{saved.path}: is {saved.size[1]}x{saved.size[0]} px, "
                    f"where {original.size[1]}x{original.size[0]} is expected"
                )

    def picture(self, position: int, clean: Picture) -> Picture:
        picture = read_picture(self.items[position].path, colour=clean.shape[2] == 3)
        if picture.shape != clean.shape:
            raise InputError(f"{self.items[position].path}: is in colour, but its original is grey")
        return picture
