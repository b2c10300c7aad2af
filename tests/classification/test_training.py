import copy

import pytest
import torch
from torch import nn

from detattack.classification import optimiser, training
from detattack.classification.optimiser import Optimiser
from detattack.classification.zoo import ARCHITECTURES


def test_every_architecture_has_a_schedule():
    assert set(training._SCHEDULES) == set(ARCHITECTURES)


def test_a_small_set_gets_more_epochs():
    assert [training._Schedule(10).epochs_for(chips) for chips in (50_000, 2400, 1200, 30)] == [10, 10, 20, 40]


def test_hidden_kernels_take_an_orthogonal_step_and_the_other_weights_a_sign_step():
    """The rates start at a 25th of their peaks. Adam's first step is its rate, in every weight."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(256, 16)]
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    before = copy.deepcopy(network)
    Optimiser(network, 0.025, 0.05, 100).lower(network(torch.randn(32, 1, 8, 8)).square().mean())
    first, hidden, last = (before[i].weight.detach() - network[i].weight.detach() for i in (0, 1, 3))
    for step in (first, last):
        assert step.abs().median() == pytest.approx(0.001, rel=0.03)
    # Muon scales a 16 by 144 matrix by 0.2 × √144, and brings every singular value near 1.
    values = torch.linalg.svdvals(hidden.flatten(1)) / (0.002 * 0.2 * 12)
    assert 0.6 < values.min() < values.max() < 1.25
    assert (hidden * network[1].weight.grad).sum() > 0.7 * hidden.norm() * network[1].weight.grad.norm()


def test_three_steps_are_those_of_torchs_muon():
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.ones(48, 16)) for _ in range(2))
    peer = torch.optim.Muon([theirs], 0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    muon = optimiser._Muon([ours], 0.1)
    for gradient in torch.randn(3, 48, 16):
        ours.grad, theirs.grad = gradient, gradient.clone()
        muon.step()
        peer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - 1).norm()


def test_the_faster_depthwise_layer_gives_the_same_output_and_gradient():
    plain = nn.Sequential(nn.Conv2d(8, 8, (3, 5), 2, (1, 2), groups=8))
    training._speed_up(fast := copy.deepcopy(plain))
    assert type(fast[0]) is not nn.Conv2d
    images = torch.rand(2, 8, 9, 12, generator=torch.Generator().manual_seed(0))
    for network in (plain, fast):
        network(images).square().sum().backward()
    assert torch.allclose(fast(images), plain(images), atol=1e-5)
    assert torch.allclose(fast[0].weight.grad, plain[0].weight.grad, atol=1e-3)
