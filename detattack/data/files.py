"""Listing and naming the files of a data set, whatever links lie among them."""

import os
import unicodedata
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence
from functools import cache
from pathlib import Path

from detattack.data.text import reading

_LITTER = ("__MACOSX", "@eaDir")


def folded(name: str) -> str:
    """A file name as Windows and macOS compare it.

    Args:
        name: a file name or path.
    """
    return unicodedata.normalize("NFC", name).casefold()


def entries(folder: Path) -> list[Path]:
    """What a folder holds, by name, without what operating systems and editors leave behind.

    Args:
        folder: where this is no folder, it holds nothing.
    """
    with reading(folder):
        names = os.listdir(folder) if os.path.isdir(folder) else []
    return [folder / name for name in sorted(names) if not name.startswith(".") and name not in _LITTER]


def visible_files(folder: Path) -> list[Path]:
    """Everything below a folder that is no folder itself, by name. Run folders are passed over.

    Links are followed, and each folder is entered once: by its own path where that lies below `folder`.

    Args:
        folder: where to start.
    """
    found, entered, waiting = [], set(), deque([folder])
    while waiting:
        current = waiting.popleft()
        real = Path(os.path.realpath(current))
        if real in entered:
            continue
        entered |= {real, *real.parents} if current == folder else {real}
        for entry in entries(current):
            if not os.path.isdir(entry):
                found.append(entry)
            elif os.path.exists(entry / "state" / "run.json"):
                continue  # attacked images are never taken for data
            elif not entry.is_symlink():
                waiting.appendleft(entry)
            elif not real.is_relative_to(os.path.realpath(entry)):
                waiting.append(entry)
    return sorted(found)


def real_paths(paths: Iterable[Path]) -> dict[Path, str]:
    """Where each path leads, with every link followed.

    Args:
        paths: files, which need not exist.
    """
    real_folder = cache(os.path.realpath)
    return {
        path: os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(path.parent), path.name)
        for path in paths
    }


def once(paths: Sequence[Path], preferred: Container[Path] = ()) -> list[Path]:
    """One path for each file, in the order given. A file's own path goes before a link to it.

    Args:
        paths: several of which may lead to one file.
        preferred: paths that go before all others, such as those with labels beside them.
    """
    real, kept = real_paths(paths), dict[str, Path]()
    for path in sorted(real, key=lambda path: (path not in preferred, os.path.islink(path))):
        kept.setdefault(real[path], path)
    return [path for path in real if kept[real[path]] is path]


def name_files(paths: Sequence[Path], root: Path | None = None) -> dict[str, int]:
    """Each file's name and its position in `paths`, in order of name.

    A name is the file's path below `root`. It keeps its suffix only where two files would otherwise share a name.

    Args:
        paths: the files.
        root: by default their common folder.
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
    return names


class Finder:
    """Finds paths as Windows and macOS would, whatever their letter case or Unicode form."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, path: Path) -> Path | None:
        """The path as the disk spells it, or None. A broken link is found, so that it is named and not passed over.

        Args:
            path: as a label file or a convention spells it.
        """
        missing = []
        while not os.path.lexists(path) and path != path.parent:
            missing.append(folded(path.name))
            path = path.parent
        for name in reversed(missing):
            if path not in self._listings:
                listable = os.access(path, os.R_OK)
                self._listings[path] = {folded(entry.name): entry for entry in entries(path)} if listable else {}
            if name not in self._listings[path]:
                return None
            path = self._listings[path][name]
        return path
