"""Finding images that a label file names by another machine's or another tool's path."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from detattack.data import splits
from detattack.data.files import Finder, folded
from detattack.data.selection import spread
from detattack.data.text import word
from detattack.errors import InputError

MAX_PATH = 4096
"""No system takes a longer path."""
_WITNESSES = 20
"""How many of a folder's listed images are looked for, to tell whether a folder here is that one."""
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""What Label Studio puts before the name of an uploaded file."""


def spelled(value: object, where: str) -> Path:
    """A path out of a file, whichever system or tool wrote it.

    Args:
        value: a path, or the address under which a labelling tool served the file.
        where: the file and line, for an error.
    """
    text = word(value, where).replace("\\", "/")
    if len(text) > MAX_PATH:
        raise InputError(f"{where}: the path is longer than {MAX_PATH} characters")
    if "?d=" in text:  # Label Studio's local storage
        text = "/" + unquote(text.partition("?d=")[2])
    elif address := re.match(r"\w{2,}://([^?#]*)", text):
        text = "/" + unquote(address[1]).lstrip("/")
    return Path(os.path.expanduser(text))


def name_forms(name: str) -> list[str]:
    """What a file may be called here: as listed, without a URL's escapes, and without an upload's prefix.

    Args:
        name: the last part of a listed path.
    """
    plain = name if re.search("%(2f|00)", name, re.IGNORECASE) else unquote(name)
    return list(dict.fromkeys([name, plain, _UPLOAD_PREFIX.sub("", plain)]))


def other_split(listed: Path, local: Path) -> bool:
    """Whether two folders name different splits, so that files of one name in them are different images.

    Args:
        listed: a folder as a label file spells it.
        local: a folder on this machine.
    """
    return len({splits.nearest(listed.parts), splits.nearest(Path(os.path.abspath(local)).parts)} - {None}) > 1


def stand_ins(listed: Path, places: Sequence[Path], finder: Finder, *, forced: bool = False) -> Iterator[Path]:
    """What a listed folder or file may be on this machine, the likeliest first. The last are the places themselves.

    Leading folders are dropped one by one, until what is left of the path exists in one of the places.

    Args:
        listed: as a label file spells it.
        places: the folders that the path may start from.
        finder: remembers the folders that it has listed.
        forced: whether the user named the places, so that they go before an absolute path that exists.
    """

    def existing(paths: Sequence[Path]) -> list[Path]:
        return [found for path in paths if (found := finder.find(path))]

    as_listed = existing([listed]) if listed.is_absolute() or not forced else []
    parts = listed.parts[1:] if listed.is_absolute() else listed.parts
    if listed.is_absolute() and not forced:
        yield from as_listed
    found: list[Path] = []
    for start in range(len(parts)):
        found = existing([place.joinpath(*parts[start:]) for place in places])
        if start or listed.is_absolute():
            found = [path for path in found if not other_split(listed, path)]
        if found:
            break
    bare = [] if found else [place for place in existing(places) if not other_split(listed, place)]
    yield from [*found, *bare, *as_listed] if forced or not parts else [*found, *as_listed, *bare]


def locate(
    listed: Sequence[tuple[str, object]], places: Sequence[Path], *, forced: bool = False
) -> tuple[list[Path], list[str]]:
    """The file for each listed image, and a note if any lies elsewhere than listed.

    All the images of one listed folder are taken from one folder here, and no file stands for two listed paths.

    Args:
        listed: where in a label file each image is named, and the path that stands there.
        places: the folders that the paths may start from.
        forced: whether the user named the places.
    """
    paths, finder = [spelled(value, where) for where, value in listed], Finder()

    def in_folder(folder: Path, name: str) -> Path | None:
        return next(filter(None, (finder.find(folder / form) for form in name_forms(name))), None)

    by_folder = defaultdict(list)
    for (where, _), path in zip(listed, paths):
        if path.name in ("", ".."):
            raise InputError(f"{where}: {str(path)!r} names no file")
        by_folder[path.parent].append((where, path))
    folders, notes = {}, list[str]()
    for parent, members in by_folder.items():
        witnesses = [path.name for _, path in spread(members, _WITNESSES)]
        candidates = stand_ins(parent, places, finder, forced=forced)
        folder = next((f for f in candidates if any(in_folder(f, name) for name in witnesses)), None)
        if folder is None:
            where, path = members[0]
            advice = f" in {places[0]}" if forced else "; give the images' folder as --image-root"
            raise InputError(f"{where}: cannot find the image {str(path)!r}{advice}")
        folders[parent] = folder
        if not notes and folder != parent and not any(folder == place / parent for place in places):
            notes.append(f"The images that are listed in {parent.name or parent}/ were found in {folder.name}/.")
    files = [in_folder(folders[path.parent], path.name) or folders[path.parent] / path.name for path in paths]
    claimed: dict[Path, Path] = {}
    for (where, _), path, file in zip(listed, paths, files):
        if folded(str(first := claimed.setdefault(file, path))) != folded(str(path)):
            raise InputError(f"{where}: {str(path)!r} and {str(first)!r} would both be {file}; correct the paths")
    return files, notes
