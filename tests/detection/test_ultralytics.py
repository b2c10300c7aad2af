import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from detattack import Attacker, InputError
from detattack.core.boxes import iou
from detattack.core.pixels import resize, to_tensor
from detattack.data import demo
from detattack.data.images import read_picture
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.yolo import compat
from detattack.runtime import cpu_threads
from detattack.trainers import adversarial_trainer
from tests.conftest import calm, mean_score, rows_of

# isort: split
from ultralytics import YOLO

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def threads_come_back():
    with cpu_threads(torch.get_num_threads()):
        yield


def predicted(model, picture, **settings):
    return model.predict(picture[..., ::-1], **{"conf": 0.001, "max_det": 500, **settings}, verbose=False)[
        0
    ].boxes.data.numpy()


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
    assert rows == pytest.approx(predicted(YOLO(demo.DETECTOR), picture), abs=0.01)


@pytest.mark.parametrize(
    "family", ["yolov5n", "yolov5n-p6", "yolov8n", "yolov10n", "yolo11n", "yolo26n", "yolo26n-one-to-one"]
)
def test_every_family_loads_predicts_and_yields(tmp_path, family):
    torch.manual_seed(0)
    model, small = (
        YOLO(family.removesuffix("-one-to-one") + ".yaml"),
        list(np.random.default_rng(0).integers(256, size=(4, 128, 192, 3), dtype=np.uint8)),
    )
    for module in model.model.modules():
        if isinstance(module, torch.nn.Conv2d) and module.out_channels == 80 and module.bias is not None:
            module.bias.data.fill_(-3)  # untrained scores would all be under the lowest threshold
    calm(model.model, to_tensor(small))
    if family.endswith("one-to-one"):
        model.model.end2end = True
        model.fuse()
    torch.save({"model": model.model}, tmp_path / "a.pt")
    expected = predicted(model, small[0], imgsz=192)[:5]
    for source in (model, tmp_path / "a.pt"):
        (rows,) = Attacker(source, imgsz=192).predict(small[:1])
        assert rows[:5, 4:] == pytest.approx(expected[:, 4:], rel=0.01)
        assert iou(rows[:5, :4], expected[:, :4]).diagonal().min() > 0.98
    for attack in ("vanishing", "tog-vanishing"):
        attacker = Attacker(model, attack=attack, imgsz=192, precision="float32", eps=1 / 255)
        assert mean_score(attacker.detector, attacker(small[:1])[0]) < 0.99 * mean_score(attacker.detector, small[0])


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


def test_no_network_and_no_lost_threads(tmp_path):
    script = f"""
import os, sys, torch, detattack
threads, calls = torch.get_num_threads(), []
sys.addaudithook(lambda event, args: calls.append(event) if event in ("socket.connect", "socket.getaddrinfo") else None)
report = detattack.demo(limit=2, out={str(tmp_path / "run")!r})
from ultralytics.utils import SETTINGS, events
assert not calls, calls
assert SETTINGS["sync"] and not events.events.enabled
assert torch.get_num_threads() == threads and "OMP_NUM_THREADS" not in os.environ and "mmdet" not in sys.modules
"""
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("YOLO_", "OMP_", "PYTEST"))}
    subprocess.run([sys.executable, "-c", script], env=clean | {"YOLO_CONFIG_DIR": str(tmp_path)}, check=True)


def test_the_trainer_attacks_without_touching_batchnorm_or_gradients(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *names: None)  # which would download one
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
