"""The division into training, validation and test images that a data set states by its names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from pathlib import Path

from detattack.data.files import entries, folded
from detattack.errors import InputError, some

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_FILLERS = ("dataset", "data", "set", "split", "images", "image", "imgs", "img", "list", "dev", "challenge")
"""Words that say nothing more about a split, as in `train_images` or `test-dev`."""
_RUN_TOGETHER = re.compile(f"({'|'.join(_WORDS)})({'|'.join(_FILLERS)})")
_DEPRESSION = re.compile(r"(\d{1,2})[ _-]?(?:deg|degrees?|°)|(?:dep|depression)[ _-]?(\d{1,2})", re.IGNORECASE)
_STANDARD_DEPRESSIONS = {17: "train", 15: "test"}
"""MSTAR's standard operating conditions."""


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    found = re.findall(r"[^\W\d_]+", spaced.lower())
    return [together[1] if (together := _RUN_TOGETHER.fullmatch(word)) else word for word in found]


def _rest(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _WORDS and word not in _FILLERS]


def mentioned(name: str) -> str | None:
    """The one split that a name mentions among other words, as `VisDrone2019-DET-val` does.

    Args:
        name: a folder's name or a file's stem.
    """
    found = {_WORDS[word] for word in _words(name) if word in _WORDS}
    return "trainval" if found == {"train", "val"} else found.pop() if len(found) == 1 else None


def named(name: str) -> str | None:
    """The split that a name stands for and nothing else, as `Training` and `val2017` do, but not `test_tube`.

    Args:
        name: a folder's name, a file's stem or a table's cell.
    """
    return None if _rest(name) else mentioned(name)


def canonical(split: str) -> str:
    """The one spelling of a split: `TRAINING` is `train`, and `17_DEG` is too. Other names lose their letter case.

    Args:
        split: as the user or the data spells it.
    """
    return _WORDS.get(folded(split)) or of_depression(depression(split)) or folded(split)


def depression(name: str) -> int | None:
    """The radar's angle that a folder such as `17_DEG` is named for.

    Args:
        name: the folder's name.
    """
    found = _DEPRESSION.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def of_depression(degrees: int | None) -> str | None:
    """The split of the MSTAR chips that were taken at an angle.

    Args:
        degrees: the depression angle, if known.
    """
    return None if degrees is None else _STANDARD_DEPRESSIONS.get(degrees, f"{degrees}_deg")


def nearest(folders: Sequence[str]) -> str | None:
    """The split that a path's last two folders name, as in `val/images` and `images/val`.

    Args:
        folders: the parts of the path.
    """
    return next(filter(None, map(named, reversed(folders[-2:]))), None)


def among(siblings: Collection[str]) -> dict[str, str]:
    """Which of the names in one folder stand for splits, and for which.

    `train` beside `bus` and `car` is a class. A longer name, such as `seg_train`, counts only beside its like.

    Args:
        siblings: the names of the folders in one folder, or the stems of its files.
    """
    kinds = defaultdict(set)
    mentions = {name: split for name in siblings if (split := mentioned(name))}
    for name, split in mentions.items():
        kinds[tuple(_rest(name))].add(split)
    found = {name: split for name, split in mentions.items() if named(name) or len(kinds[tuple(_rest(name))]) > 1}
    return {} if [folded(name) for name in found] == ["train"] and len(siblings) > 1 else found


def split_folders(files: Iterable[Path], root: Path) -> dict[Path, str]:
    """Every folder between `root` and the files that stands for a split, with that split.

    Args:
        files: below `root`.
        root: the set's folder.
    """
    children: dict[Path, set[str]] = defaultdict(set)
    for folder in {file.parent for file in files}:
        while folder != root and folder.name not in children[folder.parent]:
            children[folder.parent].add(folder.name)
            folder = folder.parent
    return {parent / name: split for parent, names in children.items() for name, split in among(names).items()}


def of_files(files: Sequence[Path], folders: Container[Path]) -> dict[Path, Path]:
    """For each file that lies in a split's folder, that folder. The outermost one decides.

    Args:
        files: of one set.
        folders: its `split_folders`.
    """
    own = {
        parent: next((above for above in (*reversed(parent.parents), parent) if above in folders), None)
        for parent in {file.parent for file in files}
    }
    return {file: folder for file in files if (folder := own[file.parent])}


def matching(split: str, names: Iterable[str]) -> list[str]:
    """The names that `--split` can mean: its very spelling, or else those that end in it, or else mention it.

    Args:
        split: as the user gave it.
        names: of folders, files or keys.
    """
    names, wanted = list(names), folded(split)
    return (
        [name for name in names if name == split]
        or [name for name in names if folded(name) == wanted]
        or [name for name in names if re.search(f"[ _-]{re.escape(wanted)}$", folded(name))]
        or [name for name in names if mentioned(name) == canonical(split)]
    )


def choose(split: str, names: Iterable[str], where: Path) -> str | None:
    """The one name that `--split` means, or None. It is an error if it can mean several.

    Args:
        split: as the user gave it.
        names: of folders, files or keys.
        where: what holds them, for the error.
    """
    if len(found := matching(split, names)) > 1:
        raise InputError(f"{where}: --split {split} can mean {some(found)}; give one of these as --split")
    return found[0] if found else None


def subfolders(folder: Path) -> list[str]:
    """The names of the folders in a folder.

    Args:
        folder: where to look.
    """
    return [entry.name for entry in entries(folder) if os.path.isdir(entry)]


def taken_note(split: str) -> str:
    """The remark for a split that was taken by default.

    Args:
        split: its name.
    """
    return f"The data's own {split} split was taken; --split chooses another."


class NoSuchSplit(InputError):
    """The data does not state the split that was asked for."""


def not_stated(split: str, stated: Iterable[str], where: Path) -> InputError:
    """The error for a split that the data does not have.

    Args:
        split: as the user gave it.
        stated: the splits that the data has.
        where: the data.
    """
    choices = some(sorted(set(stated)), 10)
    return NoSuchSplit(f"{where}: has no split {split!r}; " + (f"it states {choices}" if choices else "it states none"))
