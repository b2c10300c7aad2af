"""Our speed beside ART's and mmdet's plain way, as ratios from one run. Run it on an idle machine."""

import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.art_peer import Peer
from benchmarks.common import arguments, detect, every, models, peak_gigabytes, row, scratch, seconds, target
from detattack import Attacker
from detattack.core.pixels import resize, to_tensor
from detattack.data.images import find_images, read_picture
from detattack.detection.adapters.yolo.compat import tasks


def against_art(shared: Path, data: Path, precision: str) -> None:
    options = models(shared, ["yolov5nu"])
    run = partial(detect, data=data, precision=precision, **options)
    peer = Peer(options["model"][0], data)
    count = len(peer.inputs)
    run(steps=1)  # warms up, as choosing its batch size did for the peer
    for levels in (1, 2):
        images, peer_seconds = peer.attack(levels)
        left = peer.score(images)["ap50"]
        row(f"ART at {levels}/255, batch {peer.batch}: AP50, ms a step", left, peer_seconds / count * 100)
        for steps in range(1, 11):
            if (report := run(eps=levels / 255, steps=steps))["adversarial"]["ap50"] <= left:
                break
        row(f"ours at {steps} steps: AP50", report["adversarial"]["ap50"])
        target(
            f"time to ART's damage at {levels}/255, over ART's", report["seconds"]["attack"] / peer_seconds, at_most=0.2
        )
        if levels == 1:
            ours = run(eps=1 / 255)
            uncapped = run(eps=1 / 255, max_det=30_000)["adversarial"]["recall50"]
            row("10 steps: AP50, and recall with no cap", ours["adversarial"]["ap50"], uncapped)
            row("ART's recall with no cap", peer.score(images, 30_000)["recall50"])
            target("AP50 left at 1/255, over ART's", ours["adversarial"]["ap50"] / left, at_most=0.5)

    model = tasks.load_checkpoint(str(options["model"][0]), fuse=True)[0].to(memory_format=torch.channels_last)
    batch = torch.from_numpy(peer.inputs[:4]).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        forward = seconds(lambda: model(batch), 10) / 4
    row("a fused forward pass, ms", forward * 1000)
    for attack in ("untargeted", "vanishing", "mislabel"):
        report = run(attack=attack)
        spent = report["seconds"]["attack"]
        target(f"{attack}: 10 steps, clean pass included, over ART's 10", spent / peer_seconds, at_most=0.5)
        step = (spent - run(attack=attack, steps=1)["seconds"]["attack"]) / 9 / count
        target(f"{attack}: a step ({step * 1000:.1f} ms), in fused forward passes", step / forward, at_most=2.1)
    rest = report["seconds"]["total"] - report["seconds"]["attack"]
    target("all else, loading included, over ART's 10 steps", rest / peer_seconds, at_most=0.35)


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
    args = arguments(__doc__, ["art", "mmdet"], every=6, precision="auto")
    with scratch() as folder:
        for part in args.parts:
            {"art": against_art, "mmdet": against_plain_mmdet}[part](
                args.shared, every(args.every, args.shared, folder), args.precision
            )
