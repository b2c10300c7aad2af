"""CSV files that give each image of a classification set its class, its split, or both."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from detattack.data import splits
from detattack.data.files import folded
from detattack.data.relocation import name_forms, other_split, spelled
from detattack.data.text import read_text, word
from detattack.errors import InputError, some

_FILE_COLUMNS = (
    *("imageid", "filename", "file", "image", "path", "filepath", "filepaths", "imagepath", "imagename"),
    *("name", "id"),
)
_LABEL_COLUMNS = ("truelabel", "label", "class", "classname", "category", "labels", "choice")
_SPLIT_COLUMNS = ("split", "partition")
"""Any other column states the split too, if every one of its cells names one."""
_FLAG_COLUMNS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid"), ("train", "val")),
    "istest": ("train", "test"),
}
"""The splits that false and true stand for."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s.,']\d{3})+")
_FLAGS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}

type Cells = tuple[str, list[str]]
"""Where a row stands, and its cells."""


class Entry(NamedTuple):
    """One row."""

    where: str
    name: str
    label: str | None
    split: str | None


def _rows(table: Path, delimiter: str) -> Iterator[Cells]:
    reader = csv.reader(read_text(table), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for row in reader:
            yield f"{table}, line {reader.line_num}", [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}") from error


def read_entries(table: Path) -> list[Entry] | None:
    """A table's rows, or None if no row is a header with a file column, and a label or a split column.

    Args:
        table: the CSV file.
    """
    for delimiter in ",;\t|":
        rows = _rows(table, delimiter)
        for _, row in rows:
            header = [re.sub(r"[\W_]", "", cell).lower() for cell in row]
            file, label, split = (
                next((header.index(name) for name in names if name in header), None)
                for names in (_FILE_COLUMNS, _LABEL_COLUMNS, (*_SPLIT_COLUMNS, *_FLAG_COLUMNS))
            )
            if file is None or (label is None and split is None):
                continue
            body = [(where, cells + [""] * len(row)) for where, cells in rows if any(cells) and cells != row]
            if split is None:
                others = (i for i in range(len(row)) if i not in (file, label))
                split = next((i for i in others if all(splits.named(cells[i]) for _, cells in body)), None)
            return [_entry(where, cells, header, file, label, split) for where, cells in body]
    return None


def _entry(where: str, cells: list[str], header: list[str], file: int, label: int | None, split: int | None) -> Entry:
    if not cells[file] or (label is not None and not cells[label]):
        raise InputError(f"{where}: the file or the label is missing")
    return Entry(
        where,
        cells[file],
        None if label is None else _label(cells[label], header[label], where),
        None if split is None else _split(cells[split], header[split], where),
    )


def _label(cell: str, column: str, where: str) -> str:
    first = int(column == "truelabel")  # the NIPS 2017 set's column counts from 1
    if _GROUPED.fullmatch(cell):
        raise InputError(f"{where}: the label {cell!r} may hold a thousands separator; write an index without one")
    if not (whole := re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", cell)):
        return word(cell, where)
    if len(whole[1]) > 18:
        raise InputError(f"{where}: the label is too large for an index")
    if int(whole[1]) < first:
        raise InputError(f"{where}: TrueLabel counts from 1; call the column `label` to count from 0")
    return str(int(whole[1]) - first)


def _split(cell: str, column: str, where: str) -> str:
    if column in _FLAG_COLUMNS and cell.lower() in _FLAGS:
        return _FLAG_COLUMNS[column][_FLAGS[cell.lower()]]
    if column in _FLAG_COLUMNS or not cell:
        raise InputError(f"{where}: the split is missing" + "; expected true or false" * (column in _FLAG_COLUMNS))
    return splits.named(cell) or splits.canonical(word(cell, where))


class Matcher:
    """Finds the image that a row names, by its path's end, with or without the suffix."""

    def __init__(self, files: Sequence[Path], root: Path) -> None:
        """Indexes a set's images.

        Args:
            files: the images, below `root`.
            root: the folder of the tables.
        """
        self._folders = {file: [folded(part) for part in file.relative_to(root).parts[:-1]] for file in files}
        self._folder_names = {name for parts in self._folders.values() for name in parts}
        self._claimed: dict[Path, tuple[str, ...]] = {}
        self._by_ending = defaultdict(list)
        for file, folders in self._folders.items():
            for start in range(len(folders) + 1):
                for name in {folded(file.name), folded(file.stem)}:
                    self._by_ending[(*folders[start:], name)].append(file)
        self._depth = max(map(len, self._folders.values()), default=0)

    def candidates(self, name: str, where: str) -> list[Path]:
        """The images that fit a listed path best.

        Args:
            name: the path, which may be another machine's or a labelling tool's.
            where: the file and line, for an error.
        """
        path = spelled(name, where)
        listed = [folded(part) for part in path.parts[:-1]]
        for form in name_forms(path.name):
            for start in range(max(len(listed) - self._depth, 0), len(listed) + 1):
                if not (found := self._by_ending.get((*listed[start:], folded(form)))):
                    continue
                if start == 0:
                    return [file for file in found if listed and self._folders[file] == listed] or found
                return [file for file in found if self._may_stand_in(file, path.parent, listed[start - 1])]
        return []

    def _may_stand_in(self, file: Path, listed: Path, dropped: str) -> bool:
        """`dog/1.png` is not `cat/1.png` in a set that has a folder `cat`, nor is `test/1.png` `train/1.png`."""
        local = self._folders[file]
        is_known = dropped in self._folder_names and dropped not in local
        return not is_known and not other_split(listed, Path("/", *local))

    def match(self, entry: Entry) -> Path:
        """The one image that a row names.

        Args:
            entry: the row.
        """
        found = self.candidates(entry.name, entry.where)
        if len(found) > 1 and entry.split:
            found = [file for file in found if entry.split in map(splits.named, self._folders[file])] or found
        if len(found) != 1:
            raise InputError(f"{entry.where}: {entry.name!r:.200} matches {some(sorted(found)) or 'no image'}")
        parts = tuple(map(folded, spelled(entry.name, entry.where).parts[:-1]))
        earlier = self._claimed.setdefault(found[0], parts)
        if any(ours != theirs for ours, theirs in zip(reversed(parts), reversed(earlier))):
            raise InputError(f"{entry.where}: {entry.name!r} and a row for another folder would both be {found[0]}")
        return found[0]
