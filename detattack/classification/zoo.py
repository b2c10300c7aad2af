"""The architectures of the SAR papers, and the checkpoint format that carries one with its preprocessing."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from detattack.classification.classifier import Classifier, Preprocessing
from detattack.core.user_code import blaming
from detattack.errors import InputError, first_line, unknown

FORMAT = 2
STORED_PREPROCESSING = ("mean", "std", "resize", "interpolation", "crop", "chip")
"""The fields of `Preprocessing` that a checkpoint holds."""
_POOLED_SIDES = {"alexnet": 2, "vgg16": 3, "vgg19": 3}
"""Of the feature map that the dense layers read. torchvision's heads would enlarge a chip's map to that of a 224 px
photograph, which adds no information and triples the weights."""


def aconvnet(classes: int, channels: int) -> nn.Module:
    """A-ConvNet (Chen et al. 2016), for 88 px chips."""
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in ((channels, 16, 5), (16, 32, 5), (32, 64, 6)):
        layers += [nn.Conv2d(inputs, outputs, kernel), nn.MaxPool2d(2), nn.ReLU()]  # the same as ReLU first, for less
    layers += [nn.Conv2d(64, 128, 5), nn.ReLU(), nn.Dropout(0.5), nn.Conv2d(128, classes, 3), nn.Flatten()]
    return nn.Sequential(*layers)


def _torchvision(name: str, classes: int, channels: int, **settings: bool) -> nn.Module:
    from torchvision.models import get_model

    model = get_model(name, num_classes=classes, **settings)
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    first.in_channels, first.weight = channels, nn.Parameter(first.weight[:, :channels].detach().clone())
    if name == "squeezenet1_1":
        model.classifier[2] = nn.Identity()  # a ReLU on the logits silences whole classes when training from scratch
    return model


def _timm(name: str, classes: int, channels: int) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=classes, in_chans=channels)


ARCHITECTURES: dict[str, Callable[[int, int], nn.Module]] = {
    "aconvnet": aconvnet,
    **{name: partial(_torchvision, name) for name in ("alexnet", "resnet18", "densenet121")},
    "resnet50": partial(_torchvision, "resnet50", zero_init_residual=True),
    "vgg16": partial(_torchvision, "vgg16_bn"),
    "vgg19": partial(_torchvision, "vgg19_bn"),
    # Inception's own initial weights are several times torch's, which slows Adam as a lower rate would.
    "inceptionv3": partial(_torchvision, "inception_v3", aux_logits=False, init_weights=False),
    "mobilenetv2": partial(_torchvision, "mobilenet_v2"),
    "squeezenet": partial(_torchvision, "squeezenet1_1"),
    "swin": partial(_torchvision, "swin_t"),
    "pvtv2": partial(_timm, "pvt_v2_b0"),
    "mobilevitv2": partial(_timm, "mobilevitv2_050"),
}


def build(arch: str, classes: int, channels: int, checkpoint_format: int = FORMAT) -> nn.Module:
    """An untrained network of the architecture `arch`, with `classes` outputs, for images of `channels` channels.

    With a `checkpoint_format` of 1, AlexNet and VGG keep torchvision's heads.
    """
    if arch not in ARCHITECTURES:
        raise unknown("architecture", arch, ARCHITECTURES)
    network = ARCHITECTURES[arch](classes, channels)
    if arch in _POOLED_SIDES and checkpoint_format > 1:
        _narrow_head(network, _POOLED_SIDES[arch])
    return network


def _narrow_head(network: Any, side: int) -> None:
    position, dense = next(pair for pair in enumerate(network.classifier) if isinstance(pair[1], nn.Linear))
    channels = dense.in_features // math.prod(network.avgpool.output_size)
    network.avgpool = nn.AdaptiveAvgPool2d(side)
    network.classifier[position] = nn.Linear(channels * side * side, dense.out_features)


def serialise(network: nn.Module, arch: str, classes: list[str], preprocessing: Preprocessing) -> bytes:
    """A safetensors file, whatever its suffix, so that loading it involves no pickle."""
    steps = {name: getattr(preprocessing, name) for name in STORED_PREPROCESSING}
    about = {"format": FORMAT, "arch": arch, "classes": classes, "preprocessing": steps}
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    return save(weights, {"detattack": json.dumps(about)})


def _about(path: Path) -> dict | None:
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})["detattack"])
    except OSError, SafetensorError, KeyError, ValueError:
        return None


def names_classifier(source: str) -> bool:
    """Whether `source` is a timm name, or one of our checkpoints."""
    return source.startswith("timm/") or _about(Path(source)) is not None


def load_classifier(source: str | Path | nn.Module | Classifier, device: torch.device) -> Classifier:
    """From one of our checkpoints, a `timm/...` name on the Hugging Face hub, or a live module, which is copied."""
    if isinstance(source, Classifier):
        return Classifier(source.network, source.classes, source.preprocessing, device)
    if isinstance(source, nn.Module):
        return Classifier(source, device=device)
    if not isinstance(source, str | Path):
        raise InputError(f"a {type(source).__name__} is not a classifier: give an nn.Module, a file or a timm/ name")
    path = Path(source)
    if not path.is_file():
        if str(source).startswith("timm/"):
            return _from_hub(str(source), device)
        raise InputError(f"{path}: no such file")
    about = _about(path)
    if about is None:
        raise InputError(f"{path}: not a checkpoint written by `detattack train-cls`; pass other models in Python")
    with blaming(f"{path}: is damaged"), torch.random.fork_rng(devices=[]), safe_open(path, "pt") as file:
        if about["format"] > FORMAT:
            raise InputError(f"{path}: has format {about['format']}, which needs a newer detattack")
        preprocessing = Preprocessing(**about["preprocessing"])
        network = build(about["arch"], len(about["classes"]), len(preprocessing.mean), about["format"])
        network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    return Classifier(network, about["classes"], preprocessing, device)


def _from_hub(name: str, device: torch.device) -> Classifier:
    import timm

    try:
        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{name}: cannot be loaded from the Hugging Face hub ({first_line(error)})") from error
    config = timm.data.resolve_model_data_config(network)
    _, side, width = config["input_size"]
    if side != width:
        raise InputError(f"{name}: takes {width}x{side} px images, and only square ones are supported")
    preprocessing = Preprocessing(
        mean=config["mean"],
        std=config["std"],
        crop=side,
        resize=int(side / config["crop_pct"]),
        interpolation=config["interpolation"],
        crop_mode=config["crop_mode"],
    )
    subset = timm.data.infer_imagenet_subset(network)
    classes = network.pretrained_cfg.get("label_names") or (subset and timm.data.ImageNetInfo(subset).label_names())
    return Classifier(network, classes, preprocessing, device)
