"""Training a classifier of the zoo on chips."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from detattack.classification.classifier import Classifier, Preprocessing
from detattack.classification.zoo import build
from detattack.core.loop import gradients_on
from detattack.core.preparation import has_fast_bfloat16
from detattack.core.randomness import global_seed

USUAL_BATCH = 32

_SCHEDULES = {
    "aconvnet": (100, 2e-3),
    "alexnet": (60, 3e-4),
    "inceptionv3": (35, 1e-3),
    "mobilenetv2": (60, 3e-3),
    "mobilevitv2": (45, 3e-3),
    "pvtv2": (70, 1e-3),
    "resnet50": (35, 2e-3),
    "squeezenet": (80, 6e-4),
    **dict.fromkeys(("vgg16", "vgg19", "swin"), (25, 3e-4)),
}
"""Epochs and peak learning rate, where they are not 25 and 0.002. Networks without BatchNorm need the lower rates."""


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
    """AdamW on a one-cycle schedule, with a tenth of the 8-bit `chips` held out."""
    usual_epochs, rate = _SCHEDULES.get(arch, (25, 2e-3))
    epochs = epochs or usual_epochs
    side = chips.shape[2]
    crop = 88 if arch == "aconvnet" else side * 3 // 4
    with global_seed(seed, device):
        order = torch.randperm(len(chips))
        held_out, taught = order[: len(chips) // 10], order[len(chips) // 10 :]
        std, mean = torch.std_mean(chips[taught[:1000]] / 255, (0, 2, 3))
        preprocessing = Preprocessing(mean=mean.tolist(), std=std.clamp(min=1e-3).tolist(), crop=crop, chip=side)
        preprocessing(chips[:1].float())  # refuses chips smaller than the crop
        network = build(arch, classes, chips.shape[1]).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        batches = max(1, len(taught) // batch)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=max(epochs * batches, 10))
        # A GPU holds the chips, so that no step waits for them. It has TF32, and autocast would only add kernels.
        chips, answers = chips.to(device), labels.to(device)
        reduced = device.type == "cpu" and has_fast_bfloat16(device)
        for _ in (bar := trange(epochs, desc=f"training {arch}", unit="epoch", disable=not progress)):
            for index in taught[torch.randperm(len(taught))].to(device).tensor_split(batches):
                inputs = preprocessing(_augmented(chips[index] / 255, crop))
                with torch.autocast("cpu", torch.bfloat16, enabled=reduced):
                    logits = network(inputs)
                loss = F.cross_entropy(logits.float(), answers[index])
                optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(network.parameters(), 2.0)
                optimiser.step()
                schedule.step()
            bar.set_postfix(loss=loss.item())
    if not len(held_out):
        return Trained(network, preprocessing, None)
    model = Classifier(network, None, preprocessing, device)
    guesses = torch.cat([model(chips[index] / 255).argmax(1).cpu() for index in held_out.split(256)])
    return Trained(network, preprocessing, (guesses == labels[held_out]).float().mean().item())
