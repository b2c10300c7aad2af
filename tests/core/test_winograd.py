"""The faster 3×3 convolution must give torch's sums, and must leave predictions alone."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detattack.classification import training
from detattack.core import winograd
from detattack.core.preparation import prepare


@pytest.fixture(autouse=True, scope="module")
def on_any_processor():
    with mock.patch.object(winograd, "pays_here", lambda: True):
        yield


def is_ours(output):
    return "ConvolutionBackward0" not in output.grad_fn.name()


def test_a_point_spreads_into_the_flipped_kernel():
    maps = torch.zeros(1, 1, 6, 7)
    maps[0, 0, 3, 4] = 1  # where four blocks meet
    expected = torch.zeros(6, 7)
    expected[2:5, 3:6] = torch.tensor([[9, 8, 7], [6, 5, 4], [3, 2, 1]])
    found = winograd._Convolution.apply(maps, torch.arange(1.0, 10).view(1, 1, 3, 3))
    assert torch.allclose(found[0, 0], expected, atol=1e-3)


@given(st.integers(1, 5), st.integers(8, 15), st.integers(8, 15), st.booleans(), st.booleans())
def test_the_output_and_the_gradients_are_torchs(count, height, width, bias, trained):
    torch.manual_seed(0)
    plain = nn.Conv2d(5, 7, 3, padding=1, bias=bias).requires_grad_(trained)
    maps, results = torch.randn(count, 5, height, width, requires_grad=True), []
    small = {"_LEAST_CHANNELS": 1, "_LEAST_TRAINED_CHANNELS": 1, "_LEAST_PIXELS": 1, "_CACHED_PIXELS": 200}
    with mock.patch.multiple(winograd, **small):
        winograd.speed_up(ours := copy.deepcopy(plain))
        assert is_ours(ours(maps))
        for conv in (ours, plain):
            output, leaves = conv(maps), [maps, *(conv.parameters() if trained else ())]
            results.append([output, *torch.autograd.grad(output.square().sum(), leaves)])
    assert all((found - expected).norm() < 1e-4 * expected.norm() for found, expected in zip(*results, strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2},
        {"dilation": 2},
        {"padding": 0},
        {"groups": 2},
        {"kernel_size": (3, 1)},
        {"padding_mode": "reflect"},
        {"in_channels": 32},
    ],
    ids=str,
)
def test_other_convolutions_stay_as_they_are(settings):
    conv = nn.Conv2d(**{"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1} | settings)
    winograd.speed_up(conv)
    assert type(conv) is nn.Conv2d


def test_a_prepared_network_uses_it_for_float32_gradients_alone():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 256, 1), nn.Conv2d(256, 256, 3, padding=1)).requires_grad_(False)
    copies = prepare(network, lambda model, images: model(images), torch.rand(1, 3, 8, 8), "bfloat16")
    images = torch.rand(1, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    features, wide = copies.model[0](images), copies.model[1]
    assert torch.equal(wide(features), nn.functional.conv2d(features, wide.weight, wide.bias, padding=1))
    assert is_ours(copies.model(images.requires_grad_()))
    assert not is_ours(copies.fast(images))


def test_training_uses_it_unless_under_autocast():
    training._speed_up(conv := nn.Conv2d(64, 64, 3, padding=1))
    maps = torch.ones(1, 64, 32, 32, requires_grad=True)
    assert is_ours(conv(maps))
    with torch.autocast("cpu", torch.bfloat16):
        assert not is_ours(conv(maps))
