"""The update rules and schedules, against values worked out by hand."""

import pytest
import torch

from detattack.core import rules, transforms
from detattack.core.budgets import Linf
from detattack.core.randomness import Randomness
from detattack.core.recipes import even, quarter, shrinking
from detattack.core.transforms import View

FIRST, SECOND = [1.0, -3.0], [-4.0, 0.0]
"""Two gradients. At a mean absolute value of 1 they are (0.5, -1.5) and (-2, 0)."""


def directions(rule, gradients=(FIRST, SECOND), steps=2, **settings):
    """The rule's directions, and the points at which it asked for a gradient. It starts at 0 with a step of 0.1."""
    points, supply = [], iter(gradients)

    def gradient(point):
        points.append(point.flatten().tolist())
        return torch.tensor(next(supply)).view(1, 1, 1, 2)

    state = rules.State(torch.zeros(1, 1, 1, 2), 0.1, gradient, Linf(8 / 255), Randomness.seeded(0, "a"))
    made = rule(state, **settings)
    return [pytest.approx(next(made).flatten().tolist(), rel=1e-3, abs=1e-7) for _ in range(steps)], points


def test_momentum_adds_the_normalised_gradient_to_the_decayed_past():
    assert directions(rules.momentum, decay=0.5)[0] == [[0.5, -1.5], [-1.75, -0.75]]


def test_nesterov_looks_one_step_downhill():
    assert directions(rules.momentum, look_ahead=True)[1] == [[0, 0], pytest.approx([-0.05, 0.15])]


def test_tbaa_weighs_the_history_by_nu_and_the_gradient_by_one_minus_nu():
    """The history is 0.001 g1, then 0.999 of that and 0.001 g2: (-0.0015005, -0.0014985)."""
    found, points = directions(rules.tbaa)
    assert found == [[0.3007 * 0.5, 0.3007 * -1.5], [0.3 * -2 + 0.7 * -0.0015005, 0.7 * -0.0014985]]
    # With h the first history: mean 0.01 h / 0.0199, over the root of (0.001 (0.99 h)² + 1e-8) / 0.001999 + 1e-8.
    assert points == [[0, 0], pytest.approx([-0.01109, 0.03048], rel=2e-3)]


def test_tbaa_without_qhm_is_a_plain_sum():
    assert directions(rules.tbaa, qhm=False, abn=False) == ([[0.5, -1.5], [-1.5, -1.5]], [[0, 0], [0, 0]])


def test_adam_corrects_both_moments():
    """First moments (-0.31, -0.27) / 0.19, and second ones (0.016999, 0.008991) / 0.001999."""
    assert directions(rules.adam)[0] == [[1, -1], [-0.5595, -0.6701]]


def test_variance_tuning_adds_the_neighbourhoods_mean_less_the_last_gradient():
    """The variance is (2, 1) - (1, -3), so the second gradient counts as (-3, 4) / 3.5."""
    found, points = directions(rules.variance_tuned, (FIRST, [1.0, 1.0], [3.0, 1.0], SECOND), draws=2)
    assert found == [[0.5, -1.5], [0.5 - 3 / 3.5, -1.5 + 4 / 3.5]]
    assert all(0 < abs(value) <= 1.5 * 8 / 255 for point in points[1:3] for value in point)


def test_the_schedules():
    assert [even(3, 10, 0.2), quarter(3, 10, 0.2)] == pytest.approx([0.02, 0.05])
    assert [shrinking(1.5, 0.5)(step, 3, 0.2) for step in range(3)] == pytest.approx([0.3, 0.2, 0.1])
    assert shrinking(1.5, 0.05)(2, 3, 1 / 255) == pytest.approx(0.5 / 255)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (transforms.scales, [0.8, 0.4, 0.2, 0.1, 0.05]),
        (transforms.admix, [0.9] * 3),
        (transforms.paths, [0.8, 0.4, 0.2, 0.1, 0.05, 0.65, 0.575, 0.5375, 0.51875, 0.9, 0.95, 0.975, 0.9875]),
    ],
)
def test_the_copies_of_a_grey_image(transform, expected):
    image = torch.full((1, 1, 1, 1), 0.8)
    view = View(image, [0], Randomness.seeded(0, "a"), partners=lambda row, stream: torch.full((1, 1, 1), 0.5))
    assert [copy.images.item() for copy in transform(view)] == pytest.approx(expected)


def test_the_lee_filter():
    """The window over (0.2, 0.6) has a mean of 0.4 and a variance of 0.04, so a fifth of each deviation stays."""
    assert transforms.lee_filter(torch.tensor([[[[0.2, 0.6]]]])).flatten().tolist() == pytest.approx([0.36, 0.44])
