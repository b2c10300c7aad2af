"""The first convolution's faster gradient, and its way into bfloat16."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detattack.core import stem


@given(
    st.integers(1, 11),
    st.sampled_from([(1, 1), (1, 2), (1, 4), (3, 1), (3, 2)]),
    st.integers(0, 6),
    st.integers(11, 20),
    st.integers(11, 20),
)
def test_the_stems_gradient_is_torchs(side, kind, padding, height, width):
    channels, stride = kind
    torch.manual_seed(0)
    plain = nn.Conv2d(channels, 5, side, stride, padding).requires_grad_(False)
    stem.speed_up(ours := copy.deepcopy(plain))
    assert type(ours) is not nn.Conv2d
    images = torch.rand(2, channels, height, width, requires_grad=True)
    found, expected = (torch.autograd.grad(conv(images).square().sum(), images)[0] for conv in (ours, plain))
    assert torch.allclose(found, expected, atol=1e-5)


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
    stem.speed_up(conv := nn.Conv2d(1, 4, 3, **settings))
    assert type(conv) is nn.Conv2d


@pytest.mark.parametrize("stride", [2, 3])
def test_a_bfloat16_network_tells_a_tenth_of_a_grey_level_apart(stride):
    first = nn.Conv2d(3, 1, 2, stride)
    first.weight.data.fill_(255 / 12)
    first.bias.data.fill_(-200)
    stem.speed_up(first.requires_grad_(False))
    stem.to_bfloat16(network := nn.Sequential(first, nn.BatchNorm2d(1).eval()), first)
    output = network(torch.full((1, 3, 2, 2), 200.1 / 255))
    assert (output.dtype, output.item()) == (torch.bfloat16, pytest.approx(0.1, abs=0.002))
