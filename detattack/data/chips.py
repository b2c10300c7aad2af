"""Classification data: class folders, raw MSTAR files, FUSAR-Ship, and images with a label CSV."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from detattack.core.pixels import Picture
from detattack.data import phoenix, splits
from detattack.data.chip_layouts import Layout, read_layout
from detattack.data.files import entries, folded, name_files, real_paths
from detattack.data.images import Item, is_image, read_picture
from detattack.data.selection import Selection, distinct, shuffled, spread
from detattack.errors import InputError, some

USUAL_SIDE = 128
ALL = "all"
"""The split that stands for the whole set."""
_HELD_OUT = 5
"""One chip in so many of each class is a test chip, where the data states no division."""


@dataclass(frozen=True)
class Chips:
    """Images with one class each."""

    items: list[Item]
    labels: list[str]
    """Each item's class, as a name or, from a CSV, as the text of an index that counts from 0."""
    classes: list[str]
    """The classes of the whole set, also those that `limit` left out."""
    indexed: bool = False
    """Whether the labels are indices."""
    crop: int | None = None
    colour: bool = False
    """One colour image makes the whole set colour."""
    full_scale: float | None = None
    """The value that means white in the set's deep images; None where all are 8-bit."""
    notes: list[str] = field(default_factory=list)

    def remarks(self) -> list[str]:
        """What the reader of a report should know about this data."""
        return list(self.notes)

    def cropped(self, side: int | None) -> Chips:
        """The same chips, read as their central `side` pixels. Chip sizes give MSTAR's classes away.

        Args:
            side: of the square; None leaves the chips whole.
        """
        if side is None:
            return self
        for item in self.items:
            if min(item.size) < side:
                raise InputError(
                    f"{item.path}: the chip is {item.size[1]}x{item.size[0]} px, smaller than the {side} px crop "
                    "(--imgsz sets it)"
                )
        return replace(self, items=[replace(item, size=(side, side)) for item in self.items], crop=side)

    def picture(self, item: Item) -> Picture:
        """One chip as uint8, with three channels if the set is in colour and one if not.

        Args:
            item: one of `items`.
        """
        raw = phoenix.is_phoenix(item.path)
        picture = self._centre(
            phoenix.read(item.path).picture
            if raw
            else read_picture(item.path, colour=False, full_scale=self.full_scale)
        )
        return picture.repeat(3, 2) if self.colour and picture.shape[2] == 1 else picture

    def phase(self, item: Item) -> np.ndarray:
        """The chip's phase in radians; zero where the file has none.

        Args:
            item: one of `items`.
        """
        if phoenix.is_phoenix(item.path):
            return self._centre(phoenix.read(item.path).phase)
        return np.zeros(item.size, np.float32)

    def _centre(self, values: np.ndarray) -> np.ndarray:
        if self.crop is None:
            return values
        top, left = ((length - self.crop) // 2 for length in values.shape[:2])
        return np.ascontiguousarray(values[top : top + self.crop, left : left + self.crop])


def load_chips(
    path: Path,
    *,
    split: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
    per_class: int | None = None,
    seed: int = 0,
    full_scale: float | None = None,
) -> Chips:
    """Reads and checks classification data.

    Args:
        path: a folder, or a label CSV beside its images.
        split: one that the data states, or `all`. Where it states none, as FUSAR-Ship does, `train` and `test`
            divide each class four to one, always alike.
        limit: takes so many chips, from the classes in turn.
        sample: takes so many chips at random.
        per_class: takes so many chips of each class, evenly spread, before `limit` or `sample` applies.
        seed: draws the sample, and nothing else.
        full_scale: the value that means white in images of more than 8 bits.
    """
    selection = Selection(limit, sample, seed, full_scale)
    if not os.path.lexists(path):
        raise InputError(f"{path}: no such file or folder")
    if is_image(path) and not os.path.isdir(path):
        raise InputError(f"{path}: one image has no class; give a folder of classes or a label CSV")
    root, table = (path, None) if os.path.isdir(path) else (path.parent, path)
    if table is None and split and (own := _own_folder(root, split)):
        root, split = own, ALL if splits.mentioned(own.name) or splits.depression(own.name) else None
    layout = read_layout(root, table)
    files, ours, notes = _in_split(layout, split)
    _refuse_two_classes(files, layout)
    files, repeats = distinct(files)
    names = {name: files[position] for name, position in name_files(files, None if layout.tabled else root).items()}
    labels = {name: layout.labels[file] for name, file in names.items()}
    by_class = defaultdict(list)
    for name, label in labels.items():
        by_class[label].append(name)
    kept = {name for members in by_class.values() for name in spread(_divided(members, ours), per_class)}
    if not kept:
        raise InputError(f"{root}: the {split} split is empty")
    chosen = {name: names[name] for name in selection.of([name for name in names if name in kept], labels)}
    images = [file for file in layout.labels if file not in layout.raw]
    taken = selection.check({name: file for name, file in chosen.items() if file not in layout.raw}, images)
    checked = {item.name: item for item in taken.items}
    items = [checked.get(name) or phoenix.item(name, file) for name, file in chosen.items()]
    present = set(layout.labels.values())
    indexed = layout.tabled and all(label.isdecimal() for label in present)
    return Chips(
        items,
        [labels[name] for name in chosen],
        sorted(present, key=int) if indexed else sorted(present),
        indexed,
        colour=any(item.colour for item in items),
        full_scale=taken.full_scale,
        notes=[*notes, *repeats, *taken.notes],
    )


def _own_folder(root: Path, split: str) -> Path | None:
    """The subfolder that holds a split and its labels, so that the other splits need not be read."""
    names = splits.subfolders(root)
    if splits.named(split):  # which may be a class too
        divided = splits.among(names)
        lone = [name for name in names if splits.named(name) and _holds_classes(root / name)]
        found = splits.matching(split, divided if len(divided) > 1 or len(names) == 1 else lone)
    else:
        found = [name for name in names if folded(name) == folded(split)] or splits.matching(split, splits.among(names))
    if len(found) != 1:
        return None

    def has_table(folder: Path) -> bool:
        return any(folded(entry.suffix) == ".csv" for entry in entries(folder))

    own = root / found[0]
    return None if has_table(root) and not has_table(own) and not splits.subfolders(own) else own


def _holds_classes(folder: Path) -> bool:
    names = splits.subfolders(folder)
    return bool(names) and not splits.among(names)


def _in_split(layout: Layout, split: str | None) -> tuple[list[Path], str | None, list[str]]:
    """The chips of a split that the data states, or else all and the part of our own division; and notes."""
    files, stated = list(layout.labels), sorted(set().union(*layout.stated.values()))
    wanted = splits.canonical(split) if split else None
    if wanted == ALL or (wanted is None and len(stated) < 2):
        return files, None, []
    if wanted is None and layout.incidental:
        return files, None, [f"The chips of all the data's splits were taken ({some(stated)}); --split chooses one."]
    if wanted is None:
        raise InputError(f"{layout.root}: holds the splits {some(stated)}; choose one with --split, or --split {ALL}")
    if not stated and wanted in ("train", "test"):
        note = f"The data states no splits, so each class was divided four to one, and the {wanted} part was taken."
        return files, wanted, [note]
    if not stated:
        raise InputError(f"{layout.root}: states no splits, and our own division has only `train` and `test`")
    if wanted not in stated:
        raise splits.not_stated(str(split), stated, layout.root)
    outside = [file.name for file in files if file not in layout.stated]
    notes = [f"Left out for being in no split: {some(outside)}."] * bool(outside)
    if layout.tabled and (odd := [name for name in stated if name != wanted and not splits.named(name)]):
        notes.append(f"The table has further splits, which were left out: {some(odd)}.")  # perhaps by a slip
    files = [file for file in files if wanted in layout.stated.get(file, ())]
    if wanted in ("val", "test") and (seen := [file.name for file in files if "train" in layout.stated[file]]):
        notes.append(f"The data lists these chips for training too: {some(seen)}.")
    return files, None, notes


def _refuse_two_classes(files: list[Path], layout: Layout) -> None:
    first: dict[str, Path] = {}
    for file, real in real_paths(files).items():
        if layout.labels[other := first.setdefault(real, file)] != layout.labels[file]:
            raise InputError(f"{file} and {other} are one file, linked into two classes")


def _divided(names: list[str], part: str | None) -> list[str]:
    """Our own division of one class. Its seed is fixed, so that a test chip is never another run's training chip."""
    if part is None:
        return names
    order, held_out = shuffled(names, 0), round(len(names) / _HELD_OUT)
    return sorted(order[:held_out] if part == "test" else order[held_out:])
