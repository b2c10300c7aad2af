"""Typed settings, resolved once at an entry point. The code below the entry points sees these and no flat options."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

USUAL_CONFIDENCE = 0.25
"""The threshold at which YOLO users deploy. It decides the attack's targets and the outcomes, but not AP."""
USUAL_SEVERITY = 3


@dataclass(frozen=True)
class Model:
    """One model with settings of its own. A setting that is left out comes from the run's options, or from the model.

    Args:
        source: a checkpoint, a name to download, `FILE.py:NAME`, or a live model.
        name: what reports call the model.
        config: the config of an mmdet checkpoint. It is a program, and is run.
        model_code: the source folder of a YOLO fork. Its code is run.
        imgsz: the length to which a YOLO resizes the image's long side.
        iou: the threshold of non-maximum suppression (NMS).
        max_det: the most detections for one image.
        multi_label: let one YOLO box have several classes.
        like_val: predict as ultralytics' `val` does, and not as its `predict` does.
        head: for a YOLO that has both, `one-to-many` (with NMS) or `one-to-one` (without).
        tile: predict on square tiles of this side, and on the whole frame, and merge the detections.
        tile_overlap: the share of a tile's side by which neighbouring tiles overlap.
        class_map: the data's class, or classes, for each class of the model that has another name there.
        precision: of the attack's gradients: `auto`, `float32` or `bfloat16`. Predictions are always float32.
    """

    source: Any
    _: KW_ONLY
    name: str | None = None
    config: str | Path | None = None
    model_code: str | Path | None = None
    imgsz: int | None = None
    iou: float | None = None
    max_det: int | None = None
    multi_label: bool | None = None
    like_val: bool | None = None
    head: str | None = None
    tile: int | None = None
    tile_overlap: float | None = None
    class_map: Mapping[str, str | Sequence[str]] | Sequence[tuple[str, str]] | None = None
    precision: str | None = None

    @property
    def class_pairs(self) -> list[tuple[str, str]]:
        """`class_map` as pairs of a model class and a data class."""
        entries = self.class_map.items() if isinstance(self.class_map, Mapping) else self.class_map or ()
        listed = [(ours, theirs if isinstance(theirs, list | tuple) else [theirs]) for ours, theirs in entries]
        return [(str(ours), str(name)) for ours, names in listed for name in names]


@dataclass(frozen=True, kw_only=True)
class AttackSettings:
    """What the user may set about an attack, besides its name and budget. None keeps the attack's own value.

    Args:
        norm: the norm of the budget.
        steps: gradient steps, or training steps for an attack that is fitted.
        step_size: a constant step, in place of the attack's schedule.
        target: the class to reach, or the rule that picks one for each object.
        classes: the classes to attack. Empty means all.
        loss: the parts of the native loss to use. Empty means all.
        ground_truth: aim at the labels, and not at the model's clean detections.
        conf: the confidence from which a clean detection is a target.
        masks: where pixels may change: `objects`, `background`, or a folder of mask images.
        queries: the budget of an attack that only queries the model.
        energy: the cap on interference, as a share of the chip's energy.
        pixels: the most pixels that a sparse attack may change.
        severity: of a corruption, from 1 to 5.
        seed: with an image's name, it decides every random draw for that image.
    """

    norm: str = "linf"
    steps: int | None = None
    step_size: float | None = None
    target: str | None = None
    classes: tuple[str, ...] = ()
    loss: tuple[str, ...] = ()
    ground_truth: bool = False
    conf: float = USUAL_CONFIDENCE
    masks: str | Path | None = None
    queries: int | None = None
    energy: float | None = None
    pixels: int | None = None
    severity: int | None = None
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Which images to read, and how. The fields are the options of the same names, with `path` for `data`."""

    path: Path
    split: str | None = None
    image_root: Path | None = None
    limit: int | None = None
    sample: int | None = None
    per_class: int | None = None
    every: int | None = None
    full_scale: float | None = None
    seed: int = 0
    crop: int | None = None
    """The side of the chips' centre crop."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How predictions become figures.

    Args:
        conf: the confidence from which a detection counts in the outcomes and success rates.
        classes: the classes that count in the outcomes. Empty means all.
        protocol: how AP is computed: `coco` or `visdrone`.
    """

    conf: float = USUAL_CONFIDENCE
    classes: tuple[str, ...] = ()
    protocol: str = "coco"


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Everything that a run over a data set does.

    Args:
        models: the models to attack.
        victims: the models to score. Empty means `models`.
        surrogates: how several models are used: `ensemble`, `each` or `leave-one-out`.
        data: the images to attack and score.
        fit_data: other images, for an attack that is fitted.
        saved_images: a folder of attacked images to score, in place of any attack.
        attacks: their names. There is a condition for each attack, budget and defence.
        budgets: the values of eps. Empty means each attack's own.
        severities: for the corruptions among the attacks. Empty means 3.
        audit: whether this is an audit, which chooses its own attacks and budgets.
        keep_all: whether an audit keeps every image, and not only those round the breaking point.
        defences: names, files or callables.
        attack: the settings that the attacks share.
        scoring: how predictions become figures.
        batch: how many images are attacked at a time. None chooses by their size.
        out: the run folder. None chooses a name under `runs/`.
        quiet: show no progress bar.
    """

    models: tuple[Model, ...]
    victims: tuple[Model, ...] = ()
    surrogates: tuple[str, ...] = ("ensemble",)
    data: DataSettings
    fit_data: Path | None = None
    saved_images: Path | None = None
    attacks: tuple[str, ...] = ()
    budgets: tuple[float, ...] = ()
    severities: tuple[int, ...] = ()
    audit: bool = False
    keep_all: bool = False
    defences: tuple[Any, ...] = ()
    attack: AttackSettings = AttackSettings()
    scoring: Scoring = Scoring()
    batch: int | None = None
    out: Path | None = None
    quiet: bool = False


@dataclass(frozen=True, kw_only=True)
class HardeningSettings:
    """Everything that hardening does.

    Args:
        model: the detector, whose source is a checkpoint.
        data: the images to train on.
        val: the images to choose the epoch and to audit on. Its `sample` is how many are audited.
        attack: the attack that is trained against.
        eps: its L∞ budget.
        steps: its gradient steps.
        epochs: passes over the training images.
        lr: the first learning rate.
        ratio: the share of the views that are attacked.
        distil: the weight of staying close to the original model, beside that of the labels.
        batch: the images in each step, over all ranks. None chooses by their number.
        seed: decides every random draw.
        out: the folder to write. None chooses a name under `runs/`.
        quiet: show no progress.
    """

    model: Model
    data: DataSettings
    val: DataSettings
    attack: str
    eps: float
    steps: int | None
    epochs: int
    lr: float
    ratio: float
    distil: float
    batch: int | None = None
    seed: int = 0
    out: Path | None = None
    quiet: bool = False
