import json
import shutil
import subprocess
import sys

import pytest

from detattack.cli import main
from detattack.cli.arguments import parse
from detattack.core.attack import refuse_unread, resolve
from detattack.data import demo
from detattack.resolving import attack_settings
from tests.conftest import ROOT


@pytest.fixture
def det(scenes, tmp_path):
    def run(*more, model=demo.DETECTOR, data=scenes):
        return main(["det", f"--model={model}", f"--data={data}", f"--out={tmp_path}/run", "--limit=2", *more])

    return run


def test_the_demo_falls_and_says_that_it_is_synthetic(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["clean"]["ap50"] > 0.8
    assert report["adversarial"]["ap50"] < 0.2
    assert "synthetic" in capsys.readouterr().out
    assert demo.DETECTOR.stat().st_size < 2e6
    assert main(["demo", "--out", str(tmp_path)]) == 0


def test_fail_under_sets_the_exit_status(det):
    assert det("--fail-under", "0.5") == 1
    assert det("--fail-under", "0") == 0


def test_bad_input_is_one_line_and_status_2(det, tmp_path, scenes, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "other.yaml").write_text(f"val: {scenes.parent}/images\nnames: [x, y, z]")
    cases = [
        (lambda: det("--eps", "8"), "did you mean 8/255?"),
        (lambda: det("--eps", "0.001"), "under one grey level"),
        (lambda: det("--steps", "2.5"), "--steps 2.5 must be a whole number"),
        (lambda: det("--epz", "1"), "--epz"),
        (lambda: det("--device", "cuda:77"), "CUDA devices"),
        (lambda: det(model="nothing.pt"), "nothing.pt: no such file"),
        (lambda: det(model="\x1b[2Ja.pt"), r"\x1b[2Ja.pt: no such file"),
        (lambda: det(model="timm/resnet18.a1_in1k"), "is a classifier"),
        (lambda: det(model=scenes), "not a readable PyTorch checkpoint"),
        (lambda: det(data=tmp_path / "empty"), "holds no images"),
        (lambda: det(data=tmp_path / "other.yaml"), "share no class name"),
        (lambda: main(["det"]), "--model and --data must be given"),
    ]
    for run, cause in cases:
        assert run() == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert not (tmp_path / "run").exists()


def test_a_yaml_file_holds_options_and_the_command_line_wins(det, tmp_path, capsys):
    preset = tmp_path / "preset.yaml"
    preset.write_bytes(
        "attack: vanishing\r\neps: 4/255\r\nsteps: 9\r\nmax-det: 50\r\nmulti_label: yes\r\n".encode("utf-16")
    )
    assert det("--config", str(preset), "--steps", "2") == 0
    settings = json.loads((tmp_path / "run/report.json").read_text())["settings"]
    assert [settings[key] for key in ("attack", "eps", "steps", "max_det", "multi_label")] == [
        "vanishing",
        4 / 255,
        2,
        50,
        True,
    ]
    for text, cause in (
        ("esp: 1", "did you mean 'eps'"),
        ("eps: 0.1\neps: 0.2", "line 2"),
        ("eps: [", "not valid YAML"),
        ("out:", "--out has no value"),
    ):
        preset.write_text(text)
        assert det("--config", str(preset)) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("preset", sorted((ROOT / "configs/papers").iterdir()), ids=lambda path: path.stem)
def test_the_papers_presets_name_real_attacks(preset):
    from detattack.classification.attacks import ATTACKS as CLASSIFIER_ATTACKS
    from detattack.detection.attacks import ATTACKS as DETECTOR_ATTACKS
    from detattack.options import Options

    command, table = ("det", DETECTOR_ATTACKS) if "`det`" in preset.read_text() else ("cls", CLASSIFIER_ATTACKS)
    options = Options(**parse([command, "--config", str(preset)])[1])
    assert options.attack
    refuse_unread(attack_settings(options), options.attack, [resolve(table, name) for name in options.attack])


@pytest.mark.parametrize("tool", ["attack_det", "attack_cls", "train_cls", "evaluate"])
def test_help_does_not_wait_for_torch(tool):
    command = [sys.executable, "-X", "importtime", ROOT / f"tools/{tool}.py", "--help"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "--data" in result.stdout
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr


def test_list_names_everything(capsys):
    assert main(["list"]) == 0
    assert {"tog-mislabel", "de-jsma", "auto", "jpeg,", "aconvnet,"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError("slip"), 4), (MemoryError(), 3), (RuntimeError("out of memory"), 3)]
)
def test_an_unexpected_error_is_one_line_and_is_not_a_failed_gate(det, monkeypatch, capsys, error, status):
    def failing(*arguments):
        raise error

    monkeypatch.setattr("detattack.api.execute", failing)
    assert det() == status
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_visdrone_folder_becomes_a_coco_file_and_none_is_overwritten(scenes, tmp_path, capsys):
    shutil.copytree(scenes.parent / "images", tmp_path / "drone/images")
    (tmp_path / "drone/annotations").mkdir()
    for image in (tmp_path / "drone/images").iterdir():
        (tmp_path / f"drone/annotations/{image.stem}.txt").write_text("10,20,30,40,1,4,0,0\n")
    out = tmp_path / "new/val.json"
    assert main(["visdrone-to-coco", str(tmp_path / "drone"), str(out)]) == 0
    content = json.loads(out.read_text())
    assert [box["bbox"] for box in content["annotations"]] == [[10, 20, 30, 40]] * 6
    assert (out.parent / content["images"][0]["file_name"]).is_file()
    assert main(["visdrone-to-coco", str(tmp_path / "drone"), str(out)]) == 2
    assert main(["visdrone-to-coco", str(tmp_path / "nothing"), str(tmp_path / "other.json")]) == 2
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["test-mmdet", "nothing.py", "a.pth"], ["train-mmdet", "nothing.py"]])
def test_mmdets_own_scripts_get_their_arguments(words, capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # which the scripts would set for good
    assert main(words) == 2
    assert "nothing.py: no such file" in capsys.readouterr().err
