"""Every option, once: the command line, YAML files and Python all arrive here. Imports nothing heavy."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from detattack.errors import InputError, unknown

Parser = Callable[[Any], Any]


def fraction(value: Any) -> float:
    """A number that is not negative, as 0.03 or 8/255."""
    top, slash, bottom = str(float(value) if hasattr(value, "__float__") else value).partition("/")
    try:
        result = float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("is not a number such as 0.03 or 8/255") from None
    if not 0 <= result < math.inf:
        raise ValueError("must be finite and not negative")
    return result


def share(value: Any) -> float:
    if (result := fraction(value)) > 1:
        raise ValueError("must be a fraction between 0 and 1")
    return result


def whole(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\d+", str(value).strip()) or not least <= int(value) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}")
        return int(value)

    return parse


def one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return str(value).lower()

    return parse


def switch(value: Any) -> bool:
    return one_of("true", "yes", "on", "false", "no", "off")(value) in ("true", "yes", "on")


def path(value: Any) -> Path:
    return Path(value).expanduser()


def file_or_object(value: Any) -> Any:
    return str(path(value)) if isinstance(value, str | Path) else value


@dataclass(frozen=True)
class Several:
    """An option that may repeat or be a list; with `commas`, also `a,b`."""

    parse: Parser
    commas: bool = True

    def __call__(self, value: Any) -> tuple:
        parts = []
        for entry in value if isinstance(value, list | tuple) else [value]:
            parts += [part.strip() for part in entry.split(",")] if self.commas and isinstance(entry, str) else [entry]
        parsed = [self.parse(part) for part in parts]
        return tuple(dict.fromkeys(parsed) if self.commas else parsed)


def _option(default: Any, parse: Parser, commands: str, text: str) -> Any:
    return field(default=default, metadata={"parse": parse, "commands": commands.split(), "help": text})


# A command is `det`, `cls`, `eval`, `train-cls` or `demo`; `hook` stands for the hooks and `perturb`.
_RUNS = "det cls eval"
_ATTACKS = "det cls demo hook"
_SOURCES = Several(file_or_object, commas=False)


@dataclass(frozen=True, kw_only=True)
class Options:
    """None or empty means the default of the attack, model or data."""

    model: tuple[Any, ...] = _option((), _SOURCES, _RUNS, "a checkpoint or a name to download; repeat for an ensemble")
    config: tuple[Path, ...] = _option(
        (), Several(path, commas=False), "det eval", "an mmdet config, one for each .pth file, in order"
    )
    model_code: Path | None = _option(None, path, "det eval", "the source folder of a YOLOv5 fork; its code is run")
    victim: tuple[Any, ...] = _option((), _SOURCES, "det cls", "score on this model instead of --model; may repeat")
    surrogates: tuple[str, ...] = _option(
        ("ensemble",),
        Several(one_of("ensemble", "each", "leave-one-out")),
        "det cls",
        "how to use several models: ensemble (default), each, leave-one-out",
    )
    data: Path | None = _option(
        None, path, f"{_RUNS} train-cls", "the data set: a folder, COCO .json, data.yaml or label .csv"
    )
    split: str | None = _option(None, str, f"{_RUNS} train-cls", "a data.yaml's entry (default val), or a subfolder")
    image_root: Path | None = _option(None, path, "det eval", "where a COCO file's or data.yaml's image paths start")
    images: Path | None = _option(None, path, "eval", "the images/ folder of a finished run")
    limit: int | None = _option(None, whole(1), f"{_RUNS} demo", "only the first N images by name")
    per_class: int | None = _option(None, whole(1), "cls eval train-cls", "only N chips of each class, evenly spread")
    out: Path | None = _option(
        None, path, f"{_RUNS} demo train-cls", "where to write (default: a new name under runs/)"
    )

    attack: tuple[str, ...] = _option(
        (),
        Several(lambda name: str(name).lower()),
        _ATTACKS,
        "see `detattack list`; parts combine with +, and a,b runs both",
    )
    eps: tuple[float, ...] = _option(
        (), Several(fraction), _ATTACKS, "the budget as a fraction of full scale, 8/255 or 0.03; a,b runs both"
    )
    norm: str = _option("linf", one_of("linf", "l2"), _ATTACKS, "linf (default) or l2")
    steps: int | None = _option(None, whole(1), _ATTACKS, "gradient steps (default 10; training steps for a generator)")
    step_size: float | None = _option(
        None, fraction, "det cls hook", "a constant step, in place of the attack's schedule"
    )
    target: str | None = _option(None, str, _ATTACKS, "a class, most-likely or least-likely; for classifiers also all")
    classes: tuple[str, ...] = _option((), Several(str), "det eval hook", "attack only these classes")
    loss: tuple[str, ...] = _option(
        (),
        Several(one_of("box", "objectness", "class")),
        "det hook",
        "use only these native loss parts: box, objectness, class",
    )
    ground_truth: bool = _option(False, switch, "det hook", "aim at the labels, not at the model's clean detections")
    queries: int | None = _option(None, whole(1), "cls", "the query budget of a black-box attack (default 2000)")
    energy: float | None = _option(
        None, fraction, "cls", "interference: the cap, as a share of the chip's energy (default 0.25)"
    )
    pixels: int | None = _option(
        None, whole(1), "det cls", "the most pixels that a sparse attack may change (default 2%)"
    )
    fit_data: Path | None = _option(
        None, path, "det cls", "images to fit a generator or universal perturbation on (default --data)"
    )
    defence: tuple[Any, ...] = _option(
        (),
        Several(lambda value: value),
        _RUNS,
        "see `detattack list`; chain with +; or your own module as file.py:name",
    )

    conf: float = _option(0.25, share, "det eval hook", "the confidence for targets and ASR (default 0.25)")
    imgsz: int | None = _option(
        None, whole(8, 8192), f"{_RUNS} train-cls hook", "a YOLO's long side, or the chips' centre crop (default 128)"
    )
    iou: float | None = _option(None, share, "det eval hook", "the NMS threshold (default 0.7; mmdet: the config's)")
    max_det: int | None = _option(
        None, whole(1, 30_000), "det eval hook", "detections for each image (default 500; mmdet: the config's)"
    )
    multi_label: bool = _option(
        False, switch, "det eval hook", "let one YOLO box have several classes, as ultralytics' val does"
    )
    protocol: str = _option(
        "coco", one_of("coco", "visdrone"), "det eval", "how AP is computed: coco (default) or visdrone"
    )
    fail_under: float | None = _option(
        None, share, _RUNS, "exit with status 1 if an attacked AP50 or accuracy is below this"
    )

    arch: str = _option(
        "aconvnet", lambda name: str(name).lower(), "train-cls", "see `detattack list` (default aconvnet)"
    )
    epochs: int | None = _option(None, whole(1), "train-cls", "default 25 to 100, by architecture")

    seed: int = _option(0, whole(0), f"{_RUNS} train-cls demo hook", "default 0")
    device: str | None = _option(
        None, str, f"{_RUNS} train-cls demo hook", "cpu, cuda or cuda:N (default: CUDA when present)"
    )
    precision: str = _option(
        "auto",
        one_of("auto", "float32", "bfloat16"),
        "det hook",
        "of the gradients: auto (default), float32 or bfloat16",
    )
    batch: int | None = _option(None, whole(1), f"{_RUNS} train-cls", "images at a time (default: by their size)")
    threads: int | None = _option(None, whole(1, 4096), f"{_RUNS} train-cls hook", "torch's CPU threads")
    quiet: bool = _option(False, switch, f"{_RUNS} train-cls demo", "no progress bar")

    @classmethod
    def of(cls, command: str, given: Mapping[str, Any]) -> "Options":
        """Check and convert what the user gave, typed or as text."""
        known = {option.name: option for option in fields(cls) if command in option.metadata["commands"]}
        parsed = {}
        for key, value in given.items():
            name = key.replace("-", "_").replace("defense", "defence")
            if name not in known:
                raise unknown("option", key, known)
            if isinstance(value, str) and not value.strip():
                raise InputError(f"{flag(name)} has no value")
            if value is not None:
                try:
                    parsed[name] = known[name].metadata["parse"](value)
                except (TypeError, ValueError) as error:
                    raise InputError(f"{flag(name)} {_shown(value)} {error}") from error
        options = cls(**parsed)
        options._check_budget()
        return options

    def _check_budget(self) -> None:
        if self.norm != "linf":
            return
        for name, value in [*(("eps", eps) for eps in self.eps), ("step_size", self.step_size or 0)]:
            if value >= 1:
                raise InputError(f"{flag(name)} {value:g} is not a fraction of full scale: did you mean {value:g}/255?")
        for eps in self.eps:
            if 0 < eps * 255 < 1 - 1e-4:
                raise InputError(
                    f"--eps {eps:g} is under one grey level, which a saved image cannot hold; the least is 1/255"
                )

    def require(self, *names: str) -> None:
        if missing := [flag(name) for name in names if not getattr(self, name)]:
            raise InputError(f"{' and '.join(missing)} must be given")

    def refuse_unread(self, read: Iterable[str]) -> None:
        """An option that no chosen attack reads is a mistake, and is not passed over."""
        for name in sorted(ATTACK_SETTINGS - set(read)):
            if getattr(self, name) not in (None, (), False):
                raise InputError(f"{flag(name)} has no effect on {', '.join(self.attack) or 'the default attack'}")


FILE_OPTIONS = {"model", "victim", "config", "model_code", "data", "image_root", "images", "fit_data", "defence"}
ATTACK_SETTINGS = {"steps", "step_size", "target", "loss", "ground_truth", "queries", "energy", "pixels", "fit_data"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
