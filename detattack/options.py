"""Every option, once: the command line, YAML files and Python all arrive here. Only the entry points read them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from detattack import parsers
from detattack.errors import InputError, flag, unknown
from detattack.parsers import Parser, Several, fraction, one_of, path, share, switch, whole
from detattack.settings import USUAL_CONFIDENCE, Model

MODEL_SETTINGS = tuple(setting.name for setting in fields(Model) if setting.name not in ("source", "name"))
"""The options that each model may also have for itself."""


def _option(default: Any, parse: Parser, commands: str, text: str) -> Any:
    return field(default=default, metadata={"parse": parse, "commands": commands.split(), "help": text})


def _model(value: Any) -> Model:
    """A `Model`, a mapping of its fields, or the source of one. Its settings are read as the options are."""
    given = dict(
        vars(value) if isinstance(value, Model) else value if isinstance(value, Mapping) else {"source": value}
    )
    if isinstance(value, Mapping) and "source" not in given:
        raise InputError("a model that is given as a mapping needs a `source`; a state dict is not a model")
    source, name, own = given.pop("source"), given.pop("name", None), {}
    for key, setting in given.items():
        if (known := str(key).replace("-", "_")) not in MODEL_SETTINGS:
            raise unknown("model setting", str(key), ["source", "name", *MODEL_SETTINGS])
        if setting is not None:
            own[known] = _parsed(known, path if known == "config" else _FIELDS[known].metadata["parse"], setting)
    source = str(path(source)) if isinstance(source, os.PathLike) else source
    return Model(os.path.expanduser(source) if isinstance(source, str) else source, name=name and str(name), **own)


def _is_model_with_processor(value: Any) -> bool:
    """A transformers model and its image processor are one model, and not an ensemble."""
    return isinstance(value, tuple | list) and len(value) == 2 and hasattr(value[1], "post_process_object_detection")


def _parsed(name: str, parse: Parser, value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise InputError(f"{flag(name)} has no value")
    try:
        return parse(value)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        shown = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        raise InputError(f"{flag(name)} {shown:.80} {error}") from error


# Where an option applies. Besides the commands, there are `attacker`, AttackHook (`hook`) and `training`.
_RUNS = "det cls eval audit"
_IN_MEMORY = "attacker hook training"
_ATTACKS = f"det cls demo {_IN_MEMORY}"
_DETECTOR_ATTACKS = f"det {_IN_MEMORY}"
_DETECTORS = "det eval audit attacker"
_MODELS = Several(_model, commas=False, is_one=_is_model_with_processor)
_NORM = one_of("linf", "l2", "rms", spellings={"inf": "linf", "l_inf": "linf", "2": "l2", "2.0": "l2"})
_PRECISION = one_of(
    "auto",
    "float32",
    "bfloat16",
    spellings={"torch.float32": "float32", "fp32": "float32", "torch.bfloat16": "bfloat16", "bf16": "bfloat16"},
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of one call, checked and typed. None or empty means the default of the attack, model or data."""

    model: tuple[Model, ...] = _option(
        (),
        _MODELS,
        f"{_RUNS} attacker harden",
        "a checkpoint, a name to download, or FILE.py:NAME; repeat for an ensemble",
    )
    config: tuple[Path, ...] = _option(
        (),
        Several(path, commas=False),
        f"{_DETECTORS} harden",
        "an mmdet config, which is run; one for each .pth file, in order",
    )
    model_code: Path | None = _option(
        None, path, f"{_DETECTORS} harden", "the source folder of a YOLO fork; its code is run"
    )
    victim: tuple[Model, ...] = _option((), _MODELS, "det cls", "score on this model instead of --model; may repeat")
    surrogates: tuple[str, ...] = _option(
        ("ensemble",),
        Several(one_of("ensemble", "each", "leave-one-out")),
        "det cls",
        "how to use several models: ensemble (default), each, leave-one-out",
    )
    data: Path | None = _option(
        None, path, f"{_RUNS} train-cls harden", "the data set: a folder, COCO .json, data.yaml, video or label .csv"
    )
    split: str | None = _option(
        None, str, f"{_RUNS} train-cls harden", "the part of the data to use, such as val or test; for chips also all"
    )
    image_root: Path | None = _option(
        None, path, "det eval audit harden", "where a COCO file's or data.yaml's image paths start"
    )
    images: Path | None = _option(None, path, "eval", "the images/ folder of a finished run")
    limit: int | None = _option(
        None, whole(1), f"{_RUNS} demo harden", "only the first N images by name; chips are taken from every class"
    )
    sample: int | None = _option(None, whole(1), f"{_RUNS} harden", "only N images, drawn by --seed")
    per_class: int | None = _option(
        None, whole(1), "cls eval audit train-cls", "only N chips of each class, evenly spread"
    )
    every: int | None = _option(None, whole(1), "det eval audit", "every Nth frame of a video")
    full_scale: float | None = _option(
        None, parsers.positive, f"{_RUNS} train-cls harden", "the value that means white in 16-bit or float images"
    )
    class_map: tuple[tuple[str, str], ...] = _option(
        (), parsers.class_pairs, f"{_RUNS} harden", "MODEL_CLASS=DATA_CLASS,... for classes whose names differ"
    )
    out: Path | None = _option(
        None,
        path,
        f"{_RUNS} demo train-cls harden hook",
        "where to write (default: a new name under runs/; a hook: nowhere)",
    )

    attack: tuple[str, ...] = _option(
        (),
        Several(parsers.lower_case),
        f"{_ATTACKS} harden",
        "see `detattack list`; parts combine with +, and a,b runs both",
    )
    eps: tuple[float, ...] = _option(
        (),
        Several(fraction),
        f"{_ATTACKS} harden",
        "the budget as a fraction of full scale, 8/255 or 0.03; a,b runs both",
    )
    norm: str = _option("linf", _NORM, _ATTACKS, "linf (default), l2, or rms, which goes below one grey level")
    steps: int | None = _option(
        None,
        whole(1),
        f"{_ATTACKS} harden",
        "gradient steps (default: the attack's own; training steps for a generator)",
    )
    step_size: float | None = _option(
        None, fraction, f"cls {_DETECTOR_ATTACKS}", "a constant step, in place of the attack's schedule"
    )
    target: str | None = _option(
        None, parsers.text, _ATTACKS, "a class, most-likely or least-likely; for classifiers also all"
    )
    classes: tuple[str, ...] = _option(
        (), Several(parsers.text), f"eval {_DETECTOR_ATTACKS}", "attack only these classes"
    )
    loss: tuple[str, ...] = _option(
        (),
        Several(one_of("box", "objectness", "class")),
        _DETECTOR_ATTACKS,
        "use only these native loss parts: box, objectness, class",
    )
    ground_truth: bool = _option(
        False, switch, "det hook training", "aim at the labels, not at the model's clean detections"
    )
    masks: str | Path | None = _option(
        None,
        parsers.mask_source,
        _DETECTOR_ATTACKS,
        "where pixels may change: objects, background, or a folder with a mask for each image",
    )
    queries: int | None = _option(None, whole(1), "cls", "the query budget of a black-box attack (default 2000)")
    energy: float | None = _option(
        None, fraction, "cls", "interference: the cap, as a share of the chip's energy (default 0.25)"
    )
    pixels: int | None = _option(
        None, whole(1), f"cls {_DETECTOR_ATTACKS}", "the most pixels that a sparse attack may change (default 2%)"
    )
    severity: tuple[int, ...] = _option(
        (), Several(whole(1, 5)), f"cls audit {_DETECTOR_ATTACKS}", "of a corruption, 1 to 5 (default 3); a,b runs both"
    )
    fit_data: Path | None = _option(
        None, path, "det cls", "other images, to fit a generator or universal perturbation on"
    )
    defence: tuple[Any, ...] = _option(
        (),
        Several(lambda value: value),
        f"{_RUNS} {_IN_MEMORY}",
        "see `detattack list`; jpeg:50 has a setting; chain with +; or your own as FILE.py:NAME, which is run",
    )

    conf: float = _option(
        USUAL_CONFIDENCE, share, f"eval audit {_DETECTOR_ATTACKS}", "the confidence for targets and ASR (default 0.25)"
    )
    imgsz: int | None = _option(
        None,
        whole(8, 8192),
        f"{_RUNS} train-cls attacker harden",
        "a YOLO's long side (default: its training size), or the chips' centre crop (default 128)",
    )
    iou: float | None = _option(None, share, _DETECTORS, "the NMS threshold (default 0.7, or the model's own)")
    max_det: int | None = _option(
        None, whole(1, 30_000), _DETECTORS, "detections for each image (default 500, or the model's own)"
    )
    multi_label: bool = _option(False, switch, _DETECTORS, "let one YOLO box have several classes")
    like_val: bool = _option(False, switch, _DETECTORS, "predict as ultralytics' val does, not as its predict does")
    head: str | None = _option(
        None,
        one_of("one-to-many", "one-to-one", spellings={"nms": "one-to-many", "nms-free": "one-to-one"}),
        _DETECTORS,
        "of YOLOv10 and YOLO26: one-to-many (with NMS) or one-to-one (NMS-free)",
    )
    tile: int | None = _option(
        None, whole(32, 8192), _DETECTORS, "predict on tiles of this side and on the whole frame, as SAHI does"
    )
    tile_overlap: float | None = _option(None, share, _DETECTORS, "the share by which tiles overlap (default 0.2)")
    protocol: str = _option(
        "coco", one_of("coco", "visdrone"), "det eval audit", "how AP is computed: coco (default) or visdrone"
    )
    fail_under: float | None = _option(
        None, share, _RUNS, "fail (status 1, or GateFailed) if an attacked AP50 or accuracy is below this"
    )
    min_breaking_point: float | None = _option(
        None, share, "audit", "fail likewise if a model's breaking point is below this RMS, such as 0.2/255"
    )
    audit: bool = _option(False, switch, "demo", "audit the detector, in the place of one attack")
    keep_all: bool = _option(
        False, switch, "audit", "keep every attacked image, not only those round the breaking point"
    )

    arch: str = _option("aconvnet", parsers.lower_case, "train-cls", "see `detattack list` (default aconvnet)")
    epochs: int | None = _option(
        None, whole(1), "train-cls harden", "default 10 to 50, by architecture, and more for a small set"
    )

    val: Path | None = _option(
        None, path, "harden", "other labelled images, to choose the epoch and to audit on (default: from --data)"
    )
    val_split: str | None = _option(None, str, "harden", "the part of --val to use (default val)")
    val_image_root: Path | None = _option(None, path, "harden", "as --image-root, for --val")
    val_sample: int = _option(
        16, whole(1), "harden", "N images of --val are audited, and up to 2N others choose the epoch (default 16)"
    )
    lr: float = _option(1e-4, parsers.positive, "harden", "the first learning rate (default 0.0001)")
    ratio: float = _option(
        2 / 3, fraction, "harden", "the share of the views that are attacked; less keeps more clean AP50 (default 2/3)"
    )
    distil: float = _option(
        4.0, fraction, "harden", "the weight of following the original's features; 0 turns it off (default 4)"
    )

    seed: int = _option(0, whole(0), f"{_ATTACKS} eval audit train-cls harden", "decides every random draw (default 0)")
    device: str | None = _option(
        None,
        parsers.text,
        f"{_RUNS} train-cls demo attacker harden",
        "cpu, cuda or cuda:N (default: CUDA when present)",
    )
    precision: str | None = _option(
        None, _PRECISION, f"cls audit {_DETECTOR_ATTACKS}", "of the gradients: auto (default), float32 or bfloat16"
    )
    batch: int | None = _option(
        None, whole(1), f"{_RUNS} train-cls harden", "images at a time (default: by their size)"
    )
    threads: int | None = _option(None, whole(1, 4096), f"{_RUNS} train-cls attacker harden", "torch's CPU threads")
    quiet: bool = _option(False, switch, f"{_RUNS} train-cls demo harden", "no progress bar")

    @classmethod
    def of(cls, command: str, given: Mapping[str, Any]) -> Options:
        """Check and convert what the user gave for `command`, typed or as text."""
        options = cls(**parse_options(command, given))
        options.check_budget()
        return options

    def check_budget(self) -> None:
        """Refuse a budget in grey levels, or an L∞ budget that no saved image could hold."""
        if self.norm == "l2":
            return
        step = (self.step_size or 0) if self.norm == "linf" else 0
        for name, value in [*(("eps", eps) for eps in self.eps), ("step_size", step)]:
            if value >= 1:
                raise InputError(f"{flag(name)} {value:g} is not a fraction of full scale: did you mean {value:g}/255?")
        for eps in self.eps if self.norm == "linf" else ():
            if 0 < eps * 255 < 1 - 1e-4:
                raise InputError(
                    f"--eps {eps:g} is under one grey level, which a saved image cannot hold; the least is 1/255, "
                    "but --norm rms goes lower"
                )

    def require(self, *names: str) -> None:
        """Refuse options in which one of `names` is missing."""
        if missing := [flag(name) for name in names if not getattr(self, name)]:
            raise InputError(f"{' and '.join(missing)} must be given")

    def refuse_others(self, command: str, but: Sequence[str] = ()) -> None:
        """Refuse any option that was given and that `command` does not take, except those in `but`."""
        for name, option in _FIELDS.items():
            if name not in (*options_of(command), *but) and getattr(self, name) != option.default:
                raise InputError(f"{flag(name)} has no effect on {_SUBJECTS[command]}")

    def plain(self, command: str) -> dict[str, Any]:
        """The options of `command` as JSON values, for a report."""
        values = {name: _plain(getattr(self, name)) for name in options_of(command)}
        return values | ({"precision": self.precision or "auto"} if "precision" in values else {})


HARDENING_EPS, HARDENING_EPOCHS = 1 / 255, 10
_HELP_FOR = {
    "harden": {
        "model": "an ultralytics, YOLOv5 or mmdet checkpoint, which is left as it is",
        "config": "the config of an mmdet checkpoint, which is run",
        "data": "the labelled images to train on: a folder, COCO .json or data.yaml",
        "split": "the part of --data to train on (default train)",
        "limit": "train on only the first N images by name",
        "sample": "train on only N images, drawn by --seed",
        "out": "the folder to write (default: a new name under runs/)",
        "attack": "the attack to train against (default untargeted); see `detattack list`",
        "eps": "its L∞ budget as a fraction of full scale (default 1/255)",
        "steps": "its gradient steps (default 1 at 1/255, and 2 above)",
        "imgsz": "a YOLO's long side (default: its training size)",
        "epochs": f"passes over the training images (default {HARDENING_EPOCHS})",
        "batch": "views in each step, over all ranks (default: 2 to 16, by the number of images)",
        "quiet": "no progress bar, and no line for each epoch",
    }
}
"""Where an option means something else to one command."""
_SUBJECTS = {"det": "a detector", "cls": "a classifier", "audit": "an audit"}
_FIELDS = {option.name: option for option in fields(Options)}


def options_of(command: str) -> dict[str, Field]:
    """By name, the options that `command` takes."""
    return {name: option for name, option in _FIELDS.items() if command in option.metadata["commands"]}


def help_of(command: str) -> dict[str, str]:
    """By name, what each option of `command` means."""
    return {name: option.metadata["help"] for name, option in options_of(command).items()} | _HELP_FOR.get(command, {})


def parse_options(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The typed value of each option that was given for `command`, by its name in `Options`."""
    known, parsed = options_of(command), {}
    for key, value in given.items():
        if (name := key.replace("-", "_").replace("defense", "defence")) not in known:
            if name in _FIELDS:
                raise InputError(f"the option {key} does not apply here; it is for {places_of(_FIELDS[name])}")
            raise unknown("option", key, known)
        if value is not None:
            parsed[name] = _parsed(name, known[name].metadata["parse"], value)
    return parsed


def places_of(option: Field) -> str:
    """The commands and classes that take an `option`."""
    titles = {"attacker": "Attacker", "hook": "AttackHook", "training": "adversarial training"}
    return ", ".join(titles.get(command, command) for command in option.metadata["commands"])


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, Path | Model):
        return str(value) if isinstance(value, Path) else _plain(value.source)
    return value if value is None or isinstance(value, int | float | str) else type(value).__name__


def documented[F: Callable](command: str) -> Callable[[F], F]:
    """A decorator that ends a function's docstring with the options of `command`, so that `help` lists them."""

    def decorate(function: F) -> F:
        lines = [f"    {name}: {text}." for name, text in help_of(command).items()]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *lines])
        return function

    return decorate
