import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import detattack
from detattack import Attacker, Detections, GateFailed, InputError, Model, wrap_predictor
from detattack.analysis.breaking import BreakingPoint, crossings, object_summary
from detattack.analysis.intervals import Bootstrap
from detattack.analysis.matching import ScoredClass
from detattack.analysis.precision import Matches
from detattack.classification.attacks import ATTACKS
from detattack.cli import main
from detattack.core.attack import Attack
from detattack.core.budgets import Linf
from detattack.core.own_defences import load_defence
from detattack.core.pixels import resize, to_tensor
from detattack.core.randomness import Randomness
from detattack.data import demo
from detattack.data.annotations import Row, Truth
from detattack.data.images import read_picture
from detattack.runs.worker import Worker
from tests.conftest import change
from tests.runs.test_soundness import Rounding, documented_check
from tests.toys import Brightness, write_greys


def test_a_breaking_point_is_interpolated_in_decibels_at_the_first_crossing():
    left = np.array([[0.9, 0.7, 0.1], [0.9, 0.5, 0.6], [0.4, 0.2, 0.1], [0.9, 0.8, 0.7], [np.nan] * 3])
    assert crossings([60, 54, 48], left) == pytest.approx([52, 54, np.inf, -np.inf, np.nan], nan_ok=True)
    points = [BreakingPoint.of([60, 54, 48], curve, left[:1]) for curve in left[2:]]
    assert [(point.psnr, point.beyond) for point in points] == [(None, False), (None, True), (None, False)]


def test_the_summary_of_objects():
    summary = object_summary([60, 54, 48], np.array([0, 1, 1, 3]))
    assert summary == {"objects": 4, "median_psnr": 54, "unbroken": 1, "kept": [0.75, 0.25, 0.25]}


def test_frames_of_one_video_are_drawn_together():
    names = [f"{clip:07}_{frame:05}_d_0000001" for clip in range(6) for frame in range(2)]
    weights = Bootstrap(names).weights
    assert (weights[:, ::2] == weights[:, 1::2]).all()
    assert (weights.sum(1) == 12).all()
    few = Bootstrap(names[:4])
    assert few.notes
    assert (few.weights[:, 0] != few.weights[:, 1]).any()
    assert Bootstrap(["one"]).interval(np.ones(9), 1) is None


def test_the_intervals_cover_the_truth_about_95_times_in_100():
    """Images differ in difficulty. The truth is the AP50 of all 600, and each trial sees 40 of them."""
    rng, found, truths = np.random.default_rng(0), [], []
    for ease in rng.uniform(0.2, 0.9, 600):
        places = 20 * np.arange(rng.integers(1, 7))
        truths.append(Truth.of([Row(x, 0, 10, 10, 0) for x in places], "test"))
        hits = [[x, 0, x + 10, 10, rng.uniform(0.2, 1), 0] for x in places if rng.random() < ease]
        found.append(Detections.of([*hits, *([[0, 50, 10, 60, score, 0] for score in rng.uniform(0, 0.7, 2)])]))
    matches, bootstrap = Matches.of(found, truths, [ScoredClass("a", [0], [0])]), Bootstrap(list(map(str, range(40))))
    truth, covered = matches.figures()["ap50"], 0
    for _ in range(200):
        drawn = rng.integers(600, size=40)
        trial = Matches.of([found[i] for i in drawn], [truths[i] for i in drawn], [ScoredClass("a", [0], [0])])
        low, high = bootstrap.interval(trial.ap50(bootstrap.weights), trial.figures()["ap50"])
        covered += low <= truth <= high
    assert 0.92 <= covered / 200 <= 0.98


@pytest.mark.parametrize("size", [(384, 640), (576, 960), (300, 500)])
def test_an_rms_budget_holds_on_the_saved_pixels_and_is_spent(pictures, size):
    picture = resize(pictures[0], size)
    attacker = Attacker(demo.DETECTOR, attack="margin", norm="rms", eps=0.25 / 255, steps=3)
    (attacked,) = attacker([picture])
    assert 0.249 < np.sqrt(np.square(change(picture, attacked)).mean()) <= 0.25
    before, after = (found.scores[:8].mean() for found in attacker.detect([picture, attacked]))
    assert after < before - 0.005


@pytest.fixture
def audit(tmp_path):
    """Flat chips whose distances from the boundary, 2.5 to 13.5 levels, are their true breaking points."""
    data = write_greys(tmp_path / "greys", [*range(130, 142, 2), *range(124, 112, -2)])

    def run(**options):
        usual = {"model": Brightness(), "data": data, "imgsz": 16, "out": tmp_path / "run", "quiet": True}
        return detattack.audit(**usual | options)

    return run


def test_the_breaking_points_of_models_whose_margins_are_known(audit, tmp_path):
    """Half of the chips lie within 7.5 levels. Reading a sixteenth of the pixels quarters the RMS."""
    models = [
        Model(Brightness(), name="whole"),
        Model(Brightness(), name="copy"),
        Model(Brightness(sees=slice(1)), name="narrow"),
    ]
    report = audit(model=models, min_breaking_point=1 / 255)
    whole, _, narrow = (model["breaking_point"] for model in report["audit"]["models"])
    assert [whole["rms"] * 255, narrow["rms"] * 255] == pytest.approx([8, 2], rel=0.1)
    assert whole["interval"][0] < whole["psnr"] == pytest.approx(-20 * math.log10(whole["rms"]))
    same, different, _ = report["audit"]["comparisons"]
    assert (same["difference"], same["interval"]) == (0, [0, 0])
    assert different["models"] == ["whole", "narrow"]
    assert different["interval"] == pytest.approx([-12.04, -12.04], abs=1)
    first = report["audit"]["models"][0]
    assert [(row["accuracy"], row["noise"]) for row in first["linf"]] == [(1, 1), (1, 1), (10 / 12, 1), (0.5, 1)]
    assert {name: group["objects"] for name, group in first["objects"]["by_class"].items()} == {"bright": 6, "dark": 6}
    points = json.loads((tmp_path / "run/breaking_points.json").read_text())["whole"]
    assert [round(255 * 10 ** (-point["psnr"] / 20)) for point in points[:6]] == [4, 6, 8, 11, 11, 16]
    assert not report["warnings"]
    with pytest.raises(GateFailed, match="narrow breaks at 2"):
        audit(model=models, min_breaking_point=4 / 255)


def test_a_masked_gradient_gives_no_breaking_point_and_passes_no_gate(audit):
    with pytest.raises(GateFailed) as failure:
        audit(model=torch.nn.Sequential(Rounding(), Brightness()), min_breaking_point=0.001)
    report = failure.value.report
    assert report["audit"]["models"][0]["breaking_point"]["psnr"] is None
    assert ["zero" in report["warnings"][0], "noise" in report["warnings"][1]] == [True, True]


def test_a_defence_is_audited_beside_the_plain_model(audit):
    report = audit(
        defence=["none", lambda images: 0.5 + (images - 0.5).mean(2, keepdim=True).expand_as(images)], severity="1,5"
    )
    plain, defended = report["audit"]["models"]
    assert defended["name"] == "Brightness behind <lambda>"
    assert defended["breaking_point"]["psnr"] == pytest.approx(plain["breaking_point"]["psnr"], abs=1)
    assert sum(row["part"] == "corruptions" for row in report["results"]) == 2 * 15 * 2


@pytest.fixture(scope="module")
def audited(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("audited")
    return detattack.audit(demo.DETECTOR, scenes, limit=2, batch=1, out=out, quiet=True), out


def test_a_detectors_audit_keeps_the_two_rungs_that_bracket_its_breaking_point(audited, pictures):
    report, out = audited
    (model,) = report["audit"]["models"]
    kept = [row for row in report["results"] if row["files"]]
    assert [row["files"] for row in kept] == model["kept_folders"]
    assert kept[0]["adversarial"]["ap50"] > model["clean_ap50"] / 2 >= kept[1]["adversarial"]["ap50"]
    assert kept[0]["eps"] < model["breaking_point"]["rms"] <= kept[1]["eps"]
    assert len(list(out.rglob("*.png"))) == 4
    assert not (out / "state/changes").exists()
    saved = read_picture(out / kept[1]["files"] / "images/scene000.png")
    assert np.sqrt(np.square(change(pictures[0], saved)).mean()) == pytest.approx(kept[1]["eps"] * 255, rel=0.01)
    documented_check(out)
    corrupted = [row["adversarial"]["ap"] for row in report["results"] if row["part"] == "corruptions"]
    assert model["corruptions"]["mpc"] == pytest.approx(sum(corrupted) / 15)
    assert model["corruptions"]["rpc"] == pytest.approx(sum(corrupted) / 15 / report["clean"]["ap"])
    assert sum(group["objects"] for group in model["objects"]["by_size"].values()) == report["clean"]["detections"]


def test_the_breaking_point_is_tight(scenes, detect, tmp_path):
    """On all six scenes. On two, one object moves AP50 by more than the gap between these budgets does."""
    (model,) = detattack.audit(demo.DETECTOR, scenes, out=tmp_path / "audit", quiet=True)["audit"]["models"]
    rms = model["breaking_point"]["rms"]
    under, over = detect(norm="rms", eps=[0.8 * rms, 1.25 * rms], steps=30)["results"]
    assert under["adversarial"]["ap50"] > model["clean_ap50"] / 2 > over["adversarial"]["ap50"]


def test_an_audit_resumes_and_its_page_is_rebuilt(audit, tmp_path, monkeypatch):
    unbroken, commit = audit(batch=6, out=tmp_path / "unbroken"), Worker._commit

    def killed(self, images, number, ledger):
        if number:
            raise KeyboardInterrupt
        commit(self, images, number, ledger)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worker, "_commit", killed)
        audit(batch=6)
    assert audit(batch=6)["audit"] == unbroken["audit"] == audit(batch=6)["audit"]
    page = (tmp_path / "run/report.html").read_bytes()
    assert main(["report", str(tmp_path / "run")]) == 0
    assert (tmp_path / "run/report.html").read_bytes() == page
    shutil.rmtree(tmp_path / "run" / unbroken["audit"]["models"][0]["kept_folders"][0])
    assert audit(batch=6, keep_all=True)["audit"] == unbroken["audit"]
    assert len(list(tmp_path.glob("run/*/*/images/bright/0.png"))) == 7 + 8 + 15


def test_a_model_that_only_predicts_is_audited_with_noise_and_passes_no_gate(scenes, tmp_path):
    attacker = Attacker(demo.DETECTOR)
    function = wrap_predictor(lambda picture: attacker.predict([picture])[0], attacker.names)
    with pytest.raises(GateFailed, match="only noise") as failure:
        detattack.audit(function, scenes, limit=1, out=tmp_path, quiet=True, min_breaking_point=0.1 / 255)
    assert failure.value.report["audit"]["models"][0]["breaking_point"]["rms"] > 4 / 255


def test_corruptions_are_attacks_with_severities(detect):
    rows = detect(attack="fog,jpeg-compression", severity="1,5", limit=1)["results"]
    assert [row["folder"] for row in rows[:2]] == ["fog_severity1", "fog_severity5"]
    assert rows[2]["l2"] < rows[3]["l2"]
    assert rows[3]["adversarial"]["ap"] < rows[3]["clean"]["ap"]
    with pytest.raises(InputError, match="--severity has no effect"):
        detect(severity=2)


def test_a_corruption_keeps_to_a_budget_where_one_is_given(pictures):
    assert change(pictures[0], Attacker(demo.DETECTOR, attack="fog", eps=3 / 255)(pictures[:1])[0]).max() == 3


def test_a_defences_setting(pictures):
    images = to_tensor(pictures[:1])

    def harm(spec):
        return (next(load_defence(spec, images).views(images, Randomness.seeded(0, "a"))).images - images).abs().mean()

    assert harm("jpeg:20") > harm("jpeg") == harm("jpeg:75")
    assert harm("median:5") > harm("median")
    assert harm("bit-depth:2") > harm("bit-depth")
    for spec, cause in (
        ("jpeg:0", "a quality from 1 to 100"),
        ("jpg:50", "did you mean 'jpeg'"),
        ("median:x", "a side"),
    ):
        with pytest.raises(InputError, match=cause):
            load_defence(spec, images)


def test_each_rung_goes_on_from_the_one_below_and_a_smaller_budgets_damage_stays(audit, monkeypatch):
    starts = []

    def run(job):
        """It works up to 11 levels, and gives up above."""
        levels = job.budget.eps / 16 * 255
        starts.append(job.start is not None)
        return job.result(job.clean + (0.5 - job.clean).sign() * (levels < 12) * levels / 255)

    monkeypatch.setitem(ATTACKS, "margin-pgd", Attack(summary="", run=run))
    (model,) = audit()["audit"]["models"]
    assert starts[-11:-4] == [False] + [True] * 6
    assert [rung["accuracy"] for rung in model["curve"][-3:]] == [3 / 12] * 3  # margins of 11.5, 12.5 and 13.5


def test_a_larger_linf_budget_never_shows_a_safer_model(audit, monkeypatch):
    plain = ATTACKS["margin-pgd"]

    def fails_at_8(job):
        return job.result(job.clean) if job.budget == Linf(8 / 255) else plain.run(job)

    monkeypatch.setitem(ATTACKS, "margin-pgd", replace(plain, run=fails_at_8))
    report = audit()
    assert [row["accuracy"] for row in report["audit"]["models"][0]["linf"]] == [1, 1, 10 / 12, 10 / 12]
    assert any("Twice the budget does less damage" in warning for warning in report["warnings"])
