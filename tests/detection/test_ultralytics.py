import copy
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from detattack import Attacker, InputError
from detattack.core.pixels import resize, to_tensor
from detattack.data import demo
from detattack.data.images import read_picture
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.yolo import compat
from detattack.trainers import adversarial_trainer
from tests.conftest import ROOT, calm, rows_of
from tests.detection.yolo_models import CPU, NOISE, adapter, assert_same_rows, ours, theirs

# isort: split
from ultralytics import YOLO
from ultralytics.utils import SettingsManager


@pytest.mark.parametrize("name", ["yolov5n_coco", "yolov5n_visdrone", "yolov5nu_visdrone"])
def test_predictions_match_the_frameworks_own(shared, name):
    detector = load_detector(shared / f"weights/{name}.pt", CPU)
    for file, expected in json.loads((shared / f"reference/{name}.json").read_text()).items():
        rows = rows_of(detector, read_picture(shared / "data/visdrone/val/images" / file))
        assert rows[rows[:, 4] >= 0.25] == pytest.approx(np.reshape(expected, (-1, 6)), abs=0.01)


@pytest.mark.parametrize("size", [(384, 640), (333, 201), (100, 150)])
def test_predictions_match_the_predictor_at_any_size(pictures, size):
    picture = resize(pictures[0], size)
    rows = rows_of(load_detector(demo.DETECTOR, CPU), picture)
    assert len(rows)
    assert rows == pytest.approx(theirs(YOLO(demo.DETECTOR), picture), abs=0.01)


@pytest.mark.parametrize("family", ["yolov5-p6", "yolov8", "yolov10n", "yolo11", "yolo26"])
def test_every_familys_layers_load_and_predict(tmp_path, family):
    design = compat.tasks.yaml_model_load(f"{family}.yaml") | {"scale": "n", "scales": {"n": [0.1, 0.125, 1024]}}
    torch.manual_seed(0)
    network = compat.tasks.DetectionModel(design, nc=3, verbose=False)
    calm(network, to_tensor([resize(picture, (128, 128)) for picture in NOISE]))
    torch.save({"model": network, "train_args": {"imgsz": 128}}, tmp_path / "a.pt")
    assert_same_rows(ours(adapter(tmp_path / "a.pt")), theirs(YOLO(tmp_path / "a.pt")))


def test_only_a_name_that_ultralytics_publishes_is_downloaded(monkeypatch):
    asked = []
    monkeypatch.setattr(compat.downloads, "attempt_download_asset", lambda name: asked.append(name) or demo.DETECTOR)
    assert Attacker("yolov5nu.pt").names == demo.CLASSES
    with pytest.raises(InputError, match="no such file"):
        Attacker("mine.pt")
    assert asked == ["yolov5nu.pt"]


def test_an_unknown_model_class_is_refused_by_name(tmp_path):
    torch.save({"model": json.JSONEncoder()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"json\.encoder\.JSONEncoder.*--model-code"):
        Attacker(tmp_path / "a.pt")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_model_is_untouched(detect, mode):
    model = YOLO(demo.DETECTOR)
    model.model.train().requires_grad_(True).model[0].eval().requires_grad_(False)

    def state():
        flags = [m.training for m in model.model.modules()], [(p.requires_grad, p.grad) for p in model.parameters()]
        return flags, {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    before = copy.deepcopy(state())
    with mode():
        report = detect(model=model, limit=2)
        with pytest.raises(InputError):
            detect(model=model, attack="mislabel", target="ship")
    assert report["adversarial"]["ap50"] < 0.3 * report["clean"]["ap50"]
    assert state() == before


def test_no_network_no_lost_threads_and_no_change_to_the_users_settings(tmp_path):
    settings, mine = tmp_path / "Ultralytics/settings.json", {"datasets_dir": "sets", "runs_dir": "mine"}
    settings.parent.mkdir()
    settings.write_text(before := json.dumps({"settings_version": "0.0.6", "api_key": "made-up", **mine}))
    script = f"""
import os, pathlib, sys, torch, detattack
threads, calls = torch.get_num_threads(), []
sys.addaudithook(lambda event, args: calls.append(event) if event in ("socket.connect", "socket.getaddrinfo") else None)
report = detattack.demo(limit=1, steps=1, quiet=True, out={str(tmp_path / "run")!r})
from ultralytics.utils import DATASETS_DIR, RUNS_DIR, SETTINGS, events
assert not calls, calls
assert SETTINGS["sync"] and not events.events.enabled
assert torch.get_num_threads() == threads and "OMP_NUM_THREADS" not in os.environ and "mmdet" not in sys.modules
assert (str(DATASETS_DIR), str(RUNS_DIR)) == ("sets", "mine")
assert pathlib.Path({str(settings)!r}).read_text() == {before!r}
SETTINGS["runs_dir"] = "other"
"""
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("YOLO_", "OMP_", "PYTEST"))}
    environment = clean | {"YOLO_CONFIG_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert json.loads(settings.read_text())["runs_dir"] == "other"  # the user's own change is still saved


@pytest.mark.parametrize("content", [None, "", "{damaged", '{"settings_version": "9", "new": 1}'])
def test_a_settings_file_in_any_state_is_left_alone(tmp_path, content):
    file = tmp_path / "settings.json"
    if content is not None:
        file.write_text(content)
    with compat.without_side_effects():
        assert SettingsManager(file)["runs_dir"]  # what the import runs
    assert [each.read_text() for each in tmp_path.iterdir()] == ([] if content is None else [content])


def test_an_older_ultralytics_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr("ultralytics.__version__", "8.3.200")
    with pytest.raises(InputError, match=r"ultralytics 8\.3\.200 is installed, and detattack needs 8\.4"):
        runpy.run_path(compat.__file__)
    assert f'"ultralytics=={compat.OLDEST_SUPPORTED}"' in (ROOT / "pyproject.toml").read_text()


def test_the_trainer_attacks_without_touching_batchnorm_or_gradients(scenes, tmp_path):
    seen = []

    class Watched(adversarial_trainer(eps=4 / 255)):
        def preprocess_batch(self, batch):
            clean, before = batch["img"].clone(), copy.deepcopy(self.model.state_dict())
            batch = super().preprocess_batch(batch)
            assert all(torch.equal(value, before[name]) for name, value in self.model.state_dict().items())
            assert self.model.training
            moved = (batch["img"] * 255).round() - clean
            assert not moved[(clean == 114).all(1, keepdim=True).expand_as(clean)].any()
            with torch.no_grad():
                judge = copy.deepcopy(self.model).eval()
                losses = [judge.loss(batch | {"img": images})[0].sum() for images in (clean / 255, batch["img"])]
            seen.append((moved.abs().amax((1, 2, 3)).tolist(), losses[1] > 1.1 * losses[0]))
            return batch

    data = demo.write_scenes(tmp_path / "data", 4)
    settings = {
        "epochs": 1,
        "batch": 4,
        "imgsz": 320,
        "workers": 0,
        "plots": False,
        "val": False,
        "amp": False,
        "mosaic": 0,
    }
    YOLO(demo.DETECTOR).train(trainer=Watched, data=data, project=tmp_path, device="cpu", **settings)
    assert seen == [([0, 4, 0, 4], True)]
