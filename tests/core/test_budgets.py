import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from detattack.core.budgets import L2, Linf, confine, noise
from detattack.core.pixels import distances, to_pictures
from detattack.core.randomness import Randomness


def levels(images):
    return np.stack(to_pictures(images)).astype(float)


def random_images(seed, side=12):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.randint(256, (2, 3, side, side), generator=generator) / 255
    return clean, clean + torch.randn(clean.shape, generator=generator)


@pytest.mark.parametrize(
    ("eps", "expected"), [(8 / 255, 8), (float(np.float32(7 / 255)), 7), (0.03, 7), (0.06, 15), (0, 0)]
)
def test_linf_is_floored_to_whole_levels(eps, expected):
    assert Linf(eps).eps * 255 == pytest.approx(expected)


@given(st.integers(0, 999), st.floats(0, 0.2))
def test_linf_holds_on_the_saved_pixels_and_is_spent(seed, eps):
    clean, wild = random_images(seed)
    assert np.abs(levels(confine(wild, clean, Linf(eps))) - levels(clean)).max() == int(eps * 255 + 1e-4)


@given(st.integers(0, 999), st.floats(0.02, 3))
def test_l2_holds_on_the_saved_pixels_and_is_spent(seed, eps):
    clean, wild = random_images(seed)
    lengths = np.linalg.norm((levels(confine(wild, clean, L2(eps))) - levels(clean)).reshape(2, -1), axis=1) / 255
    assert (lengths <= eps + 1e-9).all()
    assert (lengths > 0.95 * eps).all()


def test_a_thin_l2_perturbation_survives_rounding():
    clean = torch.full((1, 3, 400, 400), 128 / 255)
    attacked = noise(clean, L2(0.5), Randomness.seeded(0, ["a"]))
    moved = levels(attacked) - 128
    assert np.linalg.norm(moved) / 255 == pytest.approx(0.5, rel=1e-3)
    assert np.abs(moved[0, 200:]).sum() == pytest.approx(np.abs(moved).sum() / 2, rel=0.1)


@pytest.mark.parametrize("budget", [Linf(4 / 255), L2(0.3)])
def test_the_mask_holds(budget):
    clean, wild = random_images(0)
    mask = torch.zeros(2, 1, 12, 12, dtype=torch.bool)
    mask[..., :5] = True
    for attacked in (confine(wild, clean, budget, mask), noise(clean, budget, Randomness.seeded(0, "ab"), mask)):
        moved = levels(attacked) != levels(clean)
        assert moved[:, :, :5].any()
        assert not moved[:, :, 5:].any()


@pytest.mark.parametrize("channels", [1, 3])
def test_distances_agree_with_scikit_image(channels, pictures):
    clean = np.ascontiguousarray(pictures[0][:150, :200, :channels])
    attacked = (clean + np.random.default_rng(0).integers(-8, 9, clean.shape)).clip(0, 255).astype(np.uint8)
    expected = structural_similarity(
        clean, attacked, channel_axis=2, gaussian_weights=True, sigma=1.5, use_sample_covariance=False
    )
    found = distances(clean, attacked)
    assert found["ssim"] == pytest.approx(expected, abs=1e-4)
    assert found["linf"] == 8
    assert found["changed_pixels"] == (clean != attacked).any(2).sum()
    assert found["l2"] == pytest.approx(np.linalg.norm(attacked - clean.astype(float)) / 255)


def test_l2_rounding_raises_the_values_that_lose_the_most_for_their_cost():
    """Floors of 0, 1, 0, 0 spend 1 of 3.1. Raising costs 1, 3, 1, 1, and regains 0.9, 0.3, 0.6 and 0.5."""
    clean = torch.full((1, 1, 1, 4), 100 / 255)
    rounded = L2(1).rounded(clean + torch.tensor([0.9, 1.3, -0.6, 0.5]) / 255, clean)
    assert (levels(rounded) - 100).ravel().tolist() == [1, 1, -1, 0]
