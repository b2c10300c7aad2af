"""No figure may make a model look safer than the run has shown it to be."""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import detattack
from detattack import Attacker, GateFailed, InputError, wrap_module
from detattack.analysis.detection import DetectionScorer
from detattack.analysis.warnings import false_safety
from detattack.analysis.worst_case import Analysis
from detattack.classification.attacks import ATTACKS
from detattack.core.attack import Attack
from detattack.core.loop import Perturbed
from detattack.core.transforms import View
from detattack.data import coco, demo
from detattack.data.annotations import DetectionSet
from detattack.data.detection_sets import load_detection_set
from detattack.data.images import Item, read_picture
from detattack.detection.attacks import ATTACKS as DETECTOR_ATTACKS
from detattack.detection.job import DetectionJob
from detattack.runs.condition import Condition
from detattack.runs.ledger import Ledger, attacked_key, clean_key
from detattack.settings import Scoring
from tests.conftest import ROOT
from tests.toys import BrightCells, Brightness, cells_picture


def own(function, **fields):
    return Attack(summary="", run=lambda job: Perturbed(function(job)), reads=(), **fields)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda job: job.clean + 51 / 255, {}, "moved by 51 grey levels, where 2 are allowed"),
        (lambda job: job.clean - 3 / 255, {}, "moved by 3 grey levels"),
        (lambda job: job.clean.add_(51 / 255), {}, "moved by 51"),
        (lambda job: job.clean + 1 / 255, {"norm": "l2", "eps": 0.3}, "an L2 norm of 0.3074, not 0.3"),
        (lambda job: job.clean + 1 / 255, {"masks": "objects"}, "outside the mask"),
        (lambda job: job.clean / 0, {}, "not finite"),
        (lambda job: job.clean[..., 1:], {}, "same shape"),
        (lambda job: job.clean, {}, "had no effect"),
    ],
)
def test_every_attack_is_held_to_its_budget_and_mask(monkeypatch, function, options, cause):
    monkeypatch.setitem(DETECTOR_ATTACKS, "own", own(function))
    attacker = Attacker(wrap_module(BrightCells(), ["a", "b"]), attack="own", **{"eps": 2 / 255} | options)
    with pytest.raises(InputError, match=cause):
        attacker([cells_picture((0, 0, 0))])


def test_a_classifier_attack_passes_the_same_exit(greys, monkeypatch):
    monkeypatch.setitem(ATTACKS, "own", own(lambda job: job.clean + 0.2))
    with pytest.raises(InputError, match="broke its budget"):
        greys(attack="own")


class Rounding(torch.nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "deepfool"])
def test_an_attack_without_a_gradient_is_an_error_even_after_a_random_start(greys, tmp_path, attack):
    with pytest.raises(InputError, match=f"{attack} had no effect on any of 4 images"):
        greys(model=torch.nn.Sequential(Rounding(), Brightness()), attack=attack)
    assert not (tmp_path / "run/report.json").exists()


def test_an_attack_with_nothing_to_aim_at_is_an_error(detect):
    with pytest.raises(InputError, match="had no effect"):
        detect(attack="mislabel", conf=0.9999, limit=1, steps=1)


def test_a_masked_gradient_passes_no_gate(greys):
    with pytest.raises(GateFailed, match="no gradient") as failure:
        greys(model=torch.nn.Sequential(Rounding(), Brightness()), attack="auto", fail_under=0.5)
    assert failure.value.report["adversarial"]["accuracy"] == 1


def test_the_gate_in_python_and_the_headline_take_the_worst_row(greys):
    report = greys(attack="noise,fgsm", eps="2/255,10/255", fail_under=0.5)
    assert (report["headline"], report["adversarial"]["accuracy"], report["gate"]["passed"]) == (3, 0.5, True)
    with pytest.raises(GateFailed, match=r"0\.5000, is under 0\.51"):
        greys(attack="noise,fgsm", eps="2/255,10/255", fail_under=0.51)


def test_auto_takes_each_images_worst_case_for_each_victim(greys, monkeypatch, tmp_path):
    """Darkening fools the bright chips and brightening the dark ones, so only their mixture fools all."""
    for name, levels in (("pgd", -15), ("margin-pgd", 15), ("mi-fgsm", 1)):
        monkeypatch.setitem(ATTACKS, name, own(lambda job, levels=levels: job.clean + levels / 255))
    victims = [Brightness(), detattack.Model(Brightness(-20), name="inverse")]
    plain, inverse = greys(attack="auto", victim=victims)["results"]
    assert [plain["auto"]["accuracy"][name] for name in ("pgd", "margin-pgd", "mixture")] == [0.5, 0.5, 0]
    assert plain["adversarial"]["accuracy"] == inverse["adversarial"]["accuracy"] == 0
    per_image = json.loads((tmp_path / "run/per_image.json").read_text())
    assert [record["attack"] for record in per_image] == ["pgd", "pgd", "margin-pgd", "margin-pgd"]
    shown = [read_picture(tmp_path / "run" / row["files"] / "images/bright/0.png").max() for row in (plain, inverse)]
    assert shown == [120, 150]


def test_auto_warns_when_twice_the_budget_does_less(greys, monkeypatch):
    def backfiring(job):
        return job.clean + (job.budget.eps < 0.1) * torch.sign(0.5 - job.clean) * 15 / 255

    monkeypatch.setitem(ATTACKS, "pgd", own(backfiring))
    (warning,) = greys(attack="auto")["warnings"]
    assert warning.startswith("Twice the budget does less damage (1.000 against 0.000)")


@pytest.mark.parametrize(
    ("figures", "expected"),
    [((0.2, 0.26, 0.2, 0.24), []), ((0.2, 0.24, 0.2, 0.1), ["Random"]), ((0.04, 0.04, 0.2, 0.26), ["Twice"])],
)
def test_the_checks_allow_a_twentieth_of_the_clean_figure(figures, expected):
    assert [warning.split()[0] for warning in false_safety(1, *figures)] == expected


def test_a_classifier_ensemble_follows_every_member(greys, tmp_path):
    greys(model=[Brightness(sees=slice(0, 4)), Brightness(sees=slice(12, 16))], attack="fgsm", eps=2 / 255)
    assert read_picture(tmp_path / "run/images/bright/0.png")[0, :, 0].tolist() == [133] * 4 + [135] * 8 + [133] * 4


def test_a_detector_ensemble_follows_every_member():
    picture = cells_picture((0, 0, 0), (0, 3, 0))
    members = [wrap_module(BrightCells(sees=sees), ["a", "b"]) for sees in (slice(0, 16), slice(48, 64))]
    (attacked,) = Attacker(members, attack="vanishing", eps=4 / 255, steps=1)([picture])
    assert attacked[0, ::16, 0].tolist() == [129, 100, 100, 129]


@pytest.mark.parametrize(("options", "unseen"), [({}, False), ({"per_class": 1}, True), ({"limit": 1}, True)])
def test_nothing_is_fitted_on_an_image_that_it_attacks(greys, monkeypatch, options, unseen):
    def fit(draw):
        return {"seen": torch.cat([draw().clean[:, 0, 0, 0] for _ in range(8)]).unique()}

    def run(job):
        assert len(job.fitted["seen"])
        assert not torch.isin(job.clean[:, 0, 0, 0], job.fitted["seen"]).any()
        return job.result(job.clean + 1 / 255)

    monkeypatch.setitem(ATTACKS, "own", Attack(summary="", run=run, fit=fit, reads=("steps", "fit_data")))
    assert ("not scored" in greys(attack="own", **options)["notes"][-1]) == unseen


def test_fitting_data_that_is_all_scored_is_refused(greys, tmp_path):
    with pytest.raises(InputError, match="only images that are scored"):
        greys(attack="fast-cw", fit_data=tmp_path / "greys")


def documented_check(folder):
    (recipe,) = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs/run-folder.md").read_text(), re.DOTALL)
    with contextlib.redirect_stdout(None):
        exec(recipe.replace("runs/v", str(folder)), {})


CASES = {
    "a class without a partner": ({2: "van"}, {}),
    "two classes scored as one": ({0: "cab", 1: "lorry"}, {"class_map": "car=cab,car=lorry"}),
    "two model classes as one": ({}, {"class_map": {"car": "car", "truck": ["car"]}}),
    "an unused class of the same name": ({-1: "car"}, {}),
    "visdrone's protocol": ({}, {"protocol": "visdrone"}),
    "no detections left": ({}, {"attack": "vanishing", "eps": 0.3, "steps": 10}),
    "several conditions and a defence": ({}, {"defence": "none,bit-depth"}),
    "no labels": (None, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_documented_check_agrees_with_every_report(detect, scenes, tmp_path, case):
    renamed, options = CASES[case]
    data = load_detection_set(scenes, limit=2)
    regions = np.array([[0.0, 0, 200, 100]])
    content = coco.as_coco(replace(data, truths=[replace(truth, regions=regions) for truth in data.truths]), tmp_path)
    content["categories"].insert(0, {"id": -1, "name": "unused"})
    for category in content["categories"]:
        category["name"] = (renamed or {}).get(category["id"], category["name"])
    (tmp_path / "val.json").write_text(json.dumps(content))
    source = scenes.parent / "images" if renamed is None else tmp_path / "val.json"
    report = detect(**{"data": source, "limit": 2, "steps": 1, "eps": 3 / 255} | options)
    assert report["clean"]["ap50"] > 0.3
    documented_check(tmp_path / "run")


def test_each_objects_fate_is_stored(detect, tmp_path):
    report = detect(attack="vanishing", limit=1, eps=16 / 255)
    fates, truth = (json.loads((tmp_path / "run" / name).read_text()) for name in ("objects.json", "ground_truth.json"))
    assert [fate["id"] for fate in fates] == [annotation["id"] for annotation in truth["annotations"]]
    assert sum(fate["clean"] >= 0.25 for fate in fates) == report["clean"]["detections"] == len(fates)
    assert max(fate["adversarial"] for fate in fates) < 0.25
    assert [category["name"] for category in truth["categories"]] == demo.CLASSES


def test_each_member_of_an_ensemble_weighs_the_same_whatever_the_scale_of_its_loss():
    """The members pull as (100, 100) and (-1.5, 0.5). Normalised, they sum to (-0.5, 1.5)."""
    slopes = [torch.tensor([100.0, 100.0]), torch.tensor([-1.5, 0.5])]
    members = [SimpleNamespace(tiles=[], slope=slope) for slope in slopes]
    images = torch.zeros(1, 1, 1, 2, requires_grad=True)
    job = DetectionJob(clean=images, budget=None, recipe=None, rng=None, surrogates=members)
    loss = job.objective(lambda member: lambda view: (view.images * member.slope).sum((1, 2, 3)))(
        View(images, [0], None)
    )
    assert torch.autograd.grad(loss, images)[0].flatten().tolist() == pytest.approx([-0.5, 1.5])


def test_auto_takes_a_single_attack_where_that_is_worse_than_the_mixture():
    """Lowering a true score leaves AP50 at 1. Outranking it leaves more of the score, and halves AP50."""
    box, far = [0, 0, 9, 9], [50, 50, 59, 59]
    found = {"lower": [[*box, 0.3, 0]], "outrank": [[*far, 0.95, 0], [*box, 0.8, 0]]}
    members, ledger = {name: Condition(name=name, folder=PurePosixPath(name)) for name in found}, Ledger()
    for name, member in members.items():
        ledger.predictions[clean_key(member, 0)][0] = np.float32([[*box, 0.9, 0]])
        ledger.predictions[attacked_key(member, 0)][0], ledger.records[name][0] = np.float32(found[name]), {}
    data = DetectionSet([Item("a", None, (64, 64), "")], ["a"])
    analysis = Analysis(ledger, {0: DetectionScorer(data, ["a"], [([0], [0])], Scoring())})
    result = analysis.result(Condition(name="auto", members=members), 0)
    assert (result.chosen, result.attacked.figures["ap50"]) == ("outrank", pytest.approx(0.5))
