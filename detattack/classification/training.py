"""Training a classifier of the zoo on chips."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from detattack.classification.classifier import Classifier, Preprocessing
from detattack.classification.optimiser import Optimiser
from detattack.classification.zoo import build
from detattack.core import winograd
from detattack.core.loop import gradients_on
from detattack.core.preparation import has_fast_bfloat16
from detattack.core.randomness import global_seed

USUAL_BATCH = 32

_FULL_SET, _MOST_STRETCH = 2400, 4
"""The schedules are for at least this many chips. A smaller set gets more epochs, up to so many times."""


class _Schedule(NamedTuple):
    epochs: int
    rate: float = 2e-3
    matrix_rate: float = 2e-3

    def epochs_for(self, chips: int) -> int:
        return round(self.epochs * min(max(_FULL_SET / chips, 1), _MOST_STRETCH))


_SCHEDULES = {
    "aconvnet": _Schedule(50),
    "alexnet": _Schedule(25, 3e-4, 1e-3),
    "densenet121": _Schedule(15),
    "inceptionv3": _Schedule(18, 1e-3),
    "mobilenetv2": _Schedule(30, 3e-3, 3e-3),
    "mobilevitv2": _Schedule(18, 3e-3, 3e-3),
    "pvtv2": _Schedule(26, 1e-3, 3e-3),
    "resnet18": _Schedule(10),
    "resnet50": _Schedule(12),
    "squeezenet": _Schedule(35, 6e-4, 1e-3),
    "swin": _Schedule(30, 3e-4, 1e-3),
    **dict.fromkeys(("vgg16", "vgg19"), _Schedule(14, 4e-4)),
}
"""Epochs, and the peak rates of AdamW and Muon. Networks and heads without BatchNorm need the lower rates."""


@dataclass
class Trained:
    """A trained `network`, the `preprocessing` that it expects, and its `accuracy`."""

    network: nn.Module
    preprocessing: Preprocessing
    accuracy: float | None
    """On the held-out tenth; None where the set is too small to have one."""


def _augmented(chips: Tensor, crop: int) -> Tensor:
    """A shift, a small turn and a gain. No flips: radar shadows always fall the same way."""
    count, channels, side, _ = chips.shape
    angle, gain, *shift = 2 * torch.rand(4, count, device=chips.device) - 1
    cos, sin = (crop / side * values for values in (torch.cos(0.1 * angle), torch.sin(0.1 * angle)))
    x, y = (value * min(6, (side - crop) / 2) * 2 / side for value in shift)
    grid = F.affine_grid(
        torch.stack([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3), [count, channels, crop, crop], False
    )
    moved = F.grid_sample(chips, grid, mode="nearest", padding_mode="reflection", align_corners=False)
    return (moved * torch.exp(0.5 * gain).view(-1, 1, 1, 1)).clamp(max=1)


class _StridedDepthwise(nn.Conv2d):
    """On a CPU, this layer's weight gradient is ten times slower in bfloat16, or if the kernel has to pad."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            padded = F.pad(input.float(), self._reversed_padding_repeated_twice)
            return F.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups).to(input.dtype)


def _speed_up(network: nn.Module) -> None:
    """Give the convolutions of a `network` on a CPU their faster forms, in place."""
    for module in network.modules():
        if type(module) is nn.Conv2d:
            winograd.speed_up(module)
            if module.groups > 1 and module.stride != (1, 1):
                module.__class__ = _StridedDepthwise


@gradients_on()
def train(
    arch: str,
    chips: Tensor,
    labels: Tensor,
    classes: int,
    *,
    epochs: int | None,
    batch: int,
    seed: int,
    device: torch.device,
    progress: bool = True,
) -> Trained:
    """Train from scratch, with a tenth of the 8-bit `chips` held out."""
    side = chips.shape[2]
    crop = 88 if arch == "aconvnet" else side * 3 // 4
    with global_seed(seed, device):
        order = torch.randperm(len(chips))
        held_out, taught = order[: len(chips) // 10], order[len(chips) // 10 :]
        std, mean = torch.std_mean(chips[taught[:1000]] / 255, (0, 2, 3))
        preprocessing = Preprocessing(mean=mean.tolist(), std=std.clamp(min=1e-3).tolist(), crop=crop, chip=side)
        preprocessing(chips[:1].float())  # refuses chips smaller than the crop
        network = build(arch, classes, chips.shape[1]).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        usual = _SCHEDULES[arch]
        epochs, batches = epochs or usual.epochs_for(len(taught)), max(1, len(taught) // batch)
        optimiser = Optimiser(network, usual.rate, usual.matrix_rate, epochs * batches)
        # A GPU holds the chips, so that no step waits for them. It has TF32, and autocast would only add kernels.
        chips, answers = chips.to(device), labels.to(device)
        reduced = device.type == "cpu" and has_fast_bfloat16(device)
        if device.type == "cpu":
            _speed_up(network)
        for _ in (bar := trange(epochs, desc=f"training {arch}", unit="epoch", disable=not progress)):
            for index in taught[torch.randperm(len(taught))].to(device).tensor_split(batches):
                inputs = preprocessing(_augmented(chips[index] / 255, crop))
                with torch.autocast("cpu", torch.bfloat16, enabled=reduced):
                    logits = network(inputs)
                # No label smoothing: it gains little accuracy, and hides the gradient from the published attacks.
                loss = F.cross_entropy(logits.float(), answers[index])
                optimiser.lower(loss)
            bar.set_postfix(loss=loss.item())
    if not len(held_out):
        return Trained(network, preprocessing, None)
    model = Classifier(network, None, preprocessing, device)
    guesses = torch.cat([model(chips[index] / 255).argmax(1).cpu() for index in held_out.split(256)])
    return Trained(network, preprocessing, (guesses == labels[held_out]).float().mean().item())
