"""Each of ultralytics' heads against ultralytics' own prediction and loss."""

import copy

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

import detattack
from detattack import InputError, Model
from detattack.core.boxes import Detections, Objects, enclosing
from detattack.core.pixels import resize, to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Layout
from tests.conftest import calm
from tests.detection.yolo_models import (
    CPU,
    NOISE,
    SIDE,
    adapter,
    assert_same_rows,
    assert_yields,
    ours,
    saved,
    theirs,
    tiny,
    write_noise,
)
from tests.devices.imitation import waits_of_a_step

# isort: split
from ultralytics.cfg import get_cfg
from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import Ensemble, YOLOEModel

HEADS = ["Detect", "Segment", "Pose", "OBB", "RTDETRDecoder", "WorldDetect"]
NMS_FREE = ["Detect", "Segment26", "Pose26", "OBB26"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def get(head, nms_free=False):
        if (head, nms_free) not in made:
            made[head, nms_free] = tiny(tmp_path_factory.mktemp(head), head, nms_free=nms_free)
        return copy.deepcopy(made[head, nms_free])

    return get


@pytest.mark.parametrize("head", HEADS)
def test_a_head_predicts_as_ultralytics_does_and_yields(models, tmp_path, head):
    model = models(head)
    for source in (saved(model, tmp_path / "a.pt"), model):
        detector = adapter(source)
        # On a small picture whose padding splits a cell, ultralytics takes a short cut that blurs the masks.
        for picture in (NOISE[0], resize(NOISE[1], (262, 150))):
            assert_same_rows(ours(detector, picture), theirs(model, picture))
    assert_yields(detector)


@pytest.mark.parametrize("head", ["Segment", "Pose", "OBB", "RTDETRDecoder"])
def test_auto_runs_on_a_head(models, tmp_path, head):
    report = detattack.attack_detector(
        models(head),
        write_noise(tmp_path / "data"),
        attack="auto",
        eps=24 / 255,
        out=tmp_path / "run",
        quiet=True,
    )
    assert report["clean"]["ap50"] > 0.99 and report["adversarial"]["ap50"] < 0.2


@pytest.mark.parametrize("head", NMS_FREE)
def test_either_head_can_be_chosen(models, tmp_path, head):
    model = models(head, nms_free=True)
    path = saved(model, tmp_path / "a.pt")
    usual, nms_free = adapter(path), adapter(path, head="one-to-one")
    assert_same_rows(ours(usual), theirs(copy.deepcopy(model)))
    assert_same_rows(ours(nms_free), theirs(copy.deepcopy(model), nms=False))
    assert "head" not in usual.settings and nms_free.settings["head"] == "one-to-one"
    detattack.check_detector(nms_free, NOISE[:1])


def test_a_live_model_keeps_the_head_that_it_was_told_to_use(models):
    told, used, fused = (models("Detect", nms_free=True) for _ in range(3))
    told.overrides["nms"] = False
    expected = theirs(used, nms=False)
    fused.model.end2end = True
    fused.fuse()
    for model in (told, used, fused):
        assert_same_rows(ours(adapter(model)), expected)
    assert_same_rows(ours(adapter(told, head="one-to-many")), theirs(models("Detect", nms_free=True)))
    assert_yields(adapter(told))
    with pytest.raises(InputError, match="no one-to-many head, only one-to-one"):
        adapter(fused, head="one-to-many")


@pytest.mark.parametrize(("head", "lacking"), [("Detect", "one-to-one"), ("RTDETRDecoder", "one-to-many")])
def test_a_head_that_the_model_lacks_is_refused(models, head, lacking):
    with pytest.raises(InputError, match=f"it has no {lacking} head"):
        adapter(models(head), head=lacking)


TURNED = torch.tensor([[40.0, 30, 44, 20, 0.5], [70, 36, 30, 24, 2.0]])


@pytest.mark.parametrize(
    ("head", "nms_free"),
    [("Detect", False), ("Detect", True), ("OBB", False), ("OBB26", True), ("RTDETRDecoder", False)],
)
def test_the_native_loss_is_ultralytics_own(models, head, nms_free):
    model, oriented, inputs = models(head, nms_free), head.startswith("OBB"), to_tensor(NOISE[:2])
    detector = adapter(model, head="one-to-one" if nms_free else None)
    labels, scale = torch.tensor([2, 0]), torch.tensor([SIDE, 64, SIDE, 64, 1])
    found = Detections(enclosing(TURNED), [1, 1], labels, TURNED if oriented else None)
    targets = [Objects.as_fractions(each, (1, 1), CPU) for each in (found, found[:0])]
    layout = Layout((64, SIDE), (64, SIDE))
    parts = detector.losses(inputs, layout, targets, Randomness.seeded(0, "ab"))

    network = model.model
    network.args, network.nc = get_cfg(), 3
    boxes = TURNED / scale if oriented else box_convert(enclosing(TURNED), "xyxy", "cxcywh") / scale[:4]
    for image, count in enumerate((2, 0)):
        batch = {"batch_idx": torch.zeros(count), "cls": labels[:count].float(), "bboxes": boxes[:count]}
        batch["img"] = inputs[image, None].contiguous()
        if head == "RTDETRDecoder":
            last = network.model[-1]
            network.training = last.training = last.decoder.training = True
            last.num_denoising = 0
            expected = network.loss(batch)[0]
        else:
            criterion, output = network.init_criterion(), network(batch["img"])[1]
            expected = (criterion.one2one(output["one2one"], batch) if nms_free else criterion(output, batch))[0].sum()
        assert (parts["box"] + parts["class"])[image].item() == pytest.approx(expected.item(), rel=1e-3)
        assert (parts["box"][image] > 0) == bool(count)


def test_oriented_nms_stops_at_max_det_without_changing_its_choice(models):
    model, picture = models("OBB"), np.vstack([np.hstack(NOISE[:2]), np.hstack(NOISE[2:])])
    assert_same_rows(
        ours(adapter(model, imgsz=192, max_det=300, iou=0.9), picture),
        theirs(model, picture, imgsz=192, max_det=300, iou=0.9),
    )


def test_rtdetr_has_gradients_after_predicting_in_inference_mode(models):
    detector = adapter(models("RTDETRDecoder"))
    with torch.inference_mode():
        detector.predict(NOISE[:1])
    detattack.check_detector(detector, NOISE[:1])


def test_rtdetrs_gradient_is_the_slope_of_its_scores(models):
    detector = adapter(models("RTDETRDecoder"))
    layout = detector.layout((64, SIDE))
    inputs = layout.place(to_tensor(NOISE[:1])).requires_grad_()
    found = Objects.as_fractions(Detections([[20, 20, 60, 50]], [1], [1]), (1, 1), CPU)

    def best(images):
        return detector.candidates(images, layout)[0].logits.max()

    def box_loss(images):
        return detector.losses(images, layout, [found], Randomness.seeded(0, "a"))["box"].sum()

    for value in (best, box_loss):
        (gradient,) = torch.autograd.grad(value(inputs), inputs)
        step = 2e-3 * gradient / gradient.norm()
        slope = (value(inputs + step) - value(inputs - step)) / 2
        assert slope.item() == pytest.approx((gradient * step).sum().item(), rel=0.05)


def test_a_yoloe_needs_its_prompts():
    design = {"nc": 3, "backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 5}
    torch.manual_seed(0)
    network = YOLOEModel(design | {"head": [[[2, 3, 4], 1, "YOLOEDetect", ["nc", 512, True]]]}, verbose=False)
    with pytest.raises(InputError, match=r"no prompts.*set_classes"):
        adapter(network)
    network.pe = torch.randn(1, 3, 512)
    detector, inputs = adapter(calm(network, to_tensor(NOISE))), to_tensor(NOISE[:1])
    (head,) = detector.candidates(inputs, detector.layout((64, SIDE)))
    assert torch.allclose(head.logits, network(inputs)[1]["scores"].transpose(1, 2), atol=1e-3)
    detattack.check_detector(adapter(network, imgsz=SIDE), NOISE[:1])


class ChangedDetect(Detect):
    """A fork's head."""

    def forward(self, features):
        return super().forward([level.flip(1) for level in features])


def test_a_forks_head_keeps_both_heads_of_the_one_that_it_changes(models):
    model = models("Detect", nms_free=True)
    model.model.model[-1].__class__ = ChangedDetect
    assert_same_rows(ours(adapter(model)), theirs(copy.deepcopy(model)))
    detector = adapter(model, head="one-to-one")
    assert_same_rows(ours(detector), theirs(model, nms=False))
    assert detector.loss_parts == ("box", "class")
    detattack.check_detector(detector, NOISE[:1])


def test_an_ensemble_goes_through_one_nms(models, tmp_path):
    model, other = models("Detect"), models("Detect")
    other.model.model[0].conv.weight.data = other.model.model[0].conv.weight.data.flip(1)
    both = Ensemble().extend([model.model, other.model])
    both.names, both.stride = model.model.names, model.model.stride
    alone = ours(adapter(model))
    torch.save({"model": both, "train_args": {"imgsz": SIDE}}, tmp_path / "a.pt")
    detector = adapter(tmp_path / "a.pt")
    assert_same_rows(ours(detector), theirs(type(model)(tmp_path / "a.pt")))
    assert ours(detector)[:, 4].sum() > 1.2 * alone[:, 4].sum()
    assert_yields(detector, prefixes=["tog-"])
    with pytest.raises(InputError, match="ensemble must"):
        detattack.Attacker(Model(Ensemble().extend([model.model, models("OBB").model])))


def test_an_ensemble_on_a_gpu(models, cards):
    members = [models("Detect").model for _ in range(2)]
    both = Ensemble().extend(members)
    both.names, both.stride = members[0].names, members[0].stride
    assert waits_of_a_step(cards, both, NOISE[0], imgsz=SIDE) == []


@pytest.mark.parametrize(("head", "nms_free"), [*((head, False) for head in HEADS), ("Detect", True)])
def test_on_a_gpu(models, cards, head, nms_free):
    options = {"head": "one-to-one"} if nms_free else {}
    waits = waits_of_a_step(cards, models(head, nms_free), NOISE[0], attack="tog-untargeted", **options)
    assert bool(waits) == (head in ("OBB", "RTDETRDecoder"))  # all of them in ultralytics' own code
