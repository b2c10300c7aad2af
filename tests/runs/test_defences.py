import numpy as np
import pytest
import torch
from torch import nn

from detattack import Attacker
from detattack.core.boxes import iou
from detattack.core.defences import DEFENCES, load_defence
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.data import demo
from detattack.detection import defended

GREY = torch.full((1, 3, 4, 4), 0.8)


@pytest.mark.parametrize("name", [*DEFENCES, "jpeg+bit-depth"])
def test_an_aware_attack_gets_through_every_defence(classify, name):
    report = classify(attack="mi-fgsm", defence=name, eps=0.12, per_class=2)
    if name != "smoothing":  # whose noise these small models were not trained for
        assert report["clean"]["accuracy"] > 0.8
        assert report["adversarial"]["accuracy"] < 0.2
    assert report["adversarial"]["accuracy"] <= report["unaware"]["adversarial"]["accuracy"]
    assert not report["warnings"]


@pytest.mark.parametrize("name", DEFENCES)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_defence_changes_an_image_of_any_size_a_little(pictures, name, channels):
    images = to_tensor([pictures[0][:101, :75, :channels]])
    shown = DEFENCES[name].once(images, Randomness.seeded(0, "a")).images
    assert shown.shape == images.shape
    assert 0 < (shown - images).abs().mean() < (0.25 if DEFENCES[name].random else 0.03)


def test_jpeg_fools_only_an_unaware_attack_on_a_detector(detect, tmp_path):
    report = detect(defence="jpeg+median", eps=4 / 255, limit=3)
    assert report["adversarial"]["ap50"] < report["unaware"]["adversarial"]["ap50"] <= report["clean"]["ap50"]
    assert (tmp_path / "run/unaware/images/scene000.png").read_bytes() != (
        tmp_path / "run/images/scene000.png"
    ).read_bytes()


def test_boxes_come_back_from_a_resizing_defence_and_votes_are_pooled(pictures):
    detector = Attacker(demo.DETECTOR).detector
    (plain,) = detector.predict(pictures[:1])
    moving = DEFENCES["resize-pad"]
    for defence in (moving, type(moving)("voting", moving.stages, votes=5)):
        (found,) = defended.predict(detector, pictures[:1], defence, 0, "a")
        assert np.median(iou(plain.confident(0.5).boxes, found.confident(0.4).boxes).max(1)) > 0.8


class Rounding(nn.Module):
    def forward(self, images):
        return (images * 64).round() / 64


def test_a_masked_gradient_warns_and_a_defence_module_is_seen_through(classify, networks, tmp_path):
    hidden = classify(model=nn.Sequential(Rounding(), networks[0]), attack="auto", eps=0.1)
    tried = hidden["results"][0]["auto"]["accuracy"]
    assert hidden["adversarial"]["accuracy"] <= tried["noise"] < tried["margin-pgd"] == 1
    assert ["zero" in hidden["warnings"][0], "noise" in hidden["warnings"][1]] == [True, True]
    assert classify(defence=Rounding(), eps=0.1, out=tmp_path / "open")["adversarial"]["accuracy"] == 0


def test_a_users_defence_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef shake(x): return x + 0.1 * torch.randn_like(x)\ndef dim(x): return x / 2"
    )
    assert load_defence(f"{tmp_path}/mine.py:shake", GREY).random
    chain = load_defence(f"{tmp_path}/mine.py:dim+bit-depth", GREY)
    assert not chain.random
    assert chain.once(GREY, Randomness.seeded(0, "a")).images.unique() == pytest.approx(0.4)
