"""Our attacks and AFOG on facebook/detr-resnet-50 and COCO, scored on the saved files.

AFOG (Yahn et al., ICCV 2025) is reconstructed here from its description. It runs on the network that our attacks run
on, with the same folded BatchNorm and bfloat16. Times are processor seconds.
"""

import contextlib
import io
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import box_convert

import detattack
from benchmarks.common import arguments, row, scratch, target
from detattack.core.boxes import extent
from detattack.core.pixels import Picture, to_pictures, to_tensor
from detattack.core.preparation import has_fast_bfloat16
from detattack.data.images import read_picture

MODEL = "facebook/detr-resnet-50"
AFOG_STEPS, AFOG_RATE, AFOG_CONFIDENCE = 10, 0.01, 0.5


def afog(detector: Any, picture: Picture, eps: float) -> Picture:
    """Signed steps on the Hungarian loss against the clean detections, weighted by a learned map of the pixels."""
    size, clean = (picture.shape[0], picture.shape[1]), to_tensor([picture])
    found, layout = detector.predict([picture])[0].confident(AFOG_CONFIDENCE), detector.layout(size)
    numbers = [detector.model.config.label2id[detector.names[label]] for label in found.labels]
    boxes = box_convert(torch.tensor(found.boxes) / torch.tensor(extent(size)), "xyxy", "cxcywh")
    labels = [{"class_labels": torch.tensor(numbers, dtype=torch.long), "boxes": boxes}]

    def projected(change: Tensor) -> Tensor:
        return (clean + change.clamp(-eps, eps)).clamp(0, 1) - clean

    change, attention = projected(torch.empty_like(clean).uniform_(-eps, eps)), torch.ones_like(clean)
    for _ in range(AFOG_STEPS):
        images = (clean + change).requires_grad_()
        inputs = detector.preprocessing.normalised(layout.place(images), layout)
        terms = detector.fast(**inputs, labels=labels).loss_dict
        classes, box = terms["loss_ce"], terms["loss_bbox"]
        (gradient,) = torch.autograd.grad(-(classes + box / (0.01 + box / (0.01 + classes))), images)
        effect = gradient * change
        change = projected(change - eps / 4 * (gradient * attention).sign())
        attention = attention - AFOG_RATE * (effect - effect.mean()) / effect.std()
        change = projected(attention * change)
    return to_pictures(clean + change)[0]


def subset(shared: Path, first: int, count: int, folder: Path) -> tuple[Path, list[Path]]:
    """An annotation file for `count` images by name from the `first`, and those images."""
    content = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text(encoding="utf-8"))
    images = sorted(content["images"], key=lambda image: image["file_name"])[first : first + count]
    objects = [each for each in content["annotations"] if each["image_id"] in {image["id"] for image in images}]
    (file := folder / "subset.json").write_text(json.dumps(content | {"images": images, "annotations": objects}))
    return file, [shared / "data/coco/val2017" / image["file_name"] for image in images]


@torch.no_grad()
def own_ap50(data: Path, files: list[Path]) -> float:
    """By transformers and pycocotools alone. A COCO image's name is its id."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL)
    processor, results = transformers.AutoImageProcessor.from_pretrained(MODEL), []
    for file in files:
        image = Image.open(file).convert("RGB")
        outputs = model(**processor(images=image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        boxes = box_convert(found["boxes"], "xyxy", "xywh")
        ids = torch.full_like(found["scores"], int(file.stem))
        results.append(torch.column_stack([ids, boxes, found["scores"], found["labels"]]).numpy())
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data)
        scoring = COCOeval(truth, truth.loadRes(np.concatenate(results)), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return scoring.stats[1]


def saved(files: list[Path], pictures: list[Picture], folder: Path) -> list[Path]:
    """Write the attacked `pictures` of `files` into `folder`."""
    folder.mkdir()
    for file, picture in zip(files, pictures):
        Image.fromarray(picture).save(folder / f"{file.stem}.png")
    return sorted(folder.iterdir())


def against_afog(data: Path, files: list[Path], folder: Path) -> None:
    eps = 2 / 255
    attacker = detattack.Attacker(f"hf:{MODEL}", eps=eps, device="cpu")
    methods = {"untargeted": lambda p: attacker([p])[0], "AFOG": lambda p: afog(attacker.detector, p, eps)}
    attacked: dict[str, list[Picture]] = {name: [] for name in methods}
    spent = dict.fromkeys(methods, 0.0)
    torch.manual_seed(0)
    for number, picture in enumerate(map(read_picture, files)):
        for name in sorted(methods, reverse=number % 2 == 1):  # in turn, since the first sets up the kernels for a size
            start = time.process_time()
            attacked[name].append(methods[name](picture))
            spent[name] += time.process_time() - start
    left = {name: own_ap50(data, saved(files, attacked[name], folder / name)) for name in methods}
    for name in methods:
        row(name, "at 2/255: AP50 left, s/image", left[name], spent[name] / len(files))
    target("AP50 left, over AFOG's", left["untargeted"] / left["AFOG"], at_most=0.25)
    target("time, over AFOG's", spent["untargeted"] / spent["AFOG"], at_most=1)
    options = {"image_root": files[0].parent, "out": folder / "report", "quiet": True}
    report = detattack.evaluate(f"hf:{MODEL}", data, folder / "untargeted", **options)
    for key, own in (("clean", own_ap50(data, files)), ("adversarial", left["untargeted"])):
        row(key, "AP50 in our report, and by transformers' own prediction", report[key]["ap50"], own)
        target("distance", abs(report[key]["ap50"] - own), at_most=0.003)


def vanishing(data: Path, files: list[Path], folder: Path) -> None:
    options = {"image_root": files[0].parent, "out": folder / "vanishing", "quiet": True}
    start = time.process_time()
    report = detattack.attack_detector(f"hf:{MODEL}", data, attack="vanishing", **options)
    row("vanishing", "at 8/255: clean AP50, attacked AP50", report["clean"]["ap50"], report["adversarial"]["ap50"])
    row("vanishing", "outcomes, s/image", report["outcomes"], (time.process_time() - start) / len(files))
    target("ASR", report["asr"], at_least=0.97)


def step(data: Path, files: list[Path], folder: Path) -> None:
    """What AFOG gains by running on our network: one gradient there, and on transformers' model under autocast."""
    detector: Any = detattack.Attacker(f"hf:{MODEL}", device="cpu").detector
    stock = transformers.AutoModelForObjectDetection.from_pretrained(MODEL).requires_grad_(False)
    pixels = detector.preprocessing([read_picture(files[0])])["pixel_values"]
    pixels = pixels.contiguous(memory_format=torch.channels_last).requires_grad_()
    for name, network in (("ours", detector.fast), ("stock", stock)):
        times = []
        for _ in range(3):
            start = time.process_time()
            with torch.autocast("cpu", torch.bfloat16, enabled=network is stock and has_fast_bfloat16(pixels.device)):
                total = network(pixels).logits.float().sum()
            torch.autograd.grad(total, pixels)
            times.append(time.process_time() - start)
        row(name, "s for one gradient, the best of three", min(times))


PARTS = {"untargeted": against_afog, "vanishing": vanishing, "step": step}

if __name__ == "__main__":
    args = arguments(__doc__, list(PARTS), first=0, count=7)
    with scratch() as out:
        for part in args.parts:
            PARTS[part](*subset(args.shared, args.first, args.count, out), out)
