"""What hardening the two kinds of YOLO shares: the network from its checkpoint, its teacher, and the way back."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from detattack.core import pickles
from detattack.core.modules import frozen_copy, probe_image
from detattack.core.preparation import has_fast_bfloat16, prepare
from detattack.detection.adapters.base import Predictor
from detattack.detection.adapters.yolo.anchor_based import AnchorDetector
from detattack.detection.adapters.yolo.anchor_free import AnchorFreeDetector
from detattack.detection.adapters.yolo.checkpoints import repickled, stored_model
from detattack.detection.adapters.yolo.compat import tasks
from detattack.detection.adapters.yolo.layers import without_head
from detattack.detection.adapters.yolo.sources import Source, source_of
from detattack.errors import InputError, first_line
from detattack.hardening.optimiser import keep_statistics
from detattack.hardening.teacher import Teacher
from detattack.settings import Model

_OF_THE_OLD_TRAINING = ("ema", "optimizer", "best_fitness", "updates", "scaler", "train_metrics", "train_results")
"""Entries of a checkpoint that would be false of the new weights."""


def _read(model: Model) -> tuple[Any, Source]:
    """A checkpoint's inert content, and its network, which shares the content's tensors."""
    content = pickles.load(Path(model.source))
    network = stored_model(content, Path(model.model_code) if model.model_code else None)
    return content, source_of(network, content if isinstance(content, dict) else {})


def source(model: Model) -> Source:
    """The network in the checkpoint of a `model`, and what is recorded about it."""
    return _read(model)[1]


def is_anchor_based(model: Model, detector: Predictor) -> bool:
    """Whether a `model` is a YOLOv5, and not of the ultralytics package. Its `detector` may be refused as neither."""
    network: Any = source(model).network
    if isinstance(network, nn.ModuleList):
        raise InputError(f"{model.source}: is an ensemble; harden its members one by one")
    head = network.model[-1]
    if isinstance(detector, AnchorDetector) and not getattr(head, "nm", 0):
        return True
    if isinstance(detector, AnchorFreeDetector) and type(network) is tasks.DetectionModel and head.cv2 is not None:
        return False
    raise InputError(
        f"{model.source}: harden trains a YOLO's upright boxes with its usual loss, and that is not all that this "
        f"{type(network).__name__} with a {type(head).__name__} head needs"
    )


def save_live(model: Model, folder: Path) -> Model:
    """A live `model` as one whose source is a checkpoint in `folder`."""
    live, path = source_of(model.source, {}), folder / "original.pt"
    size = live.overrides.get("imgsz") or live.training.get("imgsz")
    arguments = {**live.training, **({"imgsz": size} if size else {})}
    try:
        torch.save({"model": live.network, "train_args": arguments}, path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"the live model cannot be saved ({first_line(error)}); give its checkpoint") from error
    return replace(model, source=str(path))


def serialise(model: Model, weights: Mapping[str, Tensor], record: dict[str, Any]) -> bytes:
    """A model's checkpoint with other weights, in its own classes and precision, as a finished training leaves one.

    Args:
        model: the original.
        weights: the new state dict.
        record: how it was made. It goes under the key `detattack`.
    """
    content, stored = _read(model)
    stored.network.load_state_dict(weights)
    if isinstance(content, dict):
        stale = {key: None for key in _OF_THE_OLD_TRAINING if key in content}
        content |= {"model": content.get("ema") or content["model"], **stale, "epoch": -1, "detattack": record}
    return repickled(content)


def set_up(stored: Source, device: torch.device, distil: float) -> Teacher:
    """Make a checkpoint's network ready for training, in place, and return the teacher that watches it.

    Args:
        stored: from `source`.
        device: where it is to train.
        distil: the teacher's weight.
    """
    network: Any = stored.network.to(device, torch.float32)
    layers, side = list(network.model), 2 * int(max(network.model[-1].stride))
    body = frozen_copy(without_head(layers), device)
    original = prepare(
        body, lambda body, inputs: body(inputs), probe_image(stored.channels, side, side, device), "auto"
    )
    teacher = Teacher(
        lambda clean: original.fast(fed(stored, clean).contiguous(memory_format=original.memory_format)), distil
    )
    layers[-1].register_forward_pre_hook(lambda head, inputs: teacher.watch(inputs[0]))
    keep_statistics(network)
    for name, weight in network.named_parameters():
        weight.requires_grad = ".dfl." not in name  # which holds the numbers 0 to 15, and no weights
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=original.memory_format)
    for module in network.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = False  # in place, autograd has to copy the input first
    if has_fast_bfloat16(device) and original.fast is not original.model:
        _in_bfloat16(layers, device)
    return teacher


def fed(stored: Source, images: Tensor) -> Tensor:
    """RGB `images` with as many channels as the `stored` network takes."""
    return rgb_to_grayscale(images) if stored.channels == 1 else images


def _in_bfloat16(layers: list[nn.Module], device: torch.device) -> None:
    """All but the first layer, which must tell neighbouring grey levels apart, and the losses after the head."""

    def lower(module: nn.Module, finish: Callable[[Any], Any]) -> None:
        forward = torch.autocast(device.type, torch.bfloat16)(module.forward)
        vars(module)["forward"] = lambda *inputs: finish(forward(*inputs))

    for layer in layers[1:-1]:
        lower(layer, lambda output: output)
    for branch in _branches(layers[-1]):
        lower(branch, Tensor.float)


def _branches(head: nn.Module) -> Iterator[nn.Module]:
    for part in head.children():
        yield from _branches(part) if isinstance(part, nn.ModuleList) else [part]
