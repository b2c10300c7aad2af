"""The pictures, predictions and labels behind one row of a stored report."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path, PurePosixPath
from typing import Any

from detattack.core.pixels import Picture
from detattack.data.chips import load_chips
from detattack.data.images import is_image, read_picture
from detattack.data.text import read_json
from detattack.errors import InputError, some, unknown
from detattack.runs.condition import slug, unique
from detattack.runs.ledger import image_path

type Row = dict[str, Any]

_LABELS = "ground_truth.json"
_CHIP_SELECTION = ("split", "limit", "sample", "per_class", "seed", "full_scale")


def require_stored(rows: Sequence[Row], folder: Path) -> None:
    """Refuse a `folder` that does not hold these `rows` any more, since its pictures would be another run's."""

    def essence(row: Row) -> list:
        return [row[key] for key in ("folder", "victim", "attack", "eps", "adversarial")]

    if not (path := folder / "report.json").exists():
        raise InputError(f"{folder}: no longer holds the run; if it was moved, open it there with detattack.load_run")
    stored = [essence(row) for row in read_json(path)["results"]]
    if any(essence(row) not in stored for row in rows):
        raise InputError(f"{folder}: holds other results by now; open them with detattack.load_run")


class RowFiles:
    """Reads one row's files.

    Args:
        report: the content of a report.json.
        folder: where that is: a run folder, or one condition's.
        row: a position in `results`; None for the worst case among the rows that have files.
    """

    def __init__(self, report: Mapping[str, Any], folder: Path, row: int | None) -> None:
        self._report, self._folder, rows = report, folder, report["results"]
        kept = [i for i, each in enumerate(rows) if each.get("files", ".") is not None]
        if not kept:
            raise InputError(f"{folder}: the run kept no images")
        if row is None:
            figures = [each["adversarial"][report["metric"]] for each in rows]
            row = min(kept, key=lambda i: (figures[i] is None, figures[i] or 0))
        if (row := _position(row, len(rows), "row")) not in kept:
            raise InputError(f"the run kept no images for row {row}, only for the rows {some(kept, 20)}")
        self._row = rows[row]
        require_stored([self._row], folder)
        self._condition = PurePosixPath(self._row["folder"])
        self._files = PurePosixPath(self._row["files"]) if "files" in self._row else self._usual_files()
        is_of_one_condition = len({each["folder"] for each in rows}) == 1 and not (folder / self._condition).is_dir()
        self._here = self._condition if is_of_one_condition else PurePosixPath()
        self._names = [record["name"] for record in read_json(self._path(self._condition / "per_image.json"))]

    def _usual_files(self) -> PurePosixPath:
        """Where a victim's files are if its row does not say, as the first release's rows do not."""
        victims = list(dict.fromkeys(row["victim"] for row in self._report["results"]))
        position = victims.index(self._row["victim"])
        return self._condition / "victims" / unique(map(slug, victims))[position] if position else self._condition

    def _path(self, in_run: PurePosixPath) -> Path:
        """Where a file is now, given its place below the top of the run."""
        return Path(os.path.normpath(self._folder / os.path.relpath("/" / in_run, "/" / self._here)))

    def position(self, image: str | int) -> int:
        """The position of an `image` that is given by position, by name or by its file's name."""
        if not isinstance(image, str):
            return _position(image, len(self._names), "image")
        for name in (image, os.path.splitext(image)[0]) if is_image(Path(image)) else (image,):
            if name in self._names:
                return self._names.index(name)
        raise unknown("image", image, self._names)

    @cached_property
    def _labels_folder(self) -> PurePosixPath:
        return self._files if self._path(self._files / _LABELS).exists() else PurePosixPath()

    @cached_property
    def _labels(self) -> dict[str, Any]:
        """Chips have no such file, nor has the first release for data without labels. Their ids are their names."""
        if (path := self._path(self._labels_folder / _LABELS)).exists():
            return read_json(path)
        return {"images": [{"id": name} for name in self._names], "annotations": [], "categories": []}

    @property
    def class_names(self) -> dict[Any, str]:
        """By category id."""
        return {category["id"]: category["name"] for category in self._labels["categories"]}

    def _of_image(self, entries: Sequence[Row], position: int) -> list[Row]:
        image_id = self._labels["images"][position]["id"]
        return [entry for entry in entries if entry["image_id"] == image_id]

    def predictions(self, position: int, side: str) -> list[Row]:
        """The entries for the image at `position` in the file of a `side`: clean or adversarial."""
        return self._of_image(read_json(self._path(self._files / f"{side}.json")), position)

    def objects(self, position: int) -> list[Row]:
        """The COCO annotations of the image at `position`."""
        return self._of_image(self._labels["annotations"], position)

    def attacked_picture(self, position: int) -> Picture:
        """The saved image at `position`. A victim has its own where it is the worst of several attacks."""
        name = self._names[position]
        for folder in (self._files, self._condition):
            if (path := self._path(image_path(folder, name))).exists():
                return read_picture(path)
        raise InputError(f"{path}: no such file; the attacked image of {name} was not kept, or was removed")

    def clean_picture(self, position: int) -> Picture:
        """The original of the image at `position`, from the data set."""
        try:
            return self._chip(position) if self._report["task"] == "classification" else self._frame(position)
        except InputError as error:
            raise InputError(
                f"the clean picture of {self._names[position]} is not to be had, since a run folder keeps only the "
                f"attacked ones: {error}"
            ) from error

    def _frame(self, position: int) -> Picture:
        listed, settings = self._labels["images"][position], self._report["settings"]
        if "file_name" not in listed:
            raise InputError(f"no {_LABELS} says where it is")
        # The run may have been moved with its data, or away from it.
        starts = self._path(self._labels_folder), Path(settings["out"], self._labels_folder)
        places = [Path(os.path.normpath(start / listed["file_name"])) for start in starts]
        path = next((place for place in places if place.exists()), places[0])
        if path.is_file() and not is_image(path):
            raise InputError(f"{path}: is not an image file")
        picture = read_picture(path, full_scale=settings.get("full_scale"))
        if picture.shape[:2] != (listed["height"], listed["width"]):
            raise InputError(f"{path}: is not of the size that was attacked")
        return picture

    def _chip(self, position: int) -> Picture:
        settings, name = self._report["settings"], self._names[position]
        selection = {key: settings[key] for key in _CHIP_SELECTION if key in settings}
        chips = load_chips(Path(settings["data"]), **selection).cropped(settings["imgsz"])
        if (item := next((item for item in chips.items if item.name == name), None)) is None:
            raise InputError(f"{settings['data']}: has changed since the run")
        return chips.picture(item)


def _position(given: Any, count: int, kind: str) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not -count <= int(given) < count:
        raise InputError(f"there is no {kind} {given!r}: the positions go from 0 to {count - 1}")
    return int(given) % count
