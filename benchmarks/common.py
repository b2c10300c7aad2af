"""What the benchmarks share: where the data is, timing, and printing a figure beside its target."""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import detattack

DETECTORS = {
    "yolov5nu": "yolov5nu_visdrone.pt",
    "yolov5n": "yolov5n_visdrone.pt",
    "cascade": "cascade-rcnn_visdrone.pth",
}
NO_CAP = 30_000
"""As many detections as NMS is ever given."""


def arguments(description: str | None, parts: Sequence[str] = (), **extra: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds data/ and weights/")
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name, default in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="detattack-benchmark-") as folder:
        yield Path(folder)


def every(step: int, shared: Path, folder: Path, split: str = "val") -> Path:
    """A VisDrone folder with every `step`-th image by name."""
    source, subset = shared / "data/visdrone" / split, folder / f"{split}-{step}"
    for part in ("images", "annotations"):
        (subset / part).mkdir(parents=True, exist_ok=True)
        for file in sorted((source / part).iterdir())[::step]:
            shutil.copyfile(file, subset / part / file.name)
    return subset


def models(shared: Path, names: Sequence[str], victims: Sequence[str] = ()) -> dict[str, Any]:
    """The options that name the shared detectors."""
    given = {
        key: [shared / "weights" / DETECTORS[name] for name in group]
        for key, group in (("model", names), ("victim", victims))
    }
    return given | ({"config": shared / "weights/cascade-rcnn_visdrone.py"} if "cascade" in (*names, *victims) else {})


def detect(**options: Any) -> dict[str, Any]:
    with scratch() as out:
        return detattack.attack_detector(out=out, quiet=True, **options)


def classify(**options: Any) -> dict[str, Any]:
    with scratch() as out:
        return detattack.attack_classifier(out=out, quiet=True, **options)


def command(*words: object) -> tuple[float, float]:
    """Seconds and peak gigabytes of one `detattack` process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "detattack", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"detattack {words} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best of a few runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:] or times)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def row(*cells: object) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def target(name: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = value <= at_most if at_most is not None else value >= (at_least or 0)
    goal = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    row(name, float(value), goal, "met" if met else "MISSED")
