"""The class and the split that a classification set states for each chip, by its folders, tables, lists or headers."""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detattack.data import phoenix, splits
from detattack.data.files import entries, folded, visible_files
from detattack.data.images import images_among
from detattack.data.label_tables import Entry, Matcher, read_entries
from detattack.data.text import lines
from detattack.errors import InputError, some

_NO_HEADER = "expected a header with a file column (`file`) and a label column (`label`)"
_LIST_FOLDERS = ("meta", "splits", "split", "labels", "lists", "imagesets")


@dataclass
class Layout:
    """What the files below one folder say about themselves."""

    root: Path
    labels: dict[Path, str]
    """Every chip that has a class."""
    raw: dict[Path, phoenix.Header]
    tabled: bool = False
    """Whether the classes come from a CSV file."""
    stated: dict[Path, set[str]] = field(default_factory=dict)
    """The splits of each chip that is in any."""
    incidental: bool = False
    """Whether only headers or file names state the splits, so that the set may well be meant as a whole."""


def label_tables(root: Path) -> dict[Path, list[Entry]]:
    """The CSV files in a folder that give classes or splits, with their rows.

    Args:
        root: the set's folder.
    """
    tables = [file for file in entries(root) if folded(file.suffix) == ".csv" and "submission" not in folded(file.stem)]
    return {table: rows for table in tables if (rows := read_entries(table)) is not None}


def _chip_files(root: Path) -> tuple[list[Path], list[Path], dict[Path, phoenix.Header]]:
    """All files, the chips among them, and the raw chips' headers. MSTAR's discs have a JPEG beside each raw file."""
    present = visible_files(root)
    raw = {file: phoenix.header(file) for file in present if phoenix.is_phoenix(file)}
    previews = {(file.parent, folded(name)) for file in raw for name in (file.stem, file.name)}
    images = [file for file in images_among(present) if (file.parent, folded(file.stem)) not in previews]
    if not images and not raw:
        raise InputError(f"{root}: holds no images or raw MSTAR files")
    return present, sorted([*raw, *images]), raw


def _folder_classes(files: Sequence[Path], root: Path, split_folders: dict[Path, str]) -> dict[Path, str]:
    """A chip's class is its first folder that stands for no split, after those that wrap all the splits."""
    folders = {file.parent for file in files}
    wrapper = Path(os.path.commonpath([folder.parent for folder in split_folders] or [root]))
    if not all(folder.is_relative_to(wrapper) for folder in folders):
        wrapper = root
    classes = {}
    for folder in folders:
        chain = [folder, *folder.parents][: len(folder.parts) - len(wrapper.parts)][::-1]
        names = [above.name for above in chain if above not in split_folders]
        names = names[1:] if len(names) > 1 and folded(names[0]) == "images" else names
        classes[folder] = names[0] if names else wrapper.name if wrapper != root else ""
    return {file: classes[file.parent] for file in files if classes[file.parent]}


def _split_folders(files: Sequence[Path], raw: Container[Path], root: Path) -> tuple[dict[Path, str], dict[Path, str]]:
    """The folders that are named for a split, and those named for a depression angle."""
    folders = {above for parent in {file.parent for file in files} for above in (parent, *parent.parents)}
    below = [folder for folder in folders if folder != root and folder.is_relative_to(root)]
    angles = {folder: split for folder in below if (split := splits.of_depression(splits.depression(folder.name)))}
    named = splits.split_folders(files, root)
    top = [folder for folder in below if folder.parent == root]
    if len(top) > 1 and len(lone := [folder for folder in top if splits.named(folder.name)]) == 1:
        # Beside other names, `train` or `valid` is a class if it holds images itself, or splits of its own.
        named.pop(lone[0], None)
        if not named and not any(file.parent == lone[0] and file not in raw for file in files):
            named[lone[0]] = str(splits.named(lone[0].name))
    for folder in below:  # an archive unpacks to seg_train/seg_train/<class>
        split = splits.mentioned(folder.name)
        if split and folder.name == folder.parent.name and not any(file.parent == folder for file in files):
            named[folder] = split
    return named, angles


def _use_tables(layout: Layout, tables: dict[Path, list[Entry]], files: Sequence[Path]) -> None:
    matcher, labels, stated = Matcher(files, layout.root), dict[Path, str](), dict[Path, set[str]]()
    for table, rows in tables.items():
        own = splits.mentioned(table.stem)
        for entry in (row._replace(split=row.split or own) for row in rows):
            file = matcher.match(entry)
            if entry.label and labels.setdefault(file, entry.label) != entry.label:
                raise InputError(f"{entry.where}: {entry.name!r} has another label on an earlier line")
            if entry.split:
                stated.setdefault(file, set()).add(entry.split)
    listed = {*labels, *stated}
    folders = {file.parent for file in listed}
    if missing := [file for file in files if file not in listed and (file.parent in folders or not listed)]:
        # The tables of a set's splits may share one folder of images.
        beside = [file.stem for file in entries(layout.root) if folded(file.suffix) == ".csv"]
        if not listed or not all(table.stem in splits.among(beside) for table in tables) or len(beside) < 2:
            raise InputError(f"{some(tables)}: has no row for {some(missing)}")
    if labels:
        layout.labels, layout.tabled = labels, True
    layout.stated = stated


def _tables_to_use(layout: Layout, files: Sequence[Path]) -> dict[Path, list[Entry]]:
    """A folder's CSV files count if they state splits, or if its chips have no class folders."""
    flat = len({file.parent for file in files}) == 1 or len(layout.labels) < len(files)
    if not flat and len(set(layout.labels.values())) > 1:
        try:
            tables = label_tables(layout.root)
        except InputError:  # a file that the class folders do not need, unless it is about splits
            if any(splits.mentioned(f.stem) or "split" in f.stem for f in entries(layout.root) if f.suffix == ".csv"):
                raise
            return {}
        tables = {t: rows for t, rows in tables.items() if splits.named(t.stem) or any(row.split for row in rows)}
        return {table: [row._replace(label=None) for row in rows] for table, rows in tables.items()}
    tables = label_tables(layout.root)
    unread = [file for file in entries(layout.root) if folded(file.suffix) == ".csv"]
    if unread and not tables and len(layout.raw) < len(files):
        raise InputError(f"{unread[0]}, line 1: {_NO_HEADER}")
    labelling = [table.stem for table, rows in tables.items() if any(row.label for row in rows)]
    if len(labelling) > 1 and len(splits.among(labelling)) < len(labelling):
        raise InputError(f"{layout.root}: holds several CSV files ({some(tables)}); give the labels' file as --data")
    return tables


def _by_lists(present: Sequence[Path], files: Sequence[Path], root: Path) -> dict[Path, set[str]]:
    """Lists such as train.txt and meta/test.txt: a chip on each line, perhaps with a number after it."""
    texts = [file for file in present if folded(file.suffix) == ".txt" and splits.named(file.stem)]
    lists = [file for file in texts if file.parent == root or folded(file.parent.name) in _LIST_FOLDERS]
    stated: dict[Path, set[str]] = {}
    matcher = Matcher(files if lists else [], root)
    folds = len({splits.named(path.stem) for path in lists}) < len(lists)  # test1.txt and train2.txt share chips
    for path in lists:
        split = splits.canonical(path.stem) if folds else str(splits.named(path.stem))
        if not (listed := list(lines(path))):
            raise InputError(f"{path}: lists no chips")
        for where, line in listed:
            name = line if matcher.candidates(line, where) else line.rsplit(None, 1)[0]
            stated.setdefault(matcher.match(Entry(where, name, None, split)), set()).add(split)
    return stated


def read_layout(root: Path, table: Path | None) -> Layout:
    """Reads a set's classes and splits, without decoding an image.

    Args:
        root: the set's folder.
        table: its label CSV, if the user named one.
    """
    present, files, raw = _chip_files(root)
    named, angles = _split_folders(files, raw, root)
    own = _folder_classes(files, root, named | angles) | {file: header.target for file, header in raw.items()}
    layout = Layout(root, own, raw)
    if table and (rows := read_entries(table)) is None:
        raise InputError(f"{table}, line 1: {_NO_HEADER}")
    if tables := {table: rows or []} if table else _tables_to_use(layout, files):
        _use_tables(layout, tables, files)
    if not layout.tabled and (classless := [file for file in files if file not in layout.labels]):
        raise InputError(
            f"{classless[0]}: has no class; put it in a class folder, or add a CSV with file and label columns"
            + ", or give --split if each split has its own CSV" * bool(named)
        )
    files = list(layout.labels)

    def by_folder(folders: dict[Path, str]) -> dict[Path, set[str]]:
        return {file: {folders[folder]} for file, folder in splits.of_files(files, folders).items()}

    def standard(stated: dict[Path, set[str]]) -> dict[Path, set[str]]:
        return stated if any({"train", "test"} & own for own in stated.values()) else {}

    name = Path(os.path.abspath(root)).name
    whole = splits.named(name) or splits.of_depression(splits.depression(name))
    layout.stated = (
        layout.stated
        or by_folder(named)
        or _by_lists(present, files, root)
        or standard(by_folder(angles))
        or {file: {whole} for file in files if whole}
    )
    if not layout.stated:
        by_angle = {file: {split} for file in raw if (split := splits.of_depression(raw[file].depression))}
        by_name = {file: {split} for file in files if (split := splits.mentioned(file.stem))}
        divided = len(by_name) == len(files) and len(set().union(*by_name.values())) > 1
        layout.stated, layout.incidental = by_name if divided else standard(by_angle), True
    return layout
