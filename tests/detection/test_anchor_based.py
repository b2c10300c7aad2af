"""YOLOv5 and its forks, against the plain forward passes in `fork/`."""

from argparse import Namespace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

import detattack
from detattack import InputError
from detattack.core.boxes import Detections, Objects
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.yolo.checkpoints import importing_from
from tests.conftest import calm
from tests.detection.yolo_models import (
    CPU,
    NOISE,
    SIDE,
    adapter,
    assert_same_rows,
    assert_yields,
    confident,
    ours,
    write_noise,
)
from tests.devices.imitation import waits_of_a_step

FORK = Path(__file__).with_name("fork")
WIDE = list(np.random.default_rng(0).integers(256, size=(2, 96, 160, 3), dtype=np.uint8))
"""Large enough for several Swin windows."""


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    """Gives, for a kind of fork, the live model and its checkpoint as YOLOv5 writes one."""

    def changed(common):
        conv = common.Conv(32, 32)
        conv.extra = nn.Conv2d(32, 32, 1)
        return conv

    blocks = {
        "tph-cbam": lambda common: nn.Sequential(
            common.SPP(32), common.C3TR(32, common.TransformerBlock(16)), common.CBAM(32)
        ),
        "tph-swin": lambda common: common.C3STR(32, common.SwinTransformerBlock(16)),
        "stock": lambda common: common.C3(32, common.Conv(16, 16, 3)),
        "new-layer": lambda common: common.Gate(32),
        "changed-layer": changed,
        "grouped": lambda common: common.Grouped(),
        "strided": lambda common: common.Strided(),
        "tapped": lambda common: common.Tapped(32, 32),
    }

    inputs = to_tensor(NOISE).contiguous()

    @cache
    def make(kind):
        torch.manual_seed(0)
        with importing_from(FORK):
            from models import common, yolo

            block = blocks.get(kind, lambda common: nn.Identity())
            model = calm(yolo.Model(lambda: block(common), getattr(yolo, kind, yolo.Detect)), inputs)
            head = model.model[-1]
            if hasattr(head, "anchors"):
                outputs, channel = (
                    [*head.m, *([head.det.det] if kind == "CLLADetect" else [])],
                    torch.arange(4 * head.no),
                )
                confident(model, inputs, outputs, channel % head.no == 4, mean=-5.0)
                confident(model, inputs, outputs, channel % head.no > 4, mean=-0.5)
            else:
                confident(model, inputs, [*head.cv3, *getattr(head, "cv5", [])])
            path = tmp_path_factory.mktemp(kind) / "best.pt"
            torch.save({"model": None, "ema": model.half(), "best_fitness": np.array([0.1])}, path)
        return model.float(), path

    return make


@torch.no_grad()
def own_output(model, pictures):
    """Corners and class scores, by the fork's own decoding."""
    output = model(to_tensor(pictures).contiguous())[0]
    if hasattr(model.model[-1], "anchors"):
        return box_convert(output[..., :4], "cxcywh", "xyxy"), output[..., 4:5] * output[..., 5:8]
    rows = (output[1] if isinstance(output, list) else output).transpose(1, 2)
    return box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:]


def own_rows(model, iou=0.7, most=500, agnostic=False):
    boxes, scores = (part[0] for part in own_output(model, NOISE[:1]))
    scores, labels = scores.max(1)
    kept = batched_nms(boxes, scores, labels * (not agnostic), iou)
    kept = kept[scores[kept] > 0.001][:most]
    return torch.column_stack([boxes.clamp(min=0).minimum(torch.tensor([SIDE, 64] * 2)), scores, labels])[kept].numpy()


def assert_same_candidates(detector, model):
    (head,) = detector.candidates(to_tensor(WIDE), detector.layout((96, 160)))
    boxes, scores = own_output(model, WIDE)
    assert torch.allclose(head.logits.sigmoid(), scores, atol=1e-3)
    assert torch.allclose(head.boxes, boxes, atol=0.05)


@pytest.mark.parametrize("kind", ["stock", "tph-cbam", "tph-swin", "CLLADetect", "Segment"])
def test_checkpoints_load_without_their_source(forks, kind):
    model, path = forks(kind)
    for source in (model, path):
        detector = adapter(source, imgsz=SIDE)
        assert_same_candidates(detector, model)
        assert_same_rows(ours(detector), own_rows(model))
    if kind.startswith("tph"):
        detattack.check_detector(detector, NOISE[:1])
    else:
        assert_yields(detector)


@pytest.mark.parametrize(
    ("kind", "named"),
    [("new-layer", r"models\.common\.Gate"), ("changed-layer", r"2\.extra"), ("DDetect", r"models\.yolo\.DDetect")],
)
def test_a_forks_own_layers_need_its_source_or_its_live_module(forks, kind, named):
    model, path = forks(kind)
    with pytest.raises(InputError, match=f"best.pt.*{named}.*--model-code"):
        load_detector(path, CPU)
    assert_same_candidates(adapter(path, model_code=FORK), model)
    hub = nn.Module()  # AutoShape around DetectMultiBackend
    hub.model = nn.Module()
    hub.model.model, hub.classes = model, model.names
    assert_same_candidates(adapter(hub), model)


@pytest.mark.parametrize("kind", ["DDetect", "DualDDetect", "TemperedDetect"])
def test_an_anchor_free_fork_predicts_with_its_own_main_head_and_yields(forks, kind):
    model, path = forks(kind)
    for detector in (adapter(model, imgsz=SIDE), adapter(path, model_code=FORK, imgsz=SIDE)):
        assert_same_candidates(detector, model)
        assert_same_rows(ours(detector), own_rows(model))
    assert bool(detector.loss_parts) == (kind != "TemperedDetect")
    assert_yields(detector, ["", "tog-"] if detector.loss_parts else [""])


@pytest.mark.parametrize("kind", ["CLLADetect", "TemperedDetect"])
def test_auto_runs_on_a_fork(forks, tmp_path, kind):
    options = {"attack": "auto", "eps": 32 / 255, "imgsz": SIDE, "out": tmp_path / "run", "quiet": True}
    report = detattack.attack_detector(forks(kind)[0], write_noise(tmp_path / "data"), **options)
    assert report["clean"]["ap50"] > 0.99
    assert report["adversarial"]["ap50"] < report["results"][0]["auto"]["ap50"]["noise"] / 3


@pytest.mark.parametrize(
    ("kind", "channels_last", "folded"),
    [("new-layer", True, True), ("grouped", False, True), ("strided", False, True), ("tapped", True, False)],
)
def test_a_layer_that_a_faster_copy_would_break_is_run_plainly(forks, kind, channels_last, folded):
    model, _ = forks(kind)
    detector = adapter(model, imgsz=SIDE)
    assert_same_candidates(detector, model)
    assert_same_rows(ours(detector), own_rows(model))
    assert detector.model.model[1].conv.weight.is_contiguous() != channels_last
    assert isinstance(detector.model.model[1].bn, nn.Identity) == folded


@pytest.mark.parametrize("opt", [{"imgsz": 90}, Namespace(imgsz=96), {"img_size": [640, 96]}])
def test_a_checkpoint_runs_at_the_size_that_it_was_trained_at(forks, tmp_path, opt):
    with importing_from(FORK):
        torch.save({**torch.load(forks("stock")[1], weights_only=False), "opt": opt}, tmp_path / "a.pt")
    assert_same_rows(ours(adapter(tmp_path / "a.pt")), own_rows(forks("stock")[0]))
    assert adapter(tmp_path / "a.pt", imgsz=128).settings["imgsz"] == 128


def test_a_single_class_checkpoint_with_its_data_sets_names_reports_one_class(forks, tmp_path):
    with importing_from(FORK):
        torch.save(
            {**torch.load(forks("stock")[1], weights_only=False), "opt": {"single_cls": True}}, tmp_path / "a.pt"
        )
    detector, expected = adapter(tmp_path / "a.pt", imgsz=SIDE), own_rows(forks("stock")[0], agnostic=True)
    expected[:, 5] = 0
    assert detector.names == ["item"]
    assert_same_rows(ours(detector), expected)
    detattack.check_detector(detector, NOISE[:1])


def test_a_hub_model_predicts_with_its_own_settings(forks):
    model, _ = forks("stock")
    with importing_from(FORK):
        from models.common import AutoShape
    hub = AutoShape(model)
    assert_same_rows(ours(adapter(hub, imgsz=SIDE)), own_rows(model, iou=0.45, most=1000))
    hub.iou, hub.max_det, hub.agnostic = 0.2, 40, True
    assert_same_rows(ours(adapter(hub, imgsz=SIDE)), own_rows(model, 0.2, 40, agnostic=True))
    assert_same_rows(ours(adapter(hub, imgsz=SIDE, iou=0.6, max_det=7)), own_rows(model, 0.6, 7, agnostic=True))


def test_like_val_follows_yolov5s_own_val(forks):
    detector = adapter(forks("stock")[0], like_val=True)
    assert detector.settings == {"imgsz": 640, "iou": 0.6, "max_det": 300, "multi_label": True, "like_val": True}
    layout = detector.layout((765, 1361))  # 359.7 rows are rounded up; 11.24 and 20 strides gain a half
    assert (layout.size, layout.padded, layout.top, layout.left) == ((360, 640), (384, 672), 12, 16)
    assert (layout.interpolation, detector.layout((100, 100)).interpolation) == ("area", "bilinear")
    detattack.check_detector(
        adapter(forks("stock")[0], like_val=True, imgsz=SIDE), [NOISE[0].repeat(2, 0).repeat(2, 1)]
    )


def test_layers_that_an_old_torch_saved_get_their_missing_attributes(forks, tmp_path):
    with importing_from(FORK):
        content = torch.load(forks("tph-swin")[1], weights_only=False)
        for module in content["ema"].modules():
            vars(module).pop("approximate", None)
        torch.save(content, tmp_path / "a.pt")
    assert_same_candidates(adapter(tmp_path / "a.pt"), forks("tph-swin")[0])


def test_the_loss_of_an_image_does_not_depend_on_its_batch(forks):
    detector = adapter(forks("stock")[1], imgsz=160)
    targets = [
        Objects.as_fractions(Detections.of(rows), (1, 1), CPU)
        for rows in ([[20.0, 20, 45, 50, 1, 2], [100, 30, 112, 41, 1, 0]], [])
    ]
    layout, rng = detector.layout((96, 160)), Randomness.seeded(0, "ab")
    together = detector.losses(to_tensor(WIDE), layout, targets, rng)
    alone = detector.losses(to_tensor(WIDE[:1]), layout, targets[:1], rng)
    for part in ("box", "objectness", "class"):
        assert together[part][0].item() == pytest.approx(alone[part].item(), rel=1e-4)
        assert (together[part][1] > 0) == (part == "objectness")


@pytest.mark.parametrize("attack", ["untargeted", "tog-untargeted"])
def test_a_step_never_waits_for_a_gpu(forks, cards, attack):
    assert waits_of_a_step(cards, forks("stock")[1], WIDE[0], attack=attack, imgsz=160) == []
