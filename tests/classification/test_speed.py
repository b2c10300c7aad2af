"""What makes a classifier's gradient fast must change no prediction and no decision."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detattack import Classifier
from detattack.classification.stem import speed_up_stem
from detattack.core.modules import probe_image
from tests.conftest import saved_images


@given(st.integers(1, 11), st.sampled_from([1, 2, 4]), st.integers(0, 6), st.integers(11, 20), st.integers(11, 20))
def test_the_stems_gradient_is_torchs(side, stride, padding, height, width):
    torch.manual_seed(0)
    plain = nn.Conv2d(1, 5, side, stride, padding, dtype=torch.float64).requires_grad_(False)
    speed_up_stem(ours := copy.deepcopy(plain))
    assert type(ours) is not nn.Conv2d
    images = torch.rand(2, 1, height, width, dtype=torch.float64, requires_grad=True)
    found, expected = (torch.autograd.grad(conv(images).square().sum(), images)[0] for conv in (ours, plain))
    assert torch.allclose(found, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 3},
        {"stride": (1, 2)},
        {"dilation": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
    ],
)
def test_other_convolutions_keep_their_own_gradient(settings):
    speed_up_stem(conv := nn.Conv2d(1, 4, 3, **settings))
    assert type(conv) is nn.Conv2d


def test_bfloat16_gives_the_gradient_and_leaves_the_logits(networks):
    exact, reduced = Classifier(networks[0]), Classifier(networks[0])
    exact.prepare(1, 32, 32, "float32")
    reduced.prepare(1, 32, 32, "bfloat16")
    images = probe_image(1, 32, 32, torch.device("cpu")).requires_grad_()
    assert torch.equal(reduced(images), exact(images))
    assert torch.equal(exact.fast_logits(images), exact(images))
    rough = reduced.fast_logits(images)
    assert rough.dtype == torch.float32
    assert torch.equal(rough, rough.bfloat16().float())
    found, expected = (torch.autograd.grad(logits[0, 0], images)[0].flatten() for logits in (rough, exact(images)))
    assert 0.95 < torch.cosine_similarity(found, expected, 0) < 1


def test_float32_is_kept_where_bfloat16_would_lose_the_differences_between_logits(networks):
    common = nn.Linear(3, 3, bias=False)
    common.weight.data = torch.eye(3) + 1000
    model = Classifier(nn.Sequential(networks[0], common))
    model.prepare(1, 32, 32, "bfloat16")
    images = probe_image(1, 32, 32, torch.device("cpu"))
    assert torch.equal(model.fast_logits(images), model(images))


@pytest.mark.parametrize("attack", ["sigma-zero", "de-jsma", "deepfool", "sparsefool", "cw", "interference"])
def test_attacks_that_stop_on_success_do_not_depend_on_the_precision(classify, tmp_path, attack):
    settings = {"attack": attack, "limit": 2} | ({"steps": 10} if attack in ("sigma-zero", "cw") else {})
    for precision in ("float32", "bfloat16"):
        classify(precision=precision, out=tmp_path / precision, **settings)
    assert saved_images(tmp_path / "float32/images") == saved_images(tmp_path / "bfloat16/images")


def test_the_precision_reaches_the_gradient_and_not_the_predictions(classify, tmp_path):
    exact, reduced = (classify(precision=name, eps=0.1, out=tmp_path / name) for name in ("float32", "bfloat16"))
    assert saved_images(tmp_path / "float32/images") != saved_images(tmp_path / "bfloat16/images")
    assert exact["clean"] == reduced["clean"]
    assert exact["asr"] == reduced["asr"] == 1
