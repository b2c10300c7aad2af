"""What a model, and the checkpoint or wrappers round it, say about how it was trained and how it is run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from detattack.data.class_names import ANY_OBJECT
from detattack.detection.adapters.yolo.checkpoints import attributes
from detattack.errors import InputError

_INNER = ("model", "module", "_orig_mod", "student_model")
"""The names under which wrappers hold a model: YOLO and torch.hub's, DataParallel, torch.compile and distillation."""
_AUTOSHAPE = {name: name for name in ("iou", "max_det", "multi_label", "classes")} | {"agnostic": "agnostic_nms"}
"""The settings of torch.hub's AutoShape, with their names in ultralytics."""


@dataclass(frozen=True)
class Source:
    """A network, and what is recorded about it.

    Args:
        network: the model without its wrappers.
        about: the attributes of the model and of its wrappers, of which the outermost count.
        training: the arguments that it was trained with.
        overrides: the settings that its own prediction would use, by their names in ultralytics.
    """

    network: nn.Module
    about: Mapping[str, Any]
    training: Mapping[str, Any]
    overrides: Mapping[str, Any]

    def names(self, count: int) -> list[str]:
        """The classes that the model reports.

        Older releases left the data set's names, and some its outputs too, in a model trained with `single_cls`.

        Args:
            count: the number of its head's classes.
        """
        names = self.about.get("names")
        if isinstance(names, Mapping):
            names = [names[key] for key in sorted(names, key=int)]
        if {**self.training, **self.overrides}.get("single_cls") and (count, len(names or ())) != (1, 1):
            return [ANY_OBJECT]
        if names and len(names) != count:
            raise InputError(f"it has {count} classes but {len(names)} class names")
        return [str(name) for name in names or range(count)]

    def inside(self, ensemble: Source) -> Source:
        """This model as a member of an `ensemble`, whose own records count before the member's.

        Args:
            ensemble: what is recorded about the whole.
        """
        about, training = {**self.about, **ensemble.about}, {**self.training, **ensemble.training}
        return Source(self.network, about, training, ensemble.overrides)

    @property
    def channels(self) -> int:
        """Of its input. A plain first layer shows them; others, such as Focus, rearrange pixels into channels."""
        stem = next((module for module in self.network.modules() if hasattr(module, "f")), None)
        if type(stem).__name__ == "Conv":
            return next(module for module in self.network.modules() if isinstance(module, nn.Conv2d)).weight.shape[1]
        design = attributes(self.about.get("yaml"))
        return design.get("channels", design.get("ch", 3))


def source_of(model: nn.Module, checkpoint: Mapping[str, Any]) -> Source:
    """Unwrap a model.

    Args:
        model: a live model, or the one that a checkpoint holds.
        checkpoint: the checkpoint's entries. A live model has none.
    """
    about: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    while True:
        about = vars(model) | about
        inner = next((model._modules[name] for name in _INNER if name in model._modules), None)
        if inner is None or isinstance(inner, nn.Sequential):
            break
        if any(_has(model, name) for name in _AUTOSHAPE if name != "classes"):  # which alone may be their names
            overrides = {new: getattr(model, old) for old, new in _AUTOSHAPE.items() if _has(model, old)} | overrides
        model = inner
    # A YOLO object goes on with the head that its last prediction used.
    last_used = attributes(attributes(about.get("predictor")).get("args"))
    overrides = {"nms": last_used.get("nms"), **attributes(about.get("overrides")), **overrides}
    entries = {**attributes(about.get("ckpt")), **checkpoint}  # a YOLO object keeps its checkpoint
    records = about.get("args"), entries.get("opt"), entries.get("train_args")  # YOLOv5 writes `opt`
    training = {name: value for record in records for name, value in attributes(record).items()}
    return Source(model, about, training, overrides)


def _has(wrapper: nn.Module, name: str) -> bool:
    """Unlike `hasattr`, this does not follow a wrapper that passes unknown names on to its model."""
    return name in vars(wrapper) or hasattr(type(wrapper), name)
