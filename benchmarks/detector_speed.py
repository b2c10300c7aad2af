"""Our speed beside ART's and mmdet's plain way, as ratios from one run. Run it on an idle machine."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.art_peer import CPU, Peer
from benchmarks.common import (
    NO_CAP,
    arguments,
    command,
    detect,
    every,
    models,
    peak_gigabytes,
    row,
    scratch,
    seconds,
    target,
)
from detattack import Attacker, attack_detector, evaluate, load_run
from detattack.core.pixels import resize, to_tensor
from detattack.data.images import find_images, read_picture


def against_art(weights: Path, data: Path, precision: str, device: torch.device) -> None:
    """How much sooner we reach the damage of ART's ten steps at 1/255, and what our own ten steps leave."""
    options: dict[str, Any] = {"eps": 1 / 255, "precision": precision, "device": str(device)}
    run, peer = partial(detect, model=weights, data=data, **options), Peer(weights, data, device)
    images, peer_seconds = peer.attack(1)
    count, left = len(images), peer.score(images)["ap50"]
    row(f"ART, {count} images in batches of {peer.batch}: AP50, ms a step", left, peer_seconds / count * 100)
    for steps in range(1, 11):
        if (report := run(steps=steps))["adversarial"]["ap50"] <= left:
            break
    row(f"ours at {steps} steps: AP50", report["adversarial"]["ap50"])
    with scratch() as out:
        flags = [f"--{name}={value}" for name, value in options.items()]
        command("det", "--model", weights, "--data", data, "--steps", steps, "--out", out, "--quiet", *flags)
        spent = load_run(out)["seconds"]
    target("ART's time over ours to its damage, through the command", peer_seconds / spent["attack"], at_least=8)
    row("the same with loading, predicting, saving and scoring", peer_seconds / spent["total"])
    attacker, pictures = Attacker(weights, steps=steps, **options), [read_picture(i.path) for i in peer.data.items]
    target("the same through Attacker", peer_seconds / seconds(partial(attacker, pictures), 2), at_least=10)
    with scratch() as out:
        ours = attack_detector(weights, data, out=out / "run", quiet=True, **options)
        uncapped = evaluate(weights, data, out / "run", max_det=NO_CAP, out=out / "all", quiet=True)
    row("ten steps: AP50, and recall with no cap", ours["adversarial"]["ap50"], uncapped["adversarial"]["recall50"])
    row("ART's recall with no cap", peer.score(images, NO_CAP)["recall50"])
    target("AP50 left, over ART's", ours["adversarial"]["ap50"] / left, at_most=0.1)
    target("the time of our ten steps, over ART's", ours["seconds"]["attack"] / peer_seconds, at_most=0.5)


def against_plain_mmdet(shared: Path, data: Path, precision: str) -> None:
    import detattack.hooks  # noqa: F401

    # isort: split
    from mmdet.apis import init_detector
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    options = models(shared, ["cascade"])
    model = init_detector(str(options["config"]), str(options["model"][0]), palette="random", device="cpu")
    pictures = [resize(read_picture(path), (360, 640)) for path in find_images(data / "images")[:8]]
    samples = []
    for rows in map(torch.from_numpy, Attacker(model).predict(pictures)):
        rows = rows[rows[:, 4] >= 0.25]
        samples.append(DetDataSample(metainfo={"img_shape": (360, 640), "ori_shape": (360, 640)}))
        samples[-1].gt_instances = InstanceData(bboxes=rows[:, :4], labels=rows[:, 5].long())

    def plain(batch: int) -> None:
        for start in range(0, len(pictures), batch):
            images = (to_tensor(pictures[start : start + batch]).flip(1) * 255).contiguous().requires_grad_()
            inputs = model.data_preprocessor({"inputs": list(images), "data_samples": samples[start : start + batch]})
            model.parse_losses(model.loss(inputs["inputs"], inputs["data_samples"]))[0].backward()

    theirs = min(seconds(partial(plain, batch), 2) for batch in (1, 4)) / len(pictures)
    row("Cascade R-CNN, model.loss and backward: ms a step", theirs * 1000)
    for attack in ("untargeted", "vanishing", "mislabel"):
        Attacker(model, attack=attack, steps=1, precision=precision)(pictures[:4])
        attacker, start = Attacker(model, attack=attack, precision=precision), time.perf_counter()
        attacker(pictures)
        ours = (time.perf_counter() - start) / len(pictures) / 10
        target(
            f"{attack}: the plain step over ours ({ours * 1000:.0f} ms, clean pass included)", theirs / ours, at_least=2
        )
    target("peak memory of this process, GB", peak_gigabytes(), at_most=4)


if __name__ == "__main__":
    args = arguments(__doc__, ["art", "mmdet"], every=1, precision="auto")
    with scratch() as folder:
        subset = every(args.every, args.shared, folder)
        if "art" in args.parts:
            against_art(models(args.shared, ["yolov5nu"])["model"][0], subset, args.precision, CPU)
        if "mmdet" in args.parts:
            against_plain_mmdet(args.shared, subset, args.precision)
