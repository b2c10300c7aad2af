import copy
from functools import cache, partial

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn, ssd, ssdlite
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

import detattack
from detattack import Attacker, InputError, Model, check_detector
from detattack.cli import main
from detattack.core.boxes import Objects
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness, global_seed
from detattack.detection.adapters import load_detector
from tests.conftest import change, rows_of
from tests.detection.families import (
    CPU,
    assert_attacks_move_the_scores,
    assert_same_rows,
    frameworks_imported_by,
    head_of,
    scene,
    snapshot,
)

KINDS = ["faster", "mask", "keypoint", "retinanet", "fcos", "ssd", "ssdlite"]
WIDTH = 32


def backbone():
    def stage(inputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, stride, 1, bias=False), FrozenBatchNorm2d(8), nn.Softplus(4))

    body = nn.Sequential(stage(3, 2), stage(8, 4), stage(8, 2))
    return BackboneWithFPN(body, {"1": "0", "2": "1"}, [8, 8], WIDTH)


def two_stage(kind, labels):
    options = {
        "rpn_anchor_generator": anchor_utils.AnchorGenerator([(16,), (32,), (48,)], [(0.5, 1, 2)] * 3),
        "rpn_post_nms_top_n_test": 30,
        "rpn_post_nms_top_n_train": 40,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 9, 32),
        "box_predictor": faster_rcnn.FastRCNNPredictor(32, labels),
        "min_size": 64,
        "max_size": 90,
    }
    if kind == "mask":
        options |= {"mask_head": nn.Identity(), "mask_predictor": mask_rcnn.MaskRCNNPredictor(WIDTH, 4, labels)}
    if kind == "keypoint":
        options |= {"keypoint_head": nn.Identity(), "keypoint_predictor": keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 2)}
    model = {"faster": detection.FasterRCNN, "mask": detection.MaskRCNN, "keypoint": detection.KeypointRCNN}[kind]
    return model(backbone(), **options)


def one_stage(kind, labels):
    if kind in ("retinanet", "fcos"):
        anchors = anchor_utils.AnchorGenerator([(8,), (16,), (32,)], [(1.0,)] * 3)
        model = detection.RetinaNet if kind == "retinanet" else detection.FCOS
        return model(backbone(), labels, 64, 90, anchor_generator=anchors, score_thresh=0.001)
    anchors = anchor_utils.DefaultBoxGenerator([[2]] * 3)
    sizes = [WIDTH] * 3, anchors.num_anchors_per_location(), labels
    head = ssd.SSDHead(*sizes) if kind == "ssd" else ssdlite.SSDLiteHead(*sizes, partial(nn.BatchNorm2d, eps=1e-3))
    return ssd.SSD(backbone(), anchors, (80, 64), labels, head=head)


def build(kind="faster", labels=4):
    torch.manual_seed(0)
    model = (two_stage if kind in KINDS[:3] else one_stage)(kind, labels)
    for name, part in model.named_modules():
        if isinstance(part, nn.Conv2d | nn.Linear):  # as built, the heads hardly respond to the image
            part.weight.data.normal_(0, (0.1 if "bbox" in name else 1.2) / part.weight[0].numel() ** 0.5)
    if kind.startswith("ssd"):  # as in a trained model, the background leads
        for level in model.head.classification_head.module_list:
            list(level.modules())[-1].bias.data[::labels] = 3
    return model.eval()


built = cache(build)


@cache
def adapter(kind):
    return load_detector(Model(built(kind), precision="float32"), CPU)


def own_rows(model, picture, names):
    with torch.no_grad():
        (found,) = model([torch.from_numpy(picture).permute(2, 0, 1) / 255])
    labels = torch.tensor([names.index(str(label)) for label in found["labels"].tolist()])
    return torch.column_stack([found["boxes"], found["scores"], labels]).numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_predicts_as_torchvision_does_and_keeps_the_contract(kind):
    for picture in (scene(), scene((150, 70))):
        assert_same_rows(rows_of(adapter(kind), picture), own_rows(built(kind), picture, adapter(kind).names))
    check_detector(adapter(kind), [scene()])
    check_detector(load_detector(Model(built(kind), precision="bfloat16"), CPU), [scene()])
    best = head_of(adapter(kind), scene()).logits.max().sigmoid().item()
    assert best == pytest.approx(rows_of(adapter(kind), scene())[0, 4], rel=1e-3)


@pytest.mark.parametrize("kind", ["faster", "retinanet", "fcos", "ssd", "ssdlite"])
def test_every_kind_yields_to_the_attacks(kind):
    assert_attacks_move_the_scores(adapter(kind), scene())


@pytest.mark.parametrize("kind", ["faster", "retinanet", "fcos", "ssd"])
def test_the_loss_is_that_of_torchvision(kind):
    detector, images = adapter(kind), to_tensor([scene((64, 80))])
    box, label = torch.tensor([[16.0, 12, 44, 48]]), torch.tensor([detector.names.index("2")])
    parts = detector.losses(
        images, detector.layout((64, 80)), [Objects(box, torch.ones(1), label)], Randomness.seeded(0, "a")
    )
    model = copy.deepcopy(built(kind)).train()
    model.transform.eval()  # in training, it draws a size
    with global_seed(Randomness.seeded(0, "a").seeds()[0], CPU):
        own = model(list(images), [{"boxes": box, "labels": torch.tensor([2])}])
    for part, words in (("class", ["classifi"]), ("box", ["_reg"]), ("objectness", ["objectness", "ctrness"])):
        wanted = sum(value.item() for name, value in own.items() if any(word in name for word in words))
        assert float(parts.get(part, 0)) == pytest.approx(wanted, rel=1e-3)


def test_the_two_stage_methods_are_the_models_own():
    detector, model, images = adapter("faster"), built("faster"), to_tensor([scene((64, 80))])
    layout, batch = detector.layout((64, 80)), model.transform(list(images))[0]
    features = model.backbone(batch.tensors)
    (wanted,) = model.rpn(batch, features)[0]
    (proposals,) = detector.propose(images, layout, 1000, 0.7)
    assert len(proposals) > 30
    assert proposals.boxes[:30].numpy() == pytest.approx(wanted.numpy(), abs=0.01)
    assert len(detector.propose(images, layout, 1000, 0.2)[0]) < len(proposals)
    heads = model.roi_heads
    logits = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, [wanted], [(64, 80)])))[0]
    assert torch.allclose(detector.score_boxes(images, layout, [wanted])[0], logits[:, [1, 2, 3, 0]], atol=1e-3)
    assert torch.allclose(detector.features(images)[0], features["0"], atol=1e-3)
    for attack in ("dag", "rap", "poa"):
        assert change(scene(), Attacker(detector, attack=attack, steps=2)([scene()])[0]).any()


@pytest.mark.parametrize(
    ("kind", "labels", "given", "names"),
    [
        ("ssd", 3, {}, ["1", "2"]),
        ("fcos", 3, {}, ["0", "1", "2"]),
        ("keypoint", 2, {}, ["person"]),
        ("ssd", 3, {"names": ["car", "bus"]}, ["car", "bus"]),
        ("ssd", 3, {"classes": ["nothing", "car", "bus"]}, ["car", "bus"]),
        ("ssd", 3, {"names": {0: "car", 1: "bus"}}, ["car", "bus"]),
        ("fcos", 3, {"names": {1: "car", 2: "bus"}}, ["car", "bus"]),
        ("fcos", 3, {"names": ["__background__", "car", "bus"]}, ["car", "bus"]),
        ("fcos", 3, {"names": ["van", "car", "bus"]}, ["van", "car", "bus"]),
    ],
)
def test_class_names(kind, labels, given, names):
    model = build(kind, labels)
    vars(model).update(given)
    assert load_detector(Model(model, precision="float32"), CPU).names == names


def test_names_that_do_not_fit_are_refused():
    model = build()
    for model.names in (["car"], {7: "car"}):
        with pytest.raises(InputError, match=r"FasterRCNN model: .*(but 1 class names|a name for 7)"):
            load_detector(model, CPU)


def test_a_stock_name_has_cocos_classes(monkeypatch):
    torch.manual_seed(0)
    weights = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None).state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *url, **options: weights)
    names = load_detector(Model("torchvision:ssdlite320_mobilenet_v3_large", precision="float32"), CPU).names
    assert (len(names), names[0], names[11], names[-1]) == (80, "person", "stop sign", "toothbrush")
    with pytest.raises(InputError, match="did you mean 'fcos_resnet50_fpn'"):
        load_detector("torchvision:fcos_resnet50", CPU)


def test_settings_reach_the_copy_and_leave_the_live_model_as_it_is():
    model = build("mask").train()
    before = snapshot(model)
    counts = [len(Attacker(model, **options).predict([scene()])[0]) for options in ({}, {"iou": 0.05}, {"max_det": 3})]
    assert counts[0] > counts[1] > counts[2] == 3
    assert snapshot(model) == before
    assert (model.roi_heads.nms_thresh, model.roi_heads.detections_per_img) == (0.5, 100)


def test_a_model_inside_another_module_is_refused_unless_that_is_a_parallel_wrapper():
    assert load_detector(nn.DataParallel(built("ssd")), CPU).names == ["1", "2", "3"]
    with pytest.raises(InputError, match="only holds a torchvision detector"):
        load_detector(nn.Sequential(built("ssd")), CPU)


def test_the_command_runs_it_and_pairs_its_numbers_only_by_the_class_map(scenes, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(f"import {__name__} as tests\nmodel = tests.built('ssd')\n")
    words = ["det", "--model", f"{tmp_path}/mine.py:model", "--data", str(scenes), "--limit", "2", "--quiet"]
    words += ["--attack", "auto", "--out", str(tmp_path / "auto")]
    assert main(words) != 0
    assert "--class-map" in capsys.readouterr().err
    assert main([*words, "--class-map", "1=car"]) == 0
    assert any("scored 1 as car" in note for note in detattack.load_run(tmp_path / "auto")["notes"])


def test_evaluate_does_not_take_an_ssd_for_a_classifier(scenes, tmp_path):
    options = {"model": built("ssd"), "data": scenes, "limit": 2, "class_map": "1=car", "quiet": True}
    attacked = detattack.attack_detector(attack="vanishing", steps=2, out=tmp_path / "run", **options)
    scored = detattack.evaluate(images=tmp_path / "run/images", out=tmp_path / "eval", **options)
    assert scored["outcomes"] == attacked["outcomes"]


def test_its_user_imports_no_other_framework():
    assert not frameworks_imported_by("import detattack.api, detattack.detection.adapters.torchvision.loading")


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu(cards, kind):
    assert (Attacker(built(kind), device="1", steps=2)(scene()) != scene()).any()
