"""Five ways to harden yolov5nu at 1/255, each given as many passes through the network.

Each is scored on training images that were set aside, and on the validation images, which the original never saw.
The averaged weights and the mix of objectives are both added to distillation, to see whether they add anything to it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import arguments, row, scratch
from benchmarks.hardening import one_model
from detattack import resolving
from detattack.core.modules import borrowed
from detattack.core.pixels import to_tensor
from detattack.detection.adapters.yolo.loading import adapt_in_training
from detattack.hardening import yolos
from detattack.hardening.checking import Check
from detattack.hardening.examples import Example, Examples
from detattack.hardening.images import Images, choose_images
from detattack.hardening.optimiser import optimiser_for, set_rate
from detattack.hardening.with_ultralytics import collate
from detattack.in_loop import Hardening
from detattack.options import Options
from detattack.runs.ranks import Ranks
from detattack.runtime import choose_device
from detattack.settings import DataSettings, HardeningSettings

RECIPES = ("plain", "free", "distilled", "mixed")
"""The averaged weights come from the run of `distilled`."""
OBJECTIVES = ("untargeted", "vanishing", "fabrication", "tog-untargeted")
HELD_OUT, BATCH = 26, 2
REPLAYS, BACKBONE_LAYERS = 4, 10
AVERAGING = 3
"""Step n moves the average by this over n, so that it spans the last third of the training."""


def batches(examples: Examples) -> Iterator[list[Example]]:
    loader: Any = examples.loader(BATCH, Ranks(), list, on_gpu=False)
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def free_optimiser(network: Any) -> torch.optim.Optimizer:
    """oddefense's: AdamW with a decay of 0.1, and a tenth of the rate for the backbone."""
    parts = (network.model[:BACKBONE_LAYERS], 0.1), (network.model[BACKBONE_LAYERS:], 1)
    return torch.optim.AdamW(
        [{"params": list(part.parameters()), "pace": pace} for part, pace in parts], weight_decay=0.1
    )


def train(recipe: str, settings: HardeningSettings, images: Images, passes: int) -> dict[str, Any]:
    """The weights, by the name of their recipe. A step takes two `passes`, or one where it reuses its gradient."""
    device, stored = images.training.device, yolos.source(settings.model)
    teacher = yolos.set_up(stored, device, 0 if recipe in ("plain", "free") else settings.distil)
    network: Any = stored.network.train()
    network.args, network.criterion = SimpleNamespace(**stored.training), None
    with borrowed(network):
        detector = adapt_in_training(network, stored.training)
    optimiser = free_optimiser(network) if recipe == "free" else optimiser_for(network)
    given = {"eps": settings.eps, "steps": 1, "seed": settings.seed}
    attacks = [
        Hardening(1, given | {"attack": name, "step_size": 2 * settings.eps})
        for name in OBJECTIVES[: None if recipe == "mixed" else 1]
    ]
    average = {name: value.clone() for name, value in network.state_dict().items()}
    averaged, weights = map(list, zip(*((average[name], each.data) for name, each in network.named_parameters())))
    step, steps = 0, passes if recipe == "free" else passes // 2

    def learn(inputs: Tensor, labels: dict[str, Tensor]) -> None:
        nonlocal step
        loss = network(labels | {"img": inputs})[0].sum()
        optimiser.zero_grad()
        (loss + teacher.penalty(loss)).backward()
        set_rate(optimiser, settings.lr, step, step / steps)
        optimiser.step()
        step += 1
        if recipe == "distilled":
            torch._foreach_lerp_(averaged, weights, min(AVERAGING / step, 1))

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
    return {recipe: network.state_dict()} | ({"averaged": average} if recipe == "distilled" else {})


if __name__ == "__main__":
    args = arguments(__doc__, RECIPES, passes=2000, seeds="0,1,2", distil=Options().distil, lr=Options().lr)
    given = {"data": args.shared / "data/visdrone/train", "val_sample": HELD_OUT, "distil": args.distil, "lr": args.lr}
    settings = resolving.hardening_settings(Options.of("harden", one_model(args.shared, "yolov5nu") | given))
    images = choose_images(settings, choose_device(None))
    val = images.training.with_data(DataSettings(path=args.shared / "data/visdrone/val"))
    checks = Check(settings, images), Check(settings, replace(images, val=val, checked=list(range(len(val.items)))))
    results = dict[str, list]()

    def scored(checkpoint: Path) -> list[float]:
        return [figure for check in checks for figure in check(checkpoint).values()]

    row("AP50", "", "set aside: clean", "attacked", "validation: clean", "attacked")
    row("original", "", *scored(Path(settings.model.source)))
    with scratch() as folder:
        for seed, recipe in itertools.product(map(int, args.seeds.split(",")), args.parts):
            for name, weights in train(recipe, replace(settings, seed=seed), images, args.passes).items():
                (folder / "weights.pt").write_bytes(yolos.serialise(settings.model, weights, {}))
                results.setdefault(name, []).append(figures := scored(folder / "weights.pt"))
                row(name, f"seed {seed}", *figures)
    for name, rows in results.items():
        row(name, "mean", *map(fmean, zip(*rows)))
