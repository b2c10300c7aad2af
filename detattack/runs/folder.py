"""The run folder: who may write in it, and writes that a kill or a full disk cannot leave half done."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock, Timeout

from detattack.data.text import read_json
from detattack.errors import InputError, flag

FORMAT = 1
"""Of run folders."""


class OtherRun(InputError):
    """The folder holds the work of another run."""


def write_atomically(path: Path, chunks: Iterable[bytes], scratch: Path) -> None:
    """Write `chunks` to `scratch`, and move that to `path`. A link at either is replaced, and never written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        scratch.unlink(missing_ok=True)
        with scratch.open("xb") as file:
            file.writelines(chunks)
        os.replace(scratch, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


class RunFolder:
    """A folder that holds one run.

    Args:
        root: the folder. It need not exist.
        identity: what `state/run.json` holds, or will.
        rank: this process's number among those that share the run.
    """

    def __init__(self, root: Path, identity: dict[str, Any], rank: int = 0) -> None:
        self.root = Path(os.path.abspath(root))
        self.state, self._rank = self.root / "state", rank
        self._identity = json.loads(json.dumps(identity, default=repr))
        self._manifest = self.state / "run.json"
        self._scratch = self.state / f"rank-{rank}.part"

    def refuse_overlap(self, named: Iterable[str | Path | None], images: set[Path]) -> None:
        """Refuse a folder that lies in an input, or holds one, also by way of links.

        Args:
            named: the files and folders that the user named, with None for an option that was left out.
            images: the image files. Their folders count as inputs.
        """
        root, inputs = self.root.resolve(), {Path(path) for path in named if path}
        inputs |= {image.parent for image in images} | set(filter(Path.is_symlink, images))
        for place in {path.resolve() for path in inputs}:
            if root.is_relative_to(place) or place.is_relative_to(root):
                raise InputError(f"--out {self.root} overlaps the input {place}; a run never writes into its input")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold this rank's place in the folder, which must be empty or hold this run. A kill frees it."""
        self._refuse_strangers()
        self.state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.state / (f"rank-{self._rank}.lock" if self._rank else "run.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"--out {self.root} is in use by another run") from None
        try:
            self._refuse_another_run()
            yield
        finally:
            lock.release()

    def turn(self, name: str) -> FileLock:
        """A lock that the ranks of a run wait for, so that one at a time does the piece of work called `name`."""
        return FileLock(self.state / f"{name}.lock")

    def _refuse_strangers(self) -> None:
        if os.path.lexists(self.root) and not self.root.is_dir():
            raise InputError(f"--out {self.root} is a file, not a folder")
        for parent, folders, files in os.walk(self.root):
            if links := [name for name in folders if Path(parent, name).is_symlink()]:
                raise InputError(
                    f"--out {self.root} holds a link to another folder ({Path(parent, links[0])}), and a run never "
                    "writes through one; choose a new or empty folder"
                )
            ours = (".lock", ".part") if Path(parent) == self.state else ()
            if any(not name.startswith(".") and not name.endswith(ours) for name in files) and not self.is_bound():
                raise InputError(f"--out {self.root} holds files that are not a run; choose a new or empty folder")

    def _refuse_another_run(self) -> None:
        if not self.is_bound() or (stored := read_json(self._manifest)) == self._identity:
            return
        if not isinstance(stored, dict) or not isinstance(stored.get("settings"), dict):
            raise OtherRun(f"{self._manifest}: is damaged, or is not a run's; choose a new --out")
        if stored.get("format") != self._identity["format"]:
            raise OtherRun(f"--out {self.root} has format {stored.get('format')}, which this release does not write")
        before, now = stored["settings"], self._identity["settings"]
        changes = [
            f"{flag(key)} was {before.get(key, 'not given')}" for key in before | now if before.get(key) != now.get(key)
        ]
        changes = changes or [f"different {key}" for key, value in self._identity.items() if stored.get(key) != value]
        raise OtherRun(f"--out {self.root} holds another run ({'; '.join(changes)}); choose a new folder")

    def is_bound(self) -> bool:
        """Whether a run has written here."""
        return self._manifest.exists()

    def has_batches(self) -> bool:
        """Whether any work on images is stored here."""
        return any(self.state.glob("batch-*.safetensors"))

    def bind(self) -> None:
        """Make the folder this run's. The first write does so; a run that fails before it leaves it free."""
        with self.turn("binding"):
            self._refuse_another_run()
            if not self.is_bound():
                write_atomically(self._manifest, [json.dumps(self._identity, indent=1).encode()], self._scratch)

    def write(self, relative: str | PurePath, content: bytes | Iterable[bytes]) -> None:
        """Write a file, whole or not at all."""
        if not self.is_bound():
            self.bind()
        write_atomically(self.root / relative, [content] if isinstance(content, bytes) else content, self._scratch)

    def write_json(self, relative: str | PurePath, content: Any, indent: int | None = None) -> None:
        """Write `content` as a JSON file."""
        self.write(relative, json.dumps(content, indent=indent, allow_nan=False).encode())

    def write_list(self, relative: str | PurePath, groups: Iterable[list]) -> None:
        """Write one JSON list from many, without holding it all."""

        def chunks() -> Iterator[bytes]:
            yield b"["
            for position, group in enumerate(filter(None, groups)):
                yield (",\n" * bool(position) + json.dumps(group)[1:-1]).encode()
            yield b"]"

        self.write(relative, chunks())


def default_roots(name: str, identity: dict[str, Any]) -> Iterator[Path]:
    """The folders that a run tries in turn when it has no --out. Later ones serve a changed model or attack."""
    first = f"{name}-{hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()[:8]}"
    return (Path("runs") / (first if number == 1 else f"{first}-{number}") for number in count(1))
