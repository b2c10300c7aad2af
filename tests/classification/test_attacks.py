from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torchattacks

from detattack import Classifier, InputError, Preprocessing
from detattack.analysis import classification as metrics
from detattack.classification import interference
from detattack.classification.attacks import ATTACKS, two_scales
from detattack.classification.job import ChipJob
from detattack.core.pixels import to_pictures, to_tensor
from detattack.data.images import read_picture
from tests.conftest import SHAPES, change, write_chips

GRADIENT = [name for name, attack in ATTACKS.items() if attack.combines]


def before_and_after(chips, run):
    names = [path.relative_to(chips) for path in sorted(chips.glob("*/*"))]
    return ([read_picture(folder / name, colour=False) for name in names] for folder in (chips, run / "images"))


@pytest.mark.parametrize("attack", [*GRADIENT, "bsr+tim+dim", "auto"])
def test_gradient_attacks_succeed_within_the_budget(classify, attack):
    report = classify(attack=attack, eps=0.1, precision="float32")
    assert report["clean"]["accuracy"] == 1
    assert report["asr"] >= 0.8
    assert report["linf"] == 25


def test_an_overconfident_model_is_no_safer(classify, networks):
    sharpen = torch.nn.Linear(3, 3, bias=False)
    sharpen.weight.data = 1000 * torch.eye(3)
    assert classify(model=torch.nn.Sequential(networks[0], sharpen), attack="mi-fgsm", eps=0.1)["asr"] == 1


def test_noise_does_not(classify):
    assert classify(attack="noise", eps=0.05)["asr"] <= 0.2


@pytest.mark.parametrize(
    "attack", ["pgd", "tbaa", "sigma-zero", "de-jsma", "jsma", "deepfool", "sparsefool", "cw", "fast-cw"]
)
def test_targeted_attacks_reach_their_class(classify, attack):
    settings = {"pixels": 200} if "pixels" in ATTACKS[attack].reads else {"steps": 40}
    (row,) = classify(attack=attack, target="ring", eps=0.4, per_class=2, **settings)["results"]
    assert row["asr"] == 1
    assert row["asr_per_class"]["ring"] is None
    assert row["adversarial"]["confusion"]["bar"] == {"ring": 2}


@pytest.mark.parametrize(
    ("attack", "settings", "key", "most"),
    [
        ("de-jsma", {}, "changed_pixels", 20),
        ("jsma", {}, "changed_pixels", 20),
        ("one-pixel", {"pixels": 10}, "changed_pixels", 10),
        ("sparsefool", {}, "changed_pixels", 30),
        ("deepfool", {}, "l2", 1),
        ("cw", {"steps": 50}, "l2", 1),
        ("interference", {"queries": 500}, "queries", 500),
        ("fast-cw", {"steps": 80}, "linf", 15),
        ("unet-gan", {"steps": 80}, "linf", 15),
        ("square", {"eps": 0.1, "queries": 900}, "queries", 900),
        ("autoattack", {"eps": 0.1}, "linf", 25),
    ],
)
def test_other_attacks_succeed_within_their_own_limit(classify, tmp_path, attack, settings, key, most):
    if attack in ("fast-cw", "unet-gan"):
        settings = settings | {"fit_data": write_chips(tmp_path / "fit", 16, seed=7)}
    (row,) = classify(attack=attack, **settings)["results"]
    assert row["asr"] >= 0.75
    assert row[key] <= most


def test_the_patch_is_local_and_does_harm(classify):
    (row,) = classify(attack="patch", target="ring", steps=40)["results"]
    assert row["changed_pixels"] <= 81
    assert row["asr"] >= 0.5


@pytest.mark.parametrize("attack", ["de-jsma", "sigma-zero"])
def test_a_sparse_attack_that_cannot_win_still_keeps_its_limit(classify, chips, tmp_path, attack):
    classify(attack=attack, pixels=7, eps=2 / 255)
    for clean, attacked in zip(*before_and_after(chips, tmp_path / "run")):
        assert 0 < np.count_nonzero(change(clean, attacked)) <= 7
        assert change(clean, attacked).max() <= 2


@pytest.mark.parametrize(
    ("attack", "settings"), [("square", {"queries": 6}), ("autoattack", {"eps": 0.3}), ("patch", {"steps": 1})]
)
def test_art_is_built_and_run_on_the_chips_card(classify, monkeypatch, attack, settings):
    """ART takes the current card whenever it builds an estimator, and AutoAttack builds its own."""
    from art.estimators.pytorch import PyTorchEstimator

    current, seen = [], []

    @contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    def watched(method):
        def call(*args, **kwargs):
            seen.append(list(current))
            return method(*args, **kwargs)

        return call

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(PyTorchEstimator, "__init__", watched(PyTorchEstimator.__init__))
    monkeypatch.setattr(ChipJob, "query", watched(ChipJob.query))
    classify(attack=attack, per_class=1, **settings)
    assert seen
    assert all(devices == [torch.device("cpu")] for devices in seen)


def test_interference_keeps_its_energy_cap():
    chip = torch.rand(1, 64, 48, generator=torch.Generator().manual_seed(0))
    genes = torch.rand(50, 13, generator=torch.Generator().manual_seed(1))
    energy = interference.field(genes, chip, 0.25).abs().square().sum((1, 2, 3)) / chip.square().sum()
    assert energy.tolist() == pytest.approx((0.25 * genes[:, 0]).tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("fgsm", "FGSM"),
        ("i-fgsm", "BIM"),
        ("mi-fgsm", "MIFGSM"),
        ("ni-fgsm", "NIFGSM"),
        ("tim", "TIFGSM"),
        ("ni-fgsm+sim", "SINIFGSM"),
    ],
)
def test_agreement_with_torchattacks(classify, networks, chips, tmp_path, ours, theirs):
    # A cooler softmax: where it saturates, torchattacks' float32 cross-entropy loses the true class's gradient.
    model = torch.nn.Sequential(networks[0], torch.nn.Linear(3, 3, bias=False)).eval()
    model[1].weight.data = torch.eye(3) / 4
    classify(model=model, attack=ours, eps=10 / 255, precision="float32")
    clean, attacked = before_and_after(chips, tmp_path / "run")
    steps = {} if ours == "fgsm" else {"alpha": 1 / 255, "steps": 10}
    steps |= {"decay": 1, "len_kernel": 7, "diversity_prob": 0} if ours == "tim" else {}
    grey = torch.nn.Conv2d(3, 1, 1, bias=False)  # its TIFGSM takes colour images only
    grey.weight.data.fill_(1 / 3)
    peer = getattr(torchattacks, theirs)(torch.nn.Sequential(grey, model).eval(), eps=10 / 255, **steps)
    expected = to_pictures(peer(to_tensor(clean).repeat(1, 3, 1, 1), torch.arange(3).repeat_interleave(4))[:, :1])
    assert (np.stack(attacked) == np.stack(expected)).mean() > 0.995


def test_two_scales_spread_a_point_widely_and_keep_its_peak():
    point = torch.zeros(1, 1, 41, 41)
    point[0, 0, 20, 20] = 7
    shares = two_scales(point)[0, 0] / 41**2
    assert shares.sum().item() == pytest.approx(1.4)
    assert (shares[20] > 0).sum() == 33
    # A Gaussian's peak is 1 / (2π σ²), with σ = 16/3 and 2/3 px.
    assert shares[20, 20].item() == pytest.approx(0.0056 + 0.4 * 0.358, rel=0.01)


def test_the_transfer_matrix_with_leave_one_out(classify, networks):
    rows = classify(model=[*networks, networks[0]], surrogates="each,leave-one-out", attack="mi-fgsm", eps=0.1)[
        "results"
    ]
    assert [len(row["surrogates"]) for row in rows] == [1] * 6 + [2] * 6
    assert min(row["asr"] for row in rows) > 0.7


def test_a_victim_has_its_own_class_order_and_preprocessing(classify, networks):
    flip = torch.nn.Linear(3, 3, bias=False)
    flip.weight.data = torch.eye(3).flip(0)
    halving = torch.nn.AvgPool2d(2)
    victim = Classifier(torch.nn.Sequential(halving, networks[0], flip), SHAPES[::-1], Preprocessing(resize=64))
    report = classify(model=Classifier(networks[0], SHAPES), victim=victim, eps=0.1)
    assert (report["clean"]["accuracy"], report["adversarial"]["accuracy"]) == (1, 0)


def test_mismatches_are_refused(classify, networks):
    cases = [
        ({"model": Classifier(networks[0], ["bar", "disc", "cross"])}, "classes ring are not among the model's"),
        ({"model": torch.nn.Sequential(networks[0], torch.nn.Linear(3, 5))}, "5 unnamed outputs"),
        ({"imgsz": None}, "smaller than the 128 px crop"),
        ({"imgsz": 20}, "does not take 1x20x20 images"),
    ]
    for options, cause in cases:
        with pytest.raises(InputError, match=cause):
            classify(**options)


def test_only_the_chips_that_are_scored_need_a_class_in_the_model(classify, networks):
    assert classify(model=Classifier(networks[0], ["bar", "disc", "cross"]), limit=2)["clean"]["accuracy"] == 1


def test_success_rates_and_fc():
    clean = [np.array([label, 0.9, 0.9]) for label in (0, 0, 1, 0)]
    attacked = [np.array(row) for row in ([1, 0.8, 0.1], [0, 0.9, 0.9], [0, 0.6, 0.3], [0, 0.9, 0.1])]
    rates, flags = metrics.success(clean, attacked, np.array([0, 0, 1, 1]), None, "ab", [10, 99, 20, 0])
    assert flags == [True, False, True, None]
    assert [rates[key] for key in ("asr", "asr_all", "changed_pixels_on_success")] == [2 / 3, 0.75, 15]
    assert rates["fc"] == pytest.approx(2 * (2 / 3) * 0.7 / (2 / 3 + 0.7))
    assert metrics.wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
