"""Classification data: class folders, raw MSTAR files, FUSAR-Ship, and a flat folder with a label CSV."""

import csv
import io
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from detattack.core.pixels import Picture
from detattack.data import phoenix
from detattack.data.images import SUFFIXES, Item, check_images, folded, name_files, read_picture, visible_files
from detattack.data.subsets import Subset, shuffled
from detattack.data.text import read_text
from detattack.errors import InputError, some

_FILE_COLUMNS = ("imageid", "filename", "file", "image", "path", "filepath", "imagename", "name", "id")
_LABEL_COLUMNS = ("truelabel", "label", "class", "classname", "category")
USUAL_SIDE = 128
_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Chips:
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

    def cropped(self, side: int | None) -> "Chips":
        """The same chips, read as their central `side` pixels. Chip sizes give MSTAR's classes away."""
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
        raw = phoenix.is_phoenix(item.path)
        picture = self._centre(
            phoenix.read(item.path).picture
            if raw
            else read_picture(item.path, colour=False, full_scale=self.full_scale)
        )
        return picture.repeat(3, 2) if self.colour and picture.shape[2] == 1 else picture

    def phase(self, item: Item) -> np.ndarray:
        """The chip's phase in radians; zero where the file has none."""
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
    """Read a folder, or a label CSV beside its images.

    `split` names a subfolder. Where there is none, as in FUSAR-Ship, `train` and `test` divide each class four to
    one. `per_class` takes that many chips of each class, evenly spread; `limit` the first by name.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    root, table = (path.parent, path) if path.is_file() else (path, None)
    if table is None and split and (root / split).is_dir():
        root, split = root / split, None
    present = visible_files(root)
    files = [file for file in present if file.suffix.lower() in SUFFIXES or phoenix.is_phoenix(file)]
    if not files:
        raise InputError(f"{root}: holds no images or raw MSTAR files")
    tables = [file for file in present if file.parent == root and file.suffix.lower() == ".csv"]
    if table is None and len({file.parent for file in files}) == 1 and tables:
        if len(tables) > 1:
            raise InputError(f"{root}: holds several CSV files ({some(tables)}); give the labels' file as --data")
        table = tables[0]
    if table:
        files, labels = _read_table(table, files)
    else:
        labels = [_own_label(file, root) for file in files]
    names = name_files(files, None if table else root)
    by_class = defaultdict(list)
    for name, position in names.items():
        by_class[labels[position]].append(name)
    kept = {name for members in by_class.values() for name in _spread(_split(members, split), per_class)}
    chosen = {name: files[position] for name, position in names.items() if name in kept}
    chosen = {name: chosen[name] for name in Subset(limit, sample, seed).of(list(chosen))}
    if not chosen:
        raise InputError(f"{root}: the {split} split is empty")
    checked = {item.name: item for item in check_images({n: f for n, f in chosen.items() if not phoenix.is_phoenix(f)})}
    items = [checked.get(name) or phoenix.item(name, file) for name, file in chosen.items()]
    indexed = table is not None and all(label.isdecimal() for label in labels)
    classes = sorted(by_class, key=int) if indexed else sorted(by_class)
    own = [labels[names[item.name]] for item in items]
    return Chips(items, own, classes, indexed, colour=any(item.colour for item in items), full_scale=full_scale)


def _own_label(file: Path, root: Path) -> str:
    if phoenix.is_phoenix(file):
        return phoenix.read(file).target
    parts = file.relative_to(root).parts
    if len(parts) == 1:
        raise InputError(f"{file}: has no class; put it in a class folder, or add a CSV with file and label columns")
    if parts[0].lower() in _SPLITS and len(parts) > 2:
        raise InputError(f"{root}: holds splits, not classes; give {root / parts[0]} or --split {parts[0]}")
    return parts[0]


def _split(names: list[str], split: str | None) -> list[str]:
    if split is None:
        return names
    if split not in ("train", "test"):
        raise InputError(f"--split {split}: there is no such folder, and a seeded split is `train` or `test`")
    order = shuffled(names, 0)
    held_out = round(len(names) / 5)
    return sorted(order[:held_out] if split == "test" else order[held_out:])


def _spread(names: list[str], count: int | None) -> list[str]:
    if count is None or count >= len(names):
        return names
    return [names[i * len(names) // count] for i in range(count)]


def _read_table(table: Path, files: list[Path]) -> tuple[list[Path], list[str]]:
    """The images that the CSV's folders hold, each with its label."""
    known = defaultdict(set)
    for file in files:
        relative = file.relative_to(table.parent)
        for depth in range(len(relative.parts)):
            tail = Path(*relative.parts[depth:])
            for spelling in (tail, tail.with_suffix("")):
                known[folded(spelling.as_posix())].add(file)
    labels: dict[Path, str] = {}
    for where, name, label in _table_rows(table):
        matches = known[folded(name.replace("\\", "/").removeprefix("./"))]
        if len(matches) != 1:
            raise InputError(f"{where}: {name!r} matches {some(sorted(matches)) or 'no image'}")
        if labels.setdefault(next(iter(matches)), label) != label:
            raise InputError(f"{where}: {name!r} has another label on an earlier line")
    folders = {file.parent for file in labels}
    if missing := [file for file in files if file not in labels and (file.parent in folders or not labels)]:
        raise InputError(f"{table}: has no row for {some(missing)}")
    return list(labels), list(labels.values())


def _table_rows(table: Path) -> list[tuple[str, str, str]]:
    """Where each row is, its file and its label. The header is the first row that names both columns."""
    text = read_text(table)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            rows = [(f"{table}, line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{table}, line {reader.line_num}: {error}") from error
        for position, (_, row) in enumerate(rows):
            header = [re.sub(r"[\W_]", "", cell).lower() for cell in row]
            file, label = ([header.index(n) for n in names if n in header] for names in (_FILE_COLUMNS, _LABEL_COLUMNS))
            if file and label:
                first = int(header[label[0]] == "truelabel")  # the NIPS 2017 set's column counts from 1
                body = [(where, cells) for where, cells in rows[position + 1 :] if any(cells) and cells != row]
                return [_table_row(where, cells, file[0], label[0], first) for where, cells in body]
    raise InputError(f"{table}, line 1: expected a header with a file column (`file`) and a label column (`label`)")


def _table_row(where: str, cells: list[str], file: int, label: int, first: int) -> tuple[str, str, str]:
    if len(cells) <= max(file, label) or not cells[file] or not cells[label]:
        raise InputError(f"{where}: the file or the label is missing")
    if whole := re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", cells[label]):
        if int(whole[1]) < first:
            raise InputError(f"{where}: TrueLabel counts from 1; call the column `label` to count from 0")
        return where, cells[file], str(int(whole[1]) - first)
    return where, cells[file], cells[label]
