"""`harden` from end to end, with each of its three trainers."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import detattack
from detattack import InputError, Model
from detattack.cli import main
from detattack.data import demo
from detattack.detection.adapters.yolo.checkpoints import importing_from
from detattack.hardening import checking
from tests.conftest import ROOT, TWO_RANKS, calm
from tests.detection.test_anchor_based import FORK
from tests.detection.yolo_models import tiny

# isort: split
from ultralytics import YOLO


class Trained(Exception):
    """Stands for the closing audit, which is most of a small hardening's time."""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("hardening made a network request")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def train(scenes, tmp_path, monkeypatch):
    """Hardens up to the audit, and returns the new checkpoint."""

    def stop(*arguments):
        raise Trained

    def run(model=demo.DETECTOR, out="out", **options):
        with pytest.raises(Trained):
            usual = {"data": scenes, "epochs": 1, "eps": "4/255", "steps": 1, "quiet": True}
            detattack.harden(model, out=tmp_path / out, **usual | options)
        return next((tmp_path / out).glob("hardened.*"))

    monkeypatch.setattr("detattack.api._run", stop)
    return run


def read(path):
    return torch.load(path, weights_only=False)


def changed(before, after):
    assert {name: value.dtype for name, value in before.items()} == {name: value.dtype for name, value in after.items()}
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_the_command_makes_the_demo_detector_tougher_and_shows_it_on_one_page(scenes, tmp_path, capsys):
    original, out = demo.DETECTOR.read_bytes(), tmp_path / "out"
    val = demo.write_scenes(tmp_path / "val", 2, seed=5)
    words = ["harden", f"--model={demo.DETECTOR}", f"--data={scenes}", f"--val={val}", f"--out={out}"]
    assert main([*words, "--epochs=3", "--lr=0.0002"]) == 0
    said, report = capsys.readouterr().out, detattack.load_run(out)
    about, (before, after) = report["hardening"], report["audit"]["models"]
    assert after["linf"][0]["ap50"] > before["linf"][0]["ap50"] + 0.1 and after["clean_ap50"] > 0.7
    assert about["gained"] and [row["epoch"] for row in about["epochs"]] == [0, 1, 2, 3]
    assert f"epoch 3 of 3: AP50 {about['epochs'][3]['clean_ap50']:.3f} clean" in said
    assert demo.DETECTOR.read_bytes() == original

    model = YOLO(out / "hardened.pt")
    assert model.names == dict(enumerate(demo.CLASSES)) and len(model(val.parent / "images", verbose=False)[0].boxes)
    assert b"detattack." not in (out / "hardened.pt").read_bytes()  # no class of ours
    assert model.ckpt["detattack"] == about["settings"] | {"epoch": about["best_epoch"]}
    assert [about["settings"][key] for key in ("attack", "eps", "steps")] == ["untargeted", 1 / 255, 1]

    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Hardening made the model more robust" in page and 'id="epochs"' in page and 'id="comparisons"' in page
    assert report.draw().size == (demo.WIDTH, demo.HEIGHT)
    about |= {"gained": False, "reason": "the hardened model does no better under attack"}
    (out / "report.json").write_text(json.dumps(report))
    assert main(["report", str(out)]) == 0
    assert "Nothing was gained: the hardened" in (out / "report.html").read_text(encoding="utf-8")


def test_an_interrupted_training_carries_on_to_the_same_weights_and_keeps_its_best_epoch(train, tmp_path, monkeypatch):
    def scored(*figures):
        """Each is the clean and attacked AP50 of the next checkpoint, and after the last the user presses Ctrl-C."""
        left = list(figures)

        def check(self, checkpoint):
            if not left:
                raise KeyboardInterrupt
            return dict(zip(("clean_ap50", "attacked_ap50"), left.pop(0)))

        monkeypatch.setattr(checking.Check, "__call__", check)

    figures, small = [(1, 0), (0.9, 0.1), (0.7, 0.5), (0.5, 0.6)], {"epochs": 3, "limit": 2, "imgsz": 128}
    scored(*figures)
    whole = read(train(out="whole", **small))
    scored(*figures[:2])
    with pytest.raises(KeyboardInterrupt):
        train(**small)
    assert not (tmp_path / "out/hardened.pt").exists()
    scored(*figures[2:])
    resumed = read(train(**small))
    assert whole["detattack"]["epoch"] == resumed["detattack"]["epoch"] == 2
    assert not changed(whole["model"].state_dict(), resumed["model"].state_dict())
    (tmp_path / "out/hardened.pt").unlink()
    assert read(train(**small))["detattack"]["epoch"] == 2  # with no more training
    with pytest.raises(InputError, match=r"holds another run \(--lr was 0\.0001\)"):
        train(**small, lr=0.01)


def yolov5_checkpoint(path):
    torch.manual_seed(0)
    with importing_from(FORK):
        from models import yolo

        model = calm(yolo.Model(torch.nn.Identity, yolo.Detect), torch.rand(2, 3, 64, 64))
        entries = {"epoch": 7, "best_fitness": np.array([0.1]), "optimizer": {"state": {}}, "opt": {"imgsz": 128}}
        torch.save({"model": None, "ema": model.half(), "folder": path.parent, **entries}, path)
    return model.state_dict()


def test_a_yolov5_comes_back_in_its_own_classes(train, tmp_path):
    before = yolov5_checkpoint(tmp_path / "v5.pt")
    path = train(tmp_path / "v5.pt", lr=0.01, limit=2)
    with importing_from(FORK):
        after = read(path)
    assert type(after["model"]).__module__ == "models.yolo" and after["model"].hyp["anchor_t"] == 3
    assert [after[key] for key in ("ema", "optimizer", "epoch", "folder")] == [None, None, -1, tmp_path]
    moved = changed(before, after["model"].state_dict())
    assert moved >= {name for name, value in before.items() if value.ndim == 4}
    assert not [name for name in moved if "running" in name or "anchors" in name]


@pytest.mark.parametrize("form", [{"nms_free": True}, {"channels": 1}])
def test_a_live_ultralytics_model_is_left_alone_and_all_its_heads_learn(train, tmp_path, form):
    model = tiny(tmp_path, **form)
    before = {name: value.clone() for name, value in model.model.state_dict().items()}
    after = YOLO(train(model, lr=0.01, limit=2, imgsz=192)).model.state_dict()
    assert not changed(before, model.model.state_dict())
    assert changed(before, after) >= {name for name in before if name.endswith("cv3.0.2.weight")} != set()


def test_an_mmdet_model_learns_in_its_frozen_stages_too_and_mmengine_loads_it(train, tmp_path):
    from tests.mmdet.conftest import RETINANET, live, saved  # which skips this test without mmdet

    # isort: split
    from mmengine import DefaultScope
    from mmengine.runner import load_checkpoint

    with DefaultScope.overwrite_default_scope("mmdet"):
        model = live(RETINANET)
    assert model.cfg.model.backbone.frozen_stages == 1
    before = {name: value.clone() for name, value in model.state_dict().items()}
    path = train(**saved(model, tmp_path), limit=2, class_map="a=car,b=truck,c=bus")
    meta = load_checkpoint(model, str(path), strict=True)["meta"]
    assert path.name == "hardened.pth" and meta["dataset_meta"] == model.dataset_meta
    assert meta["detattack"]["eps"] == 4 / 255
    moved = changed(before, model.state_dict())
    assert {"backbone.conv1.weight", "bbox_head.retina_cls.weight"} <= moved
    assert not [name for name in moved if "running" in name]


RANKS = """
import os, sys, torch, detattack, detattack.api
from detattack.hardening import course

end_epoch = course.Course.end_epoch

def noting(self):
    torch.save(self._network.state_dict(), f"{self.settings.out}-{self.ranks.rank}.pt")
    end_epoch(self)

course.Course.end_epoch, detattack.api._run = noting, lambda *arguments: 1 / 0
torch.distributed.init_process_group("gloo")
for out, model in (("free", sys.argv[1]), ("anchors", "v5.pt")):
    try:
        detattack.harden(model, sys.argv[2], out=out, epochs=1, imgsz=128, lr=0.01, quiet=True)
    except ZeroDivisionError:
        pass
torch.distributed.barrier()
os._exit(0)
"""


def test_two_ranks_train_one_model(scenes, tmp_path):
    yolov5_checkpoint(tmp_path / "v5.pt")
    (tmp_path / "ranks.py").write_text(RANKS)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *TWO_RANKS, "ranks.py", demo.DETECTOR, scenes]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for out in ("free", "anchors"):
        assert not changed(*(read(tmp_path / f"{out}-{rank}.pt") for rank in range(2)))
        assert (tmp_path / out / "hardened.pt").exists()
    assert changed(*(read(path)["model"].state_dict() for path in (demo.DETECTOR, tmp_path / "free/hardened.pt")))


def test_what_cannot_be_hardened_is_refused_before_anything_is_written(train, scenes, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/hardened.pt").write_bytes(demo.DETECTOR.read_bytes())
    (tmp_path / "other.yaml").write_text(f"val: {scenes.parent}/images\nnames: [x, y, z]")
    cases = [
        ({"model": tmp_path / "mine/hardened.pt", "out": "mine"}, "never writes into its input"),
        ({"out": "mine"}, "holds files that are not a run"),
        ({"model": tiny(tmp_path, "Segment")}, "Segment head"),
        ({"model": "yolo11n.pt"}, "no such file$"),
        ({"model": "a.onnx"}, "of the onnx family"),
        ({"model": Model(demo.DETECTOR, tile=64)}, "whole frames"),
        ({"model": [demo.DETECTOR] * 2}, "one --model"),
        ({"val": scenes.parent / "images/scene000.png"}, "has no labels"),
        ({"val": tmp_path / "other.yaml"}, "hold no object of the model's classes"),
        ({"data": demo.write_scenes(tmp_path / "one", 1)}, "once those of --val are set aside"),
        ({"attack": "auto"}, "whole data set"),
        ({"attack": "dag"}, "needs region proposals"),
        ({"eps": 0}, "nothing to harden against"),
    ]
    for options, cause in cases:
        with pytest.raises(InputError, match=cause):
            train(**options)
    assert not (tmp_path / "out").exists()
    assert (tmp_path / "mine/hardened.pt").read_bytes() == demo.DETECTOR.read_bytes()
