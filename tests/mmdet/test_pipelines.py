"""The gradient follows the config's pipeline, or the step that it cannot follow is named."""

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmdet.models import DetDataPreprocessor
from mmdet.registry import TRANSFORMS
from mmengine import Config

import detattack
from detattack import Attacker, InputError
from detattack.core.budgets import Linf
from detattack.core.pixels import to_tensor
from detattack.detection.adapters.mmdet.configs import build_pipeline
from detattack.detection.canvas import Canvas, choose_canvas
from tests.mmdet.conftest import BOXES, LOAD, NOISE, PACK, RETINANET, live


@TRANSFORMS.register_module(force=True)
class Letterbox(BaseTransform):
    """Resizes and centres in one step, as mmyolo's LetterResize does."""

    def transform(self, results):
        height, width = results["img"].shape[:2]
        image = cv2.resize(results["img"], (128, 64))
        results["img"] = cv2.copyMakeBorder(image, 40, 24, 32, 0, cv2.BORDER_CONSTANT, value=(114, 114, 114))
        return results | {"img_shape": (128, 160), "scale_factor": (128 / width, 64 / height)}


@TRANSFORMS.register_module(force=True)
class Gamma(BaseTransform):
    def transform(self, results):
        return results | {"img": (255 * (results["img"] / 255) ** 2).astype(np.uint8)}


def resize(side=128, **options):
    return {"type": "Resize", "scale": (side, side), "keep_ratio": True, **options}


def pad(value=0, **options):
    return {"type": "Pad", "size": (160, 128), "pad_val": {"img": value}, **options}


NORMALISE = {"type": "Normalize", "mean": [120, 110, 100], "std": [50, 60, 70], "to_rgb": True}
PLAIN = {
    "per-channel padding": [LOAD, resize(), pad((10, 100, 200))],
    "normalise, pad": [LOAD, resize(), NORMALISE, pad()],
    "pad, normalise": [LOAD, resize(), pad(114), NORMALISE],
    "normalise, resize": [LOAD, NORMALISE | {"to_rgb": False}, resize()],
    "float": [LOAD | {"to_float32": True}, resize(keep_ratio=False)],
    "letterbox": [LOAD, {"type": "Letterbox"}],
}
NOT_PLAIN = {
    **{f"cv2 {mode}": [LOAD, resize(interpolation=mode)] for mode in ("nearest", "bicubic", "area", "lanczos")},
    **{
        f"pillow {mode}": [LOAD, resize(interpolation=mode, backend="pillow")]
        for mode in ("bilinear", "nearest", "bicubic", "box", "lanczos", "hamming")
    },
    "two resizes": [LOAD, resize(50), resize(backend="pillow"), pad(114)],
    "no resize": [LOAD],
}
LARGE = np.random.default_rng(1).integers(50, 200, (277, 450, 3), dtype=np.uint8)


def pipeline_of(steps):
    return build_pipeline(Config({"test_pipeline": [*steps, BOXES, PACK]}))


@pytest.mark.parametrize("name", PLAIN | NOT_PLAIN)
def test_the_layout_gives_what_the_pipeline_gives(name):
    pipeline = pipeline_of((PLAIN | NOT_PLAIN)[name])
    layout, images = pipeline.layout(LARGE.shape[:2]), to_tensor([LARGE]).requires_grad_()
    ours, real = pipeline.scale.from_levels(layout.place(images) * 255)[0], pipeline(LARGE)["inputs"]
    grey_level = 1 / 50 if "normalise" in name else 1
    assert (ours - real).abs().max() < 1.6 * grey_level
    assert torch.autograd.grad(ours.sum(), images)[0].any()
    canvas = choose_canvas([LARGE], [layout], Linf(8 / 255), torch.device("cpu"))
    assert (type(canvas) is Canvas) == (name in NOT_PLAIN)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([LOAD, resize(), {"type": "Gamma"}, pad()], "step Gamma: it does more than"),
        ([LOAD, resize(), pad(padding_mode="reflect")], "step Pad: it does more than"),
        ([LOAD, {"type": "Pad", "pad_to_square": True}, resize(backend="pillow")], "step Resize"),
        ([LOAD, resize(), {"type": "RandomFlip", "prob": 0.5}], "step RandomFlip: it is random"),
        ([LOAD, NORMALISE, NORMALISE], "step Normalize"),
        ([LOAD, {"type": "TestTimeAug", "transforms": [[resize(), resize(64)], [PACK]]}], "test-time augmentation"),
        ([LOAD, NORMALISE, resize(backend="pillow")], "step Resize fails on .*uint8"),
        ([LOAD | {"color_type": "grayscale"}, resize()], "as grayscale"),
        ([{"type": "LoadMultiChannelImageFromFiles"}, resize()], "with LoadMultiChannelImageFromFiles"),
        ([LOAD, {"type": "Unheard"}], "pipeline cannot be built .*Unheard"),
    ],
)
def test_what_the_gradient_cannot_follow_is_named(steps, cause):
    with pytest.raises(InputError, match=cause):
        pipeline_of(steps).layout(LARGE.shape[:2])


@pytest.fixture(scope="module")
def model():
    return live(RETINANET)


def through(model, steps):
    model.cfg.test_dataloader.dataset.pipeline = [*steps, PACK]
    return Attacker(model, precision="float32", attack="vanishing", steps=1)


@pytest.mark.parametrize("name", ["normalise, pad", "letterbox", "two resizes", "no resize"])
def test_the_candidates_and_the_detections_lie_in_the_same_place(model, name):
    detattack.check_detector(through(model, (PLAIN | NOT_PLAIN)[name]).detector, [NOISE])


def test_boxes_come_back_from_behind_a_margin(model):
    boxed = pipeline_of(PLAIN["letterbox"])(NOISE)["inputs"].flip(0).permute(1, 2, 0).contiguous().numpy()
    (in_network,) = through(model, [LOAD]).detect([boxed])
    (found,) = through(model, PLAIN["letterbox"]).detect([NOISE])
    assert found.boxes == pytest.approx((in_network.boxes - (32, 40, 32, 40)) * (1, 1.5, 1, 1.5), abs=1e-3)


def test_a_pipeline_without_a_gradient_still_predicts_but_is_not_attacked(model):
    attacker = through(model, [LOAD, resize(), {"type": "Gamma"}])
    assert len(attacker.detect([NOISE])[0])
    with pytest.raises(InputError, match="step Gamma"):
        attacker([NOISE])


def test_a_data_preprocessor_that_does_more_is_named(model, monkeypatch):
    class Inverting(DetDataPreprocessor):
        def forward(self, data, training=False):
            return super().forward(data | {"inputs": [255 - image for image in data["inputs"]]}, training)

    monkeypatch.setattr(model, "data_preprocessor", Inverting())
    with pytest.raises(InputError, match="cannot follow the data preprocessor Inverting"):
        through(model, [LOAD])
