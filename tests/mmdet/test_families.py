"""Each kind of head, as a small untrained build of a stock config, against the user's own model."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector
from mmengine.dataset import Compose
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from PIL import Image

import detattack
from detattack import Attacker, InputError
from detattack.core.boxes import Objects, sides
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters.mmdet import compat, configs
from detattack.detection.adapters.mmdet.base import as_detections
from detattack.detection.adapters.mmdet.loading import adapter_for
from detattack.hooks import AdversarialTrainingHook
from tests.conftest import ROOT, change
from tests.mmdet.conftest import LOAD, NOISE, PACK, RETINANET, live, noise_set, saved, small_config, use_data

BOX = torch.tensor([[20.0, 20, 80, 90]])
EVERY_PATH = [
    "detr/detr_r50_8xb2-150e_coco",
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco",
    "dino/dino-4scale_r50_8xb2-12e_coco",
    "gfl/gfl_r50_fpn_1x_coco",
    "tood/tood_r50_fpn_1x_coco",
    "htc/htc_r50_fpn_1x_coco",
    "yolo/yolov3_mobilenetv2_8xb24-320-300e_coco",
]
"""These also go through a whole run and both hooks."""
FULLY_TRIED = [
    *EVERY_PATH,
    "faster_rcnn/faster-rcnn_r50_fpn_1x_coco",
    RETINANET,
    "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco",
    "yolox/yolox_nano_8xb8-300e_coco",
    "rtmdet/rtmdet_tiny_8xb32-300e_coco",
    "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco",
]
FRAGILE = [
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco",
    "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco",
    "vfnet/vfnet_r50_fpn_1x_coco",
    "ddod/ddod_r50_fpn_1x_coco",
    "gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco",
    "detectors/cascade-rcnn_r50-sac_1x_coco",
    "sabl/sabl-faster-rcnn_r50_fpn_1x_coco",
]
"""Their layers break, or silently give other values, when they are folded or made channels-last."""
OTHER_DECODERS = [
    "centernet/centernet_r18_8xb16-crop512-140e_coco",
    "ddq/ddq-detr-4scale_r50_8xb2-12e_coco",
    "foveabox/fovea_r50_fpn_4xb4-1x_coco",
    "ld/ld_r18-gflv1-r101_fpn_1x_coco",
    "paa/paa_r50_fpn_1x_coco",
    "reppoints/reppoints-moment_r50_fpn_1x_coco",
    "sabl/sabl-retinanet_r50_fpn_1x_coco",
    "seesaw_loss/mask-rcnn_r50_fpn_seesaw-loss_random-ms-2x_lvis-v1",
    "sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco",
    "yolact/yolact_r50_1xb8-55e_coco",
    str(ROOT / "configs/mmdet/ecascade-rcnn_r50_visdrone.py"),
]


def heads_on(detector, images):
    layout = detector.layout(NOISE.shape[:2])
    return detector.candidates(layout.place(images), layout)


def gradient(detector):
    images = to_tensor([NOISE]).requires_grad_()
    return torch.autograd.grad(heads_on(detector, images)[0].logits.sigmoid().square().sum(), images)[0].flatten()


def compare_with_the_users_model(model, detector):
    """The detections are mmdet's own, the best of them are among the candidates, and the gradient is the model's."""
    detattack.check_detector(detector, [NOISE])
    own = as_detections(inference_detector(model, np.ascontiguousarray(NOISE[..., ::-1])).pred_instances)[:5]
    (found,) = detector.predict([NOISE])
    assert len(own) == 5
    assert found.scores[:5] == pytest.approx(own.scores, rel=1e-3)
    distance = np.abs(own.boxes[:, None] - found.boxes).max(2) + (own.labels[:, None] != found.labels)
    assert distance.min(1).max() < 0.05

    pipeline, layout = configs.build_pipeline(model.cfg), detector.layout(NOISE.shape[:2])
    head = detector.candidates(pipeline.scale.to_levels(pipeline(NOISE)["inputs"])[None] / 255, layout)[0]
    boxes = (layout.to_fractions(head.boxes[0]).clamp(0, 1) * torch.tensor([128, 96] * 2)).numpy()
    scores = head.logits[0].sigmoid().numpy().T[own.labels]
    # A box head that regresses each class apart has the box of the best class for its candidate, and PAA's boxes vote.
    exact = not hasattr(model, "roi_head") and not hasattr(model.bbox_head, "score_voting")
    close = np.abs(own.clipped((96, 128)).boxes[:, None] - boxes).max(2) < (1.01 if exact else 8)  # SABL clips at w - 1
    assert np.abs(np.where(close, scores, 9) / own.scores[:, None] - 1).min(1).max() < 2e-3

    uncopied = adapter_for(model)(model, detector.names, pipeline, shared=True)
    assert torch.cosine_similarity(gradient(detector).double(), gradient(uncopied).double(), 0, eps=1e-300) > 0.999
    return float(own.scores.min())


def compare_in_the_hook(model, folder, conf):
    """The clean side is the user's model, and the attacked side has lower scores."""
    config = copy.deepcopy(model.cfg)
    pipeline = [LOAD, *(step for step in config.test_dataloader.dataset.pipeline if "Load" not in step["type"])]
    use_data(config, noise_set(folder), model.dataset_meta["classes"], pipeline, folder / "work")
    config.test_evaluator = {"type": "DumpDetResults", "out_file_path": str(folder / "dump.pkl")}
    hook = {"type": "AttackHook", "attack": "vanishing", "steps": 2, "eps": 2 / 255, "conf": conf}
    config.custom_hooks = [hook]
    parts = {key: config[key] for key in ("work_dir", "test_dataloader", "test_evaluator", "test_cfg", "custom_hooks")}
    Runner(model, **parts, default_scope="mmdet", log_level="ERROR").test()
    clean, attacked = (
        pickle.loads((folder / name).read_bytes())[0]["pred_instances"]["scores"]
        for name in ("dump.clean.pkl", "dump.pkl")
    )
    assert clean.sort(descending=True).values[4] == pytest.approx(conf, rel=1e-3)
    assert not torch.equal(attacked, clean)


def trained_on(model):
    """The change that the training hook makes to an image with one object, through the model's own loss."""
    pipeline = Compose([LOAD | {"type": "LoadImageFromNDArray"}, PACK])
    packed, hook = pipeline({"img": NOISE}), AdversarialTrainingHook(ratio=1, attack="tog-untargeted", steps=1)
    packed["data_samples"].gt_instances = InstanceData(bboxes=BOX, labels=torch.tensor([1]))
    loader = SimpleNamespace(dataset=SimpleNamespace(pipeline=pipeline, metainfo=model.dataset_meta))
    runner = SimpleNamespace(model=model.train(), train_dataloader=loader, iter=0, rank=0)
    batch = {key: [value] for key, value in packed.items()}
    hook.before_train(runner)
    hook.before_train_iter(runner, 0, batch)
    assert model.training and model.backbone.training
    return (batch["inputs"][0].int() - packed["inputs"]).abs()


@pytest.mark.parametrize("name", FRAGILE + OTHER_DECODERS, ids=lambda name: name.rpartition("/")[2][:24])
def test_our_copy_is_the_users_model(name, tmp_path):
    model = live(name)
    conf = compare_with_the_users_model(model, Attacker(model, precision="float32").detector)
    if name in FRAGILE and compat.COMPILED:
        compare_in_the_hook(model, tmp_path, conf)


@pytest.mark.parametrize("name", FULLY_TRIED, ids=lambda name: name.partition("/")[0])
def test_each_family_predicts_as_mmdet_does_and_yields_to_each_attack(name, tmp_path):
    model = live(name)
    detector = Attacker(**saved(model, tmp_path), precision="float32").detector
    conf = compare_with_the_users_model(model, detector)

    def attacked(attack):
        return Attacker(detector, attack=attack, steps=3, eps=2 / 255, conf=conf)([NOISE])[0]

    def logits(picture, head=0):
        return heads_on(detector, to_tensor([picture]))[head].logits

    assert logits(attacked("vanishing")).mean() < logits(NOISE).mean()
    assert logits(attacked("fabrication")).amax(2).mean() > logits(NOISE).amax(2).mean()
    # The last head is the proposal head, if there is one.
    assert (
        logits(attacked("tog-vanishing"), -1).sigmoid().mean()
        < logits(attacked("tog-fabrication"), -1).sigmoid().mean()
    )
    inputs = detector.layout(NOISE.shape[:2]).place(to_tensor([NOISE])).requires_grad_()
    targets = [Objects(BOX, torch.ones(1), torch.tensor([1]))]
    parts = detector.losses(inputs, detector.layout(NOISE.shape[:2]), targets, Randomness.seeded(0, "a"))
    assert {"box", "class"} <= set(parts)
    for loss in parts.values():
        assert torch.autograd.grad(loss.sum(), inputs, retain_graph=True)[0].any()
    if name in EVERY_PATH:
        options = {"attack": "auto,mislabel,tog-mislabel", "steps": 1, "conf": conf, "quiet": True}
        detattack.attack_detector(detector, noise_set(tmp_path).with_name("noise.png"), out=tmp_path / "run", **options)
        images = list((tmp_path / "run").glob("**/images/noise.png"))
        made = {path.parent.parent.name.partition("_")[0] for path in images}
        assert made >= {"auto", "untargeted", "vanishing", "fabrication", "tog-untargeted", "mislabel", "tog-mislabel"}
        assert all((change(NOISE, np.array(Image.open(path))) > 0).mean() > 0.1 for path in images)
        compare_in_the_hook(model, tmp_path, conf)
        assert trained_on(model).max() == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("guided_anchoring/ga-retinanet_r50_fpn_1x_coco", "RetinaNet with GARetinaHead is not supported"),
        ("grid_rcnn/grid-rcnn_r50_fpn_gn-head_1x_coco", "GridRCNN with GridRoIHead is not supported"),
        ("ms_rcnn/ms-rcnn_r50_fpn_1x_coco", "scores depend on the masks"),
        ("fast_rcnn/fast-rcnn_r50_fpn_1x_coco", "proposals from a file"),
        ("solo/solo_r50_fpn_1x_coco", "SOLO is not supported: it has no box head"),
        ("glip/glip_atss_swin-t_a_fpn_dyhead_pretrain_obj365", "GLIP is not supported: it needs a text prompt"),
        ("carafe/faster-rcnn_r50_fpn-carafe_1x_coco", "carafe"),
    ],
)
def test_a_family_that_does_not_run_is_refused_by_name(name, cause):
    config = small_config(name)
    with pytest.raises(InputError, match=cause):
        model = configs.build_model(config)
        model.cfg, model.dataset_meta = config, {"classes": ["a", "b", "c"]}
        Attacker(model)


@pytest.mark.parametrize("name", ["dino/dino-4scale_r50_8xb2-12e_coco", "vfnet/vfnet_r50_fpn_1x_coco"])
def test_the_gradient_is_whole_where_mmdet_detaches(name):
    """The slope along the gradient, by finite differences, is the gradient's length."""
    detector = Attacker(live(name), precision="float32").detector

    def widths(images):
        return sides(heads_on(detector, images)[0].boxes).double().sum()

    def measured_over_computed(seed):
        images = to_tensor([np.random.default_rng(seed).integers(0, 256, NOISE.shape, np.uint8)]).requires_grad_()
        (slope,) = torch.autograd.grad(widths(images), images)
        step = 5e-4 * slope / slope.norm()
        with torch.no_grad():
            return float((widths(images + step) - widths(images - step)) / (2 * step.norm() * slope.norm()))

    # On one picture, the step may cross a jump in the outputs.
    assert np.median([measured_over_computed(seed) for seed in (1, 2, 3)]) == pytest.approx(1, abs=0.03)


def test_the_loss_asks_no_other_rank(monkeypatch):
    """A rank with nothing to attack would never answer."""
    model, asked = live("gfl/gfl_r50_fpn_1x_coco"), []
    for name, answer in (("is_initialized", lambda: True), ("all_reduce", lambda *args, **_: asked.append(args))):
        monkeypatch.setattr(torch.distributed, name, answer)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *group: 2)
    detector = adapter_for(model)(model, ["a", "b", "c"], configs.build_pipeline(model.cfg), shared=True)
    assert (detector.loss_parts, asked) == (("box", "class"), [])


def test_settings_reach_a_head_without_nms():
    model = live(EVERY_PATH[0])
    assert len(Attacker(model, max_det=7).detect([NOISE])[0]) == 7
    assert len(Attacker(model, max_det=500).detect([NOISE])[0]) == model.num_queries
    with pytest.raises(InputError, match="--iou has no effect on DETR"):
        Attacker(model, iou=0.5)


@pytest.mark.parametrize("name", [OTHER_DECODERS[7], "dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco"])
def test_the_loss_leaves_nothing_behind_in_a_model_that_is_training(name):
    model = live(name)
    state, children = copy.deepcopy(model.state_dict()), list(model.roi_head._modules)
    detector = adapter_for(model)(model, ["a", "b", "c"], configs.build_pipeline(model.cfg), shared=True)
    assert detector.loss_parts == ("box", "objectness", "class")  # so the loss has been taken
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert list(model.roi_head._modules) == children
    assert not getattr(model.roi_head, "iou_history", None)


def test_detr_gives_the_objectness_of_each_decoder_layer():
    model = live(next(name for name in FULLY_TRIED if name.startswith("detr/")))
    detector = Attacker(model, precision="float32").detector
    (head,) = heads_on(detector, to_tensor([NOISE]))
    assert detector.softmax_queries
    assert len(head.earlier) == model.decoder.num_layers - 1
    torch.testing.assert_close(head.objectness.sigmoid(), head.logits.sigmoid().sum(2), atol=1e-4, rtol=0)
