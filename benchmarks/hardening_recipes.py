"""Six ways to harden yolov5nu at 1/255, each given as many passes through the network.

`features` is the recipe of `harden`. `outputs`, `averaged` and `mixed` each add one thing to it. All are scored on
every second validation image.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import arguments, row, scratch
from benchmarks.hardening import one_model
from detattack import resolving
from detattack.core.modules import borrowed
from detattack.core.pixels import to_tensor
from detattack.detection.adapters.yolo.loading import adapt_in_training
from detattack.hardening import yolos
from detattack.hardening.checking import Check
from detattack.hardening.course import attack_options
from detattack.hardening.examples import Example, Examples
from detattack.hardening.images import Images, choose_images
from detattack.hardening.optimiser import optimiser_for, set_rate
from detattack.hardening.with_ultralytics import collate
from detattack.in_loop import Hardening
from detattack.options import Options
from detattack.runs.ranks import Ranks
from detattack.runtime import choose_device
from detattack.settings import HardeningSettings

RECIPES = ("features", "outputs", "plain", "free", "mixed")
"""The averaged weights come from the run of `features`."""
OBJECTIVES = ("untargeted", "vanishing", "fabrication", "tog-untargeted")
BATCH = 2
LABELS_BESIDE_OUTPUTS, OUTPUTS = 0.3, 2
REPLAYS, BACKBONE_LAYERS = 4, 10
AVERAGING = 3
"""Step n moves the average by this over n, so that it spans the last third of the training."""


def batches(examples: Examples) -> Iterator[list[Example]]:
    loader: Any = examples.loader(BATCH, Ranks(), list)
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def free_optimiser(network: Any) -> torch.optim.Optimizer:
    """oddefense's: AdamW with a decay of 0.1, and a tenth of the rate for the backbone."""
    parts = (network.model[:BACKBONE_LAYERS], 0.1), (network.model[BACKBONE_LAYERS:], 1)
    return torch.optim.AdamW(
        [{"params": list(part.parameters()), "pace": pace} for part, pace in parts], weight_decay=0.1
    )


def output_error(original: Any, maps: Sequence[Tensor], seen: dict[str, Tensor]) -> Tensor:
    """The divergence of the scores and box bins in `seen` from those that the `original` head gives for `maps`."""
    with torch.no_grad():
        wanted = original.forward_head([level.float() for level in maps], **original.one2many)
    scores = wanted["scores"].sigmoid()
    ours, least = (
        F.binary_cross_entropy_with_logits(each["scores"], scores, reduction="sum") for each in (seen, wanted)
    )
    bins, wanted_bins = (each["boxes"].unflatten(1, (4, -1)).log_softmax(2) for each in (seen, wanted))
    boxes, weights = F.kl_div(bins, wanted_bins, log_target=True, reduction="none").sum(2).mean(1), scores.amax(1)
    return (ours - least + (boxes * weights).sum()) / weights.sum().clamp(min=1)


def train(recipe: str, settings: HardeningSettings, images: Images, passes: int) -> dict[str, Any]:
    """The weights, by the name of their recipe. An image takes one of the `passes` to learn from, and one to attack."""
    device, stored = images.training.device, yolos.source(settings.model)
    network: Any = stored.network
    original_head = copy.deepcopy(network.model[-1]).to(device, torch.float32)
    teacher = yolos.set_up(stored, device, 0 if recipe in ("plain", "free") else settings.distil)
    network.train().args, network.criterion = SimpleNamespace(**stored.training), None
    with borrowed(network):
        detector = adapt_in_training(network, stored.training)
    optimiser = free_optimiser(network) if recipe == "free" else optimiser_for(network)
    attacks = [
        Hardening(**{**attack_options(settings), "attack": name, "step_size": 2 * settings.eps})
        for name in OBJECTIVES[: None if recipe == "mixed" else 1]
    ]
    average = {name: value.clone() for name, value in network.state_dict().items()}
    step, steps = 0, passes if recipe == "free" else round(passes / (1 + settings.ratio))

    def learn(inputs: Tensor, labels: dict[str, Tensor]) -> None:
        nonlocal step
        outputs = network(inputs)
        total = loss = network.loss(labels | {"img": inputs}, outputs)[0].sum()
        if recipe == "outputs":
            error = output_error(original_head.eval(), teacher._wanted, outputs)
            total = LABELS_BESIDE_OUTPUTS * loss + OUTPUTS * loss.detach() * error
        optimiser.zero_grad()
        (total + teacher.penalty(loss)).backward()
        set_rate(optimiser, settings.lr, step, min(step / steps, 1))
        optimiser.step()
        step += 1
        for name, weight in network.named_parameters() if recipe == "features" else ():
            average[name].lerp_(weight.detach(), min(AVERAGING / step, 1))

    change: Tensor | float = 0.0
    for examples in batches(Examples(images.training.data, images.objects, images.detector, settings.seed)):
        if step >= steps:
            break
        pictures, labels = [each.picture for each in examples], {k: v.to(device) for k, v in collate(examples).items()}
        teacher.look_at(clean := to_tensor(pictures, device))
        for _ in range(REPLAYS if recipe == "free" and len(pictures) == BATCH else 0):
            learn(inputs := (clean + change).clamp(0, 1).requires_grad_(), labels)
            assert inputs.grad is not None
            change = (change + settings.eps * inputs.grad.sign()).clamp(-settings.eps, settings.eps)
        if recipe != "free":
            objects, masks = [each.objects for each in examples], [np.ones(each.shape[:2], bool) for each in pictures]
            with borrowed(network):
                attacked = attacks[step % len(attacks)].harden(detector, pictures, objects, masks, step, 0)
            learn(to_tensor(attacked, device), labels)
    return {recipe: network.state_dict()} | ({"averaged": average} if recipe == "features" else {})


if __name__ == "__main__":
    args = arguments(__doc__, RECIPES, passes=500, seeds="0,1,2", ratio=Options().ratio)
    drone = args.shared / "data/visdrone"
    given = one_model(args.shared, "yolov5nu") | {"data": drone / "train", "val": drone / "val", "ratio": args.ratio}
    settings = resolving.hardening_settings(Options.of("harden", given))
    images = choose_images(settings, choose_device(None))
    check, results = (
        Check(settings, replace(images, checked=list(range(0, len(images.val.items), 2)))),
        dict[str, list](),
    )
    row("original", "AP50: clean, attacked", *check(Path(settings.model.source)).values())
    with scratch() as folder:
        for recipe, seed in itertools.product(args.parts, map(int, args.seeds.split(","))):
            for name, weights in train(recipe, replace(settings, seed=seed), images, args.passes).items():
                (folder / "weights.pt").write_bytes(yolos.serialise(settings.model, weights, {}))
                results.setdefault(name, []).append(figures := list(check(folder / "weights.pt").values()))
                row(name, f"seed {seed}", *figures)
    for name, rows in results.items():
        row(name, "mean", *map(fmean, zip(*rows)))
