"""Tiny random models with each of ultralytics' heads, and what the YOLO tests ask of any adapter."""

from types import SimpleNamespace

import numpy as np
import torch
import yaml
from PIL import Image
from torch import nn

import detattack
from detattack import Attacker, Model
from detattack.core.boxes import iou
from detattack.core.pixels import to_tensor
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import predictions
from detattack.detection.adapters.yolo import compat  # noqa: F401  (which imports ultralytics quietly)
from tests.conftest import calm

# isort: split
from ultralytics import RTDETR, YOLO
from ultralytics.nn.tasks import WorldModel

CPU = torch.device("cpu")
NAMES = ["car", "truck", "bus"]
SIDE = 96
NOISE = list(np.random.default_rng(0).integers(256, size=(4, 64, SIDE, 3), dtype=np.uint8))
"""High contrast, so that a budget is small beside it and an untrained network stays nearly linear."""

_HEADS = {
    "Detect": ["nc"],
    "Segment": ["nc", 8, 16],
    "Pose": ["nc", [2, 3]],
    "OBB": ["nc", 1],
    "RTDETRDecoder": ["nc", 32, 40, 2, 2, 2, 32],
    "WorldDetect": ["nc", 512, True],
}


def tiny(folder, head="Detect", *, nms_free=False, channels=3):
    """A live ultralytics model of five layers and a head, which detects a few objects in `NOISE`."""
    design = {
        "nc": len(NAMES),
        "kpt_shape": [2, 3],
        "backbone": [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)],
        "head": [[[2, 3, 4], 1, head, list(_HEADS[head.removesuffix("26")])]],
        **({"end2end": True, "reg_max": 1} if nms_free else {"reg_max": 4}),
    }
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(design))
    torch.manual_seed(0)
    model = (RTDETR if head == "RTDETRDecoder" else YOLO)(path) if head != "WorldDetect" else _world(folder, design)
    network, last = model.model, model.model.model[-1]
    if channels != 3:
        network.model[0].conv = nn.Conv2d(channels, 16, 3, 2, 1, bias=False)
        network.yaml["channels"] = channels
    network.names, model.overrides["imgsz"] = dict(enumerate(NAMES)), SIDE
    for name, module in last.named_modules():
        if name.startswith("one2one") and isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.roll(1, 1)  # as built, the two heads are equal
    inputs = to_tensor(NOISE).repeat(1, 2, 1, 1)[:, :channels]
    calm(network, inputs)
    if head == "RTDETRDecoder":
        for part in (last.enc_bbox_head, *last.dec_bbox_head):
            nn.init.normal_(part.layers[-1].weight, std=0.05)  # as built, no box depends on the image
        confident(network, inputs, [last.dec_score_head[-1]])
    elif head == "WorldDetect":
        for part in last.cv4:
            part.bias.data.fill_(-4)
            part.logit_scale.data.fill_(0)
    else:
        confident(network, inputs, [level[-1] for level in [*last.cv3, *getattr(last, "one2one_cv3", [])]])
    return model


def _world(folder, design):
    """With random text features, which a real model keeps from `set_classes`."""
    torch.save({"model": WorldModel(design, nc=len(NAMES), verbose=False)}, folder / "tiny-world.pt")
    return YOLO(folder / "tiny-world.pt")


@torch.no_grad()
def confident(network, inputs, layers, channels=slice(None), mean=-4.0):
    """Rescale the last layers of the scores, so that a few candidates pass 0.25 and most do not."""

    def rescale(layer, _, output):
        values = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)[channels]
        gain = 1.7 / values.std(1)
        layer.weight[channels] *= gain.view(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias[channels] = (layer.bias[channels] - values.mean(1)) * gain + mean

    hooks = [layer.register_forward_hook(rescale) for layer in layers]
    network(inputs)
    for hook in hooks:
        hook.remove()


def saved(model, path, **entries):
    torch.save({"model": model.model, "train_args": {"imgsz": SIDE}, **entries}, path)
    return path


def adapter(source, **settings):
    return load_detector(Model(source, **{"precision": "float32"} | settings), CPU)


def table(found):
    """Rows of a box, upright or oriented, its score and its class."""
    return np.column_stack([found.shapes, found.scores, found.labels])


def ours(detector, picture=NOISE[0]):
    return table(predictions(detector, [picture])[0])


def theirs(model, picture=NOISE[0], **settings):
    usual = {name: model.overrides.get(name, ours) for name, ours in (("iou", 0.7), ("max_det", 500))}
    usual |= {"conf": 0.001, "verbose": False}
    (result,) = model.predict(np.ascontiguousarray(picture[..., ::-1]), **usual | settings)
    return (result.boxes if result.obb is None else result.obb).data.numpy()


def assert_same_rows(first, second, misses=0):
    """In any order, since rounding may swap two nearly equal scores."""
    assert first.shape == second.shape and len(first)
    weights = np.ones(first.shape[1])
    weights[-2] = 100  # the score
    assert ((np.abs(first[:, None] - second) * weights).max(2).min(1) > 0.02).sum() <= misses


def assert_yields(detector, prefixes=("", "tog-")):
    """The adapter keeps the contract, and each attack does to its detections what the attack's name says."""
    detattack.check_detector(detector, NOISE[:1])

    (clean,) = predictions(detector, NOISE[:1])
    objects = clean.confident(0.25)
    assert len(objects) >= 2

    def scores(found):
        """The objects' mean score under their own class and under another, and the sum of all confident scores."""
        near = (iou(objects.shapes, found.shapes) >= 0.5) * found.scores
        same = objects.labels[:, None] == found.labels
        own, other = ((near * kind).max(1, initial=0).mean() for kind in (same, ~same))
        return SimpleNamespace(own=own, other=other, total=found.confident(0.25).scores.sum())

    def after(attack):
        return scores(predictions(detector, Attacker(detector, attack=attack, eps=32 / 255, steps=4)(NOISE[:1]))[0])

    before = scores(clean)
    for prefix in prefixes:
        wrong = after(prefix + "untargeted")  # a training loss also rises with false objects
        assert wrong.own < 0.9 * before.own or (prefix and wrong.total > 1.5 * before.total)
        assert after(prefix + "vanishing").total < 0.4 * before.total
        assert after(prefix + "fabrication").total > 1.5 * before.total
        mislabelled = after(prefix + "mislabel")
        assert (
            mislabelled.other > before.other and mislabelled.other - mislabelled.own > before.other - before.own + 0.1
        )


def write_noise(folder, count=1):
    folder.mkdir(parents=True)
    for number, picture in enumerate(NOISE[:count]):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return folder
