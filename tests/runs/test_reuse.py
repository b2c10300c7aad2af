"""Stored work is reused when it would be made the same again, and only then."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import detattack
from detattack import InputError, load_run
from detattack.classification.attacks import ATTACKS
from detattack.cli import main
from detattack.core.attack import Attack
from detattack.core.recipes import constant
from detattack.data import demo
from detattack.detection.attacks import ATTACKS as DETECTOR_ATTACKS
from detattack.runs import reuse
from detattack.runs.worker import Worker
from tests.conftest import ROOT
from tests.toys import Brightness


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


def shift_by(levels):
    return Attack(summary="", run=lambda job: job.result(job.clean + levels / 255), reads=())


@pytest.fixture(params=["same machine", "another machine"])
def machine(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if request.param == "another machine":
        monkeypatch.setattr(reuse, "_arithmetic", lambda device: None)


def test_an_unchanged_run_is_found_again_and_not_redone(greys, machine, monkeypatch):
    first = greys(out=None, attack="auto", defence=lambda images: images * 0.99)
    monkeypatch.setattr(Worker, "_finish", None)
    again = greys(out=None, attack="auto", defence=lambda images: images * 0.99)
    assert (again["settings"]["out"], again["adversarial"]) == (first["settings"]["out"], first["adversarial"])


@pytest.mark.parametrize("changed", ["model", "surrogate", "defence", "attack"])
def test_what_changed_without_its_weights_gets_a_folder_and_figures_of_its_own(greys, machine, monkeypatch, changed):
    def run(sign, **options):
        monkeypatch.setitem(ATTACKS, "own", shift_by(10 * sign))
        varied = {
            "model": {"model": Brightness(20 * sign), "attack": "noise"},
            "surrogate": {"model": Brightness(20 * sign), "victim": Brightness()},
            "defence": {"defence": lambda images: 0.5 + sign * (images - 0.5), "attack": "noise"},
            "attack": {"attack": "own"},
        }
        return greys(**varied[changed] | options)

    first = run(1, out=None)
    before = contents(folder := first["settings"]["out"])
    second, fresh = run(-1, out=None), run(-1, out="fresh")
    assert second["adversarial"] == fresh["adversarial"] != first["adversarial"]
    with pytest.raises(InputError, match=f"holds another run.*{'attack' if changed == 'surrogate' else changed}"):
        run(-1, out=folder)
    assert contents(folder) == before
    assert run(1, out=None)["settings"]["out"] == folder


def test_a_slight_retuning_is_seen_on_the_same_machine(classify, monkeypatch):
    classify(attack="mi-fgsm", per_class=1)
    row = ATTACKS["mi-fgsm"]
    monkeypatch.setitem(ATTACKS, "mi-fgsm", replace(row, recipe=replace(row.recipe, schedule=constant(1.52 / 255))))
    with pytest.raises(InputError, match="mi-fgsm has changed"):
        classify(attack="mi-fgsm", per_class=1)


def test_a_changed_way_of_fitting_is_seen(greys, monkeypatch):
    for size in (3, 5):
        row = Attack(
            summary="",
            run=lambda job: job.result(job.clean + job.fitted["shift"]),
            fit=lambda draw, size=size: {"shift": torch.tensor(size / 255)},
        )
        monkeypatch.setitem(ATTACKS, "own", row)
        if size == 3:
            assert greys(attack="own")["linf"] == 3
    with pytest.raises(InputError, match="own has changed"):
        greys(attack="own")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/format_1", tmp_path / "stored"))


def resume(data, out, **options):
    return detattack.attack_detector(demo.DETECTOR, data, device="cpu", out=out, quiet=True, **options)


UNFINISHED = {"attack": "tog-untargeted", "eps": 2 / 255, "steps": 4, "batch": 1, "precision": "float32"}


def test_finished_format_1_runs_open_with_nothing_to_redo(stored, monkeypatch):
    monkeypatch.setattr(Worker, "_finish", None)
    report = resume("frame.png", "run", attack="vanishing")
    assert (report["linf"], report["asr"], report["clean"]["detections"]) == (8, 1, 8)
    before = load_run("labelled")
    assert before == json.loads(Path("labelled/report.json").read_text())
    again = resume("drone", "labelled", attack="vanishing", eps=2 / 255, limit=2)
    assert [again[side]["ap"] for side in ("clean", "adversarial")] == pytest.approx(
        [before[side]["ap"] for side in ("clean", "adversarial")]
    )
    assert again["outcomes"] == before["outcomes"]
    before = load_run("classified")
    again = detattack.attack_classifier(
        "classifier.pt", "chips", attack="mi-fgsm", eps=0.1, device="cpu", out="classified", quiet=True
    )
    assert (again["clean"]["accuracy"], again["adversarial"]["confusion"]) == (1, before["adversarial"]["confusion"])


def test_an_unfinished_format_1_run_resumes(stored):
    with pytest.raises(InputError, match="not finished"):
        load_run("unfinished")
    first = Path("unfinished/state/batch-000000.safetensors").read_bytes()
    report = resume("drone", "unfinished", **UNFINISHED)
    assert Path("unfinished/state/batch-000000.safetensors").read_bytes() == first
    assert report["images"] == len(list(Path("unfinished/images").iterdir())) == 3
    assert report["adversarial"]["ap"] < report["clean"]["ap"]


@pytest.mark.parametrize("attack", ["untargeted", "vanishing"])
def test_another_machines_rounding_is_not_taken_for_a_change(detect, monkeypatch, attack):
    monkeypatch.setattr(reuse, "_arithmetic", lambda device: None)
    reports = []
    for fast in (True, False):
        monkeypatch.setattr("detattack.core.preparation.has_fast_bfloat16", lambda device, fast=fast: fast)
        reports.append(detect(attack=attack, limit=2))
    assert reports[0]["adversarial"] == reports[1]["adversarial"]


@pytest.mark.parametrize("change", ["revision", "steps", "objective"])
def test_it_is_refused_and_left_intact_if_its_attack_has_changed(stored, monkeypatch, change):
    row, before = DETECTOR_ATTACKS["tog-untargeted"], contents("unfinished")
    changes = {
        "revision": {"revision": 2},
        "steps": {"recipe": replace(row.recipe, schedule=constant(1 / 255))},
        "objective": {"run": DETECTOR_ATTACKS["fabrication"].run},
    }
    monkeypatch.setitem(DETECTOR_ATTACKS, "tog-untargeted", replace(row, **changes[change]))
    with pytest.raises(InputError, match="the attack tog-untargeted has changed"):
        resume("drone", "unfinished", **UNFINISHED)
    assert contents("unfinished") == before


def test_the_pages_of_format_1_are_rebuilt_and_no_picture_is_lost(stored):
    old = Path("classified/report.html").read_bytes()
    Path("labelled/report.html").unlink()
    assert main(["report", "labelled"]) == main(["report", "classified"]) == 0
    assert Path("labelled/report.html").read_text().count("data:image/") == 6
    assert Path("classified/report.html").read_text().count("data:image/") == 3
    assert Path("classified/report.earlier.html").read_bytes() == old


def test_a_page_is_rebuilt_as_it_was_without_the_data_or_a_framework(tmp_path):
    detattack.demo(limit=2, steps=2, eps="2/255,4/255", out=tmp_path, quiet=True)
    pages = {path: path.read_bytes() for path in tmp_path.rglob("report.html")}
    for path in pages:
        path.unlink()
    script = "import sys; from detattack.cli import main; assert not main() and 'ultralytics' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", tmp_path], check=True)
    assert {path: path.read_bytes() for path in pages} == pages
    assert len(pages) == 3
