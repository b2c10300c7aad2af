"""The run folder: who may write in it, and writes that a kill or a full disk cannot leave half done."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock, Timeout

from detattack.data.text import read_json
from detattack.errors import InputError
from detattack.options import flag

FORMAT = 1


def write_atomically(path: Path, chunks: Iterable[bytes], scratch: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with scratch.open("wb") as file:
            file.writelines(chunks)
        os.replace(scratch, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, root: Path, identity: dict[str, Any], rank: int = 0) -> None:
        """`identity` is everything that decides the run's results."""
        self.root, self.state = root, root / "state"
        self._identity = json.loads(json.dumps({"format": FORMAT, **identity}))
        self._manifest = self.state / "run.json"
        self._scratch = self.state / f"rank-{rank}.part"

    def refuse_overlap(self, inputs: Iterable[Path]) -> None:
        root = self.root.resolve()
        for place in {path.resolve() for path in inputs}:
            if root.is_relative_to(place) or place.is_relative_to(root):
                raise InputError(f"--out {self.root} overlaps the input {place}; a run never writes into its input")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, which must be empty or hold this same run. The lock dies with the process."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"--out {self.root} is a file, not a folder")
        if self.root.exists() and not self._manifest.exists():
            strangers = (path for path in self.root.rglob("*") if not path.is_dir() and not path.name.startswith("."))
            if any(path.parent != self.state or path.suffix not in (".lock", ".part") for path in strangers):
                raise InputError(f"--out {self.root} holds files that are not a run; choose a new or empty folder")
        self.state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.state / "run.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"--out {self.root} is in use by another run") from None
        try:
            if self._manifest.exists():
                self._refuse_another_run(read_json(self._manifest))
            yield
        finally:
            lock.release()

    def _refuse_another_run(self, stored: dict[str, Any]) -> None:
        if stored == self._identity:
            return
        if stored.get("format") != FORMAT:
            raise InputError(f"--out {self.root} has format {stored.get('format')}, which this release does not write")
        before, now = stored["settings"], self._identity["settings"]
        changes = [
            f"{flag(key)} was {before.get(key, 'not given')}" for key in before | now if before.get(key) != now.get(key)
        ]
        changes = changes or [f"different {key}" for key, value in self._identity.items() if stored.get(key) != value]
        raise InputError(f"--out {self.root} holds another run ({'; '.join(changes)}); choose a new folder")

    def write(self, relative: str | PurePath, *chunks: bytes, stream: Iterable[bytes] = ()) -> None:
        """The first write binds the folder to this run, so a run that fails before it leaves the folder free."""
        if not self._manifest.exists():
            write_atomically(self._manifest, [json.dumps(self._identity, indent=1).encode()], self._scratch)
        write_atomically(self.root / relative, chunks or stream, self._scratch)

    def read_report(self) -> dict[str, Any]:
        return read_json(self.root / "report.json")

    def write_json(self, relative: str | PurePath, content: Any, indent: int | None = None) -> None:
        self.write(relative, json.dumps(content, indent=indent, allow_nan=False).encode())

    def write_list(self, relative: str | PurePath, groups: Iterable[list]) -> None:
        """One JSON list from many, without holding it all."""

        def chunks() -> Iterator[bytes]:
            yield b"["
            for position, group in enumerate(filter(None, groups)):
                yield (",\n" * bool(position) + json.dumps(group)[1:-1]).encode()
            yield b"]"

        self.write(relative, stream=chunks())


def default_root(name: str, identity: dict[str, Any]) -> Path:
    """The same command finds the same folder again, and another command never does."""
    return Path("runs") / f"{name}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]}"
