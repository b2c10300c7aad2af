import json
import os

import numpy as np
import pytest
import torch

import detattack
from detattack import Attacker, InputError, Model
from detattack.core.boxes import Objects, iou
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.data import demo
from detattack.data.images import read_picture
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.mmdet import checkpoints, compat
from detattack.detection.adapters.mmdet.roi_pooling import pool
from tests.conftest import ROOT, rows_of
from tests.mmdet.conftest import LOAD, PACK, stock_config

# isort: split
import mmcv.ops
from mmdet.registry import MODELS
from mmengine.model import revert_sync_batchnorm

CPU = torch.device("cpu")
TWO_STAGE = {"test_cfg.rpn.max_per_img": 50, "train_cfg.rpn_proposal.max_per_img": 50, "test_cfg.rcnn.score_thr": 0}
FAMILIES = {
    "faster-rcnn": ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", TWO_STAGE),
    "cascade": (ROOT / "configs/mmdet/cascade-rcnn_r50_fpn_visdrone_attack.py", TWO_STAGE),
    "ecascade": (ROOT / "configs/mmdet/ecascade-rcnn_r50_visdrone.py", TWO_STAGE),
    "retinanet": ("mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", {"test_cfg.score_thr": 0}),
    "fcos": ("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", {"test_cfg.score_thr": 0}),
    "yolox": ("mmdet::yolox/yolox_nano_8xb8-300e_coco.py", {"test_cfg.score_thr": 0}),
    "rtmdet": ("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py", {"test_cfg.score_thr": 0}),
}


def untrained(folder, family, picture):
    """A live model with random weights, whose BatchNorm layers have seen the picture."""
    base, changes = FAMILIES.get(family, (family, {}))
    config = stock_config(folder, base, **changes)
    padding = {"type": "Pad", "size": (128, 128), "pad_val": {"img": (114, 114, 114)}}
    config.test_dataloader.dataset.pipeline = [
        LOAD,
        {"type": "Resize", "scale": (128, 128), "keep_ratio": True},
        padding,
        PACK,
    ]
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(config.model))
    model.init_weights()
    for module in model.modules():
        if hasattr(module, "fc_cls"):
            module.fc_cls.weight.data *= 30  # or the RoI stages would have almost no gradient
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum, module.training = 1, True
    with torch.no_grad():
        padded = torch.nn.functional.pad(to_tensor([picture]).flip(1) * 255, (0, 0, 0, 32), value=114)[0]
        batch = [padded, *(padded.roll(shift, 2) for shift in range(5, 40, 5))]
        inputs = model.data_preprocessor({"inputs": batch, "data_samples": None})["inputs"]
        features = model.extract_feat(inputs)
        (model.rpn_head if hasattr(model, "rpn_head") else model.bbox_head)(features)
    model.cfg, model.dataset_meta = config, {"classes": demo.CLASSES}
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_detections_as_candidates_and_yields(tmp_path, family):
    picture = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)  # keeps the network near linear
    model = untrained(tmp_path, family, picture)
    detector = Attacker(model, precision="float32").detector
    rows, layout = rows_of(detector, picture), detector.layout((96, 128))
    assert (layout.size, layout.padded) == ((96, 128), (128, 128))

    def head_on(shown):
        return detector.candidates(layout.place(to_tensor([shown])), layout)[0]

    head = head_on(picture)
    boxes = head.boxes[0].numpy() if family == "yolox" else head.boxes[0].clamp(0, 128).numpy()
    close = iou(rows[:3, :4], boxes) > 0.99
    scores = head.logits[0].sigmoid().numpy().T[rows[:3, 5].astype(int)]
    assert np.abs(np.where(close, scores, 9) - rows[:3, 4:5]).min(1) == pytest.approx(0, abs=2e-3)

    # The deepest untrained networks are chaotic beyond a change of a few pixels.
    budget = {"eps": 2 / 255} if hasattr(model, "roi_head") else {"norm": "l2", "eps": 0.05}

    def attacked(attack, **options):
        return Attacker(detector, attack=attack, steps=4, **budget, conf=float(rows[:5, 4].min()), **options)(
            [picture]
        )[0]

    def level(shown):
        return head_on(shown).logits.amax(2).mean()

    assert level(attacked("vanishing")) < level(picture) < level(attacked("fabrication"))
    assert level(attacked("tog-vanishing")) < level(attacked("tog-fabrication"))
    targets = [Objects(torch.tensor([[20.0, 20, 60, 70]]), torch.ones(1), torch.tensor([1]))]
    inputs = layout.place(to_tensor([picture])).requires_grad_()
    parts = detector.losses(inputs, layout, targets, Randomness.seeded(0, "a"))
    assert tuple(parts) == detector.loss_parts
    for loss in parts.values():
        assert torch.autograd.grad(loss.sum(), inputs, retain_graph=True)[0].any()
    for attack in ("untargeted", "mislabel"):
        assert (attacked(attack) != picture).sum() > 50


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_the_fast_pooling_is_roi_align(sampling_ratio):
    layer = {"type": "RoIAlign", "output_size": 7, "sampling_ratio": sampling_ratio}
    extractor = MODELS.build(
        {
            "type": "SingleRoIExtractor",
            "roi_layer": layer,
            "out_channels": 5,
            "featmap_strides": [4, 8],
            "finest_scale": 20,
        }
    )
    torch.manual_seed(0)
    features = [torch.randn(2, 5, 40 // i, 56 // i, requires_grad=True) for i in (1, 2)]
    corner = torch.rand(60, 2) * 150 - 10
    rois = torch.cat([torch.randint(2, (60, 1)), corner, corner + 1 + torch.rand(60, 2) ** 2 * 150], 1)
    pooled, order = pool(features)(extractor, rois)
    ours, theirs = pooled[order], extractor(features, rois)
    assert torch.allclose(ours, theirs, atol=1e-4)
    for got, expected in zip(*(torch.autograd.grad(result.square().sum(), features) for result in (ours, theirs))):
        assert torch.allclose(got, expected, atol=1e-3)


def test_compiled_ops_are_left_alone_and_missing_ones_are_named():
    boxes = torch.tensor([[0.0, 0, 4, 4, 0]])
    if hasattr(mmcv._ext if hasattr(mmcv, "_ext") else None, "__file__"):
        assert mmcv.ops.roi_align is not compat._roi_align
    else:
        with pytest.raises(InputError, match="box_iou_rotated"):
            mmcv.ops.box_iou_rotated(boxes, boxes)


def test_an_unsupported_head_is_named(tmp_path, pictures):
    with pytest.raises(InputError, match="GFLHead is not supported"):
        Attacker(untrained(tmp_path, "mmdet::gfl/gfl_r50_fpn_1x_coco.py", pictures[0]))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_weights_that_do_not_fit_are_never_attacked(tmp_path, pictures):
    model = untrained(tmp_path, "retinanet", pictures[0])
    model.cfg.dump(tmp_path / "config.py")
    state, key = model.state_dict(), "bbox_head.retina_cls.bias"
    meta = {"dataset_meta": model.dataset_meta, "trap": MakesFolder(tmp_path / "ran")}
    cases = {
        "lacks bbox_head.retina_cls.bias": {name: value for name, value in state.items() if name != key},
        "size mismatch for bbox_head.retina_cls.bias": {**state, key: torch.zeros(2)},
        "no place in the model for neck.extra": {**state, "neck.extra": torch.zeros(2)},
    }
    for cause, weights in cases.items():
        torch.save({"meta": meta, "state_dict": weights}, tmp_path / "a.pth")
        with pytest.raises(InputError, match=f"a.pth: does not fit the config.*{cause}"):
            load_detector(Model(tmp_path / "a.pth", config=tmp_path / "config.py"), CPU)
    assert checkpoints.load_from_local(tmp_path / "a.pth")["meta"]["trap"] is None
    assert not (tmp_path / "ran").exists()


def test_predictions_match_mmdets_own(shared, cascade):
    detector = load_detector(Model(cascade["model"], config=cascade["config"]), CPU)
    for file, expected in json.loads((shared / "reference/cascade-rcnn_visdrone.json").read_text()).items():
        rows = rows_of(detector, read_picture(shared / "data/visdrone/val/images" / file))
        assert rows[rows[:, 4] >= 0.25] == pytest.approx(np.reshape(expected, (-1, 6)), abs=0.05)


@pytest.fixture
def attack(shared, cascade, tmp_path):
    return lambda **options: detattack.attack_detector(
        data=shared / "data/visdrone/val", out=tmp_path, quiet=True, **cascade, **options
    )


def test_strength_on_visdrone(attack):
    names = "untargeted,vanishing,mislabel,fabrication,tog-untargeted,tog-vanishing"
    untargeted, vanishing, mislabel, fabrication, *published = attack(attack=names, target="truck", limit=3)["results"]
    for row in (untargeted, vanishing):
        assert row["adversarial"]["ap50"] < 0.05 * row["clean"]["ap50"]
    assert vanishing["asr"] >= 0.98
    assert mislabel["asr"] >= 0.85
    assert fabrication["adversarial"]["detections"] > 3 * fabrication["clean"]["detections"]
    assert min(row["asr"] for row in published) > 0.6


@pytest.mark.parametrize("name", ["dag", "rap", "poa"])
def test_the_proposal_baselines_do_harm(attack, name):
    (row,) = attack(attack=name, steps=15, limit=1)["results"]
    assert (max(row["asr_per_class"].values()) if name == "poa" else row["asr"]) > 0.15


def test_uea_trains_a_generator_that_stays_on_the_proposals(attack, tmp_path):
    (row,) = attack(attack="uea", steps=15, limit=1)["results"]
    assert row["asr"] > 0.1
    assert 0 < row["changed_pixels"] < 0.7 * 1920 * 1080
    assert (tmp_path / "fitted.safetensors").exists()
