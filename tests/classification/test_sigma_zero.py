import cv2
import numpy as np
import pytest
import torch
from torch import nn

import detattack


class Weighted(nn.Module):
    """The first class leads by `lead`, less a weighted sum of the pixels: 4, 3, 2 and 1 for four, 0.02 for the rest."""

    def __init__(self, lead):
        super().__init__()
        self.lead, self.weights = lead, torch.full((16, 16), 0.02)
        self.weights[5, 3:7] = torch.tensor([4.0, 3, 2, 1])

    def forward(self, images):
        lead = self.lead - (images.mean(1) * self.weights).sum((1, 2))
        return torch.stack([lead, torch.zeros_like(lead)], 1)


@pytest.fixture
def changed(tmp_path):
    """The pixels of an almost black chip that sigma-zero changes, and its success rate."""

    def run(lead, colour=(0, 0, 0), **options):
        chip = np.zeros((16, 16, 3), np.uint8)
        chip[0, 0] = colour
        (tmp_path / "chips/a").mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "chips/a/0.png"), chip)
        model = detattack.Classifier(Weighted(lead), ["a", "b"])
        options |= {"attack": "sigma-zero", "imgsz": 16, "out": tmp_path / "run", "quiet": True}
        report = detattack.attack_classifier(model, tmp_path / "chips", **options)
        return np.argwhere((cv2.imread(str(tmp_path / "run/images/a/0.png")) != chip).any(2)).tolist(), report["asr"]

    return run


@pytest.mark.parametrize(
    ("lead", "options", "fewest"),
    [
        (3.5, {}, 1),
        (6.5, {}, 2),
        (6.5, {"colour": (0, 0, 255)}, 2),
        (6.5, {"pixels": 2}, 2),
        (0.83, {"eps": 0.1}, 3),  # 25 levels are worth 0.69 on two pixels, and 0.88 on three
        (3.5, {"norm": "l2", "eps": 2}, 1),
    ],
)
def test_it_finds_the_fewest_pixels_of_a_linear_model(changed, lead, options, fewest):
    assert changed(lead, **options) == ([[5, 3 + i] for i in range(fewest)], 1)


def test_a_success_beyond_the_pixel_budget_is_cut_to_it(changed):
    pixels, success = changed(8.5, pixels=2)
    assert (len(pixels), success) == (2, 0)


def test_it_needs_fewer_pixels_than_jsma(classify):
    ours, jsma = classify(attack="sigma-zero,jsma", per_class=2)["results"]
    assert ours["asr"] == 1
    assert ours["changed_pixels"] < jsma["changed_pixels"]


def test_a_model_without_a_gradient_is_not_called_robust(classify, networks):
    class Rounded(nn.Module):
        def forward(self, images):
            return (images * 255).round() / 255

    with pytest.raises(detattack.InputError, match="no effect"):
        classify(model=nn.Sequential(Rounded(), networks[0]), attack="sigma-zero", steps=3)
