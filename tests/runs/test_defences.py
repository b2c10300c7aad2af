import numpy as np
import pytest
import torch
from torch import nn

from detattack import Attacker, InputError, evaluate, load_run, wrap_predictor
from detattack.core import filters
from detattack.core.boxes import iou
from detattack.core.defences import DEFENCES, Defence
from detattack.core.own_defences import load_defence
from detattack.core.pixels import resize, to_tensor
from detattack.core.randomness import Randomness
from detattack.core.transforms import View, copies
from detattack.data import demo
from detattack.data.images import encode
from detattack.detection import defended

GREY = torch.full((1, 3, 4, 4), 0.8)


def opaque_jpeg(images):
    return filters.jpeg(images)


@pytest.mark.parametrize("name", [*DEFENCES, "jpeg+bit-depth"])
def test_an_aware_attack_gets_through_every_defence(classify, name):
    report = classify(attack="mi-fgsm", defence=name, eps=0.12, per_class=2)
    if name != "smoothing":  # whose noise these small models were not trained for
        assert report["clean"]["accuracy"] > 0.8
        assert report["adversarial"]["accuracy"] < 0.2
    assert report["aware"]["adversarial"]["accuracy"] <= report["unaware"]["adversarial"]["accuracy"]
    assert not report["warnings"]


@pytest.mark.parametrize("name", DEFENCES)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_defence_changes_an_image_of_any_size_a_little(pictures, name, channels):
    images = to_tensor([pictures[0][:101, :75, :channels]])
    shown = DEFENCES[name].once(images, Randomness.seeded(0, "a")).images
    assert shown.shape == images.shape
    assert 0 < (shown - images).abs().mean() < (0.25 if DEFENCES[name].random else 0.03)


@pytest.mark.parametrize("defence", ["jpeg", "median", "feature-distillation", opaque_jpeg])
def test_the_aware_attack_is_the_stronger_where_the_model_reads_one_pixel_in_nine(detect, pictures, tmp_path, defence):
    (tmp_path / "frame.png").write_bytes(encode(resize(pictures[0], (576, 960))))
    report = detect(data=tmp_path / "frame.png", defence=defence, eps=3 / 255, steps=5)
    assert report["adversarial"]["ap"] <= report["aware"]["adversarial"]["ap"] <= report["unaware"]["adversarial"]["ap"]
    assert report["aware"]["adversarial"]["ap"] < 0.5 * report["clean"]["ap"]


def test_the_headline_and_its_images_are_the_worst_case(detect, scenes, tmp_path):
    def misleading(images):
        """The identity, with the gradient of the wrong sign on all but a few pixels."""
        flipped = torch.where(torch.arange(images.shape[3]) % 16 == 0, 30.0, -1.0) * images
        return images.detach() + flipped - flipped.detach()

    report = detect(defence=misleading, eps=4 / 255, limit=2, steps=4)
    assert report["adversarial"]["ap50"] <= report["unaware"]["adversarial"]["ap50"]
    assert report["unaware"]["adversarial"]["ap50"] < 0.7 * report["aware"]["adversarial"]["ap50"]
    again = evaluate(demo.DETECTOR, scenes, tmp_path / "run/images", limit=2, out=tmp_path / "again", quiet=True)
    assert again["adversarial"] == report["adversarial"]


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


def gradient_through(defence, images, upstream):
    leaf = images.clone().requires_grad_()
    (view,) = copies(View(leaf, [0], Randomness.seeded(0, "a")), defence.stages)
    return torch.autograd.grad(view.images, leaf, upstream)[0]


@pytest.mark.parametrize(
    ("defence", "has_gradient"),
    [
        (lambda x: 1 - x.roll((2, -1), (2, 3)).flip(1), True),
        (lambda x: torch.from_numpy(1 - np.roll(x.numpy(), (2, -1), (2, 3))).flip(1), False),
        (lambda x: ((1 - x.roll((2, -1), (2, 3)).flip(1)) * 255).round() / 255, False),
    ],
)
def test_a_users_defence_is_followed_by_its_true_or_its_measured_gradient(pictures, defence, has_gradient):
    images = to_tensor([pictures[0][:64, :80]])
    loaded, upstream = load_defence(defence, images), torch.zeros_like(images)
    upstream[0, 0, 30, 40] = 1
    gradient = gradient_through(loaded, images, upstream)
    assert gradient[0, 2, 28, 41] == pytest.approx(-1, abs=0.02)
    assert gradient.abs().sum() == pytest.approx(1, abs=0.05)
    assert bool(loaded.notes) != has_gradient


@pytest.mark.parametrize(
    ("defence", "cause"),
    [
        (lambda x: x.detach().flip(3), "no attack could see through it"),
        (lambda x: x[:, :1], "of the shape that it was given"),
        (lambda x: x * 255, r"values in \[0, 1\]"),
        (lambda x: x.no_such_method(), "failed.*AttributeError"),
        (":x", "cannot be imported"),
        (".a:x", "cannot be imported"),
        ("nowhere.py:x", "cannot be imported"),
        ("math:nothing", "has nothing called"),
    ],
)
def test_a_defence_that_cannot_be_used_is_refused(pictures, defence, cause):
    with pytest.raises(InputError, match=cause):
        load_defence(defence, to_tensor([pictures[0][:64, :80]]))


def test_the_smooth_jpeg_is_libjpegs(pictures):
    images = to_tensor([pictures[0][:101, :75]])
    real, modelled = filters.jpeg(images), filters.smooth_jpeg(images)
    assert (real - modelled).abs().mean() < 0.6 * (real - images).abs().mean()


def test_the_soft_rounding_has_a_mean_slope_of_one_and_is_steepest_at_the_edge():
    values = torch.linspace(0, 1, 1001)[:-1].requires_grad_()
    rounded = filters.soft_round(values, 0.1)
    (slope,) = torch.autograd.grad(rounded.sum(), values)
    assert torch.equal(rounded, values.round())
    assert (slope.mean(), slope.argmax(), slope.argmin()) == (pytest.approx(1, abs=1e-3), 500, 0)


@pytest.mark.parametrize(("defence", "draws"), [("resize-pad", 8), ("jpeg", 1)])
def test_a_random_defence_is_averaged_over_eight_draws(classify, tmp_path, defence, draws):
    classify(defence=defence, attack="i-fgsm", steps=3, per_class=1, eps=0.1)
    assert load_run(tmp_path / "run/aware")["results"][0]["gradients"] == 3 * draws


def test_the_page_does_not_give_a_defences_folder_away(classify, tmp_path):
    (tmp_path / "client").mkdir()
    (tmp_path / "client/own.py").write_text("def same(images): return images")
    report = classify(defence=f"{tmp_path}/client/own.py:same+jpeg,{tmp_path}/client/own.py:same", per_class=1, steps=1)
    assert report["results"][0]["defence"] == "own.py:same+jpeg"
    assert not any("client" in page.read_text() or "client" in str(page) for page in tmp_path.glob("run/**/*.html"))


def test_a_detection_scores_the_mean_of_its_votes():
    answers = iter([[[0, 0, 4, 4, 0.9, 0]], [[0, 0, 4, 4, 0.3, 0], [0, 0, 4, 4, 0.2, 1]], []])
    model = wrap_predictor(lambda picture: next(answers), ["a", "b"])
    (found,) = defended.predict(model, [np.zeros((4, 4, 3), np.uint8)], Defence("voting", (), votes=3), 0, "a")
    assert (found.labels.tolist(), found.scores.tolist()) == ([0, 1], pytest.approx([0.4, 0.2 / 3]))
