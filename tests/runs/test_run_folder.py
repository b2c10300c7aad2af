import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detattack
from detattack import InputError
from detattack.data import demo
from detattack.detection.adapters.yolo.anchor_free import AnchorFreeDetector
from detattack.runs import folder as folder_module
from tests.conftest import TWO_RANKS, saved_images


def scores(report):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in report["results"]]


def test_the_report_is_what_other_tools_find_on_the_saved_files(detect, tmp_path):
    from ultralytics import YOLO

    report, run = detect(attack="tog-vanishing", eps=2 / 255), tmp_path / "run"
    assert report == json.loads((run / "report.json").read_text())
    assert (report["format"], report["images"], report["linf"]) == (1, 6, 2)
    assert 0 < report["seconds"]["attack"] < report["seconds"]["total"]
    assert 0.05 < report["adversarial"]["ap50"] < 0.9 * report["clean"]["ap50"]
    model, settings = YOLO(demo.DETECTOR), {"conf": 0.001, "iou": 0.7, "max_det": 500}
    theirs = [
        {"image_id": path.stem, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for path in (run / "images").iterdir()
        for x1, y1, x2, y2, score, label in model.predict(path, **settings)[0].boxes.data.tolist()
    ]
    truth = COCO(run / "ground_truth.json")
    for results in (theirs, str(run / "adversarial.json")):
        check = COCOeval(truth, truth.loadRes(results), "bbox")
        check.params.maxDets = [500]
        check.evaluate()
        check.accumulate()
        assert check.eval["precision"][0, :, :, 0].mean() == pytest.approx(report["adversarial"]["ap50"], abs=1e-3)


def test_the_same_seed_gives_the_same_files(detect, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        detect(attack="tog-vanishing", steps=2, limit=2, seed=seed, out=tmp_path / name)
    assert saved_images(tmp_path / "a") == saved_images(tmp_path / "b") != saved_images(tmp_path / "c")


def test_several_conditions_and_victims(detect, tmp_path):
    (tmp_path / "copy").mkdir()
    twin = shutil.copy(demo.DETECTOR, tmp_path / "copy")
    rows = detect(attack="vanishing,noise", eps="2/255,0.03", victim=[demo.DETECTOR, twin], steps=3, limit=2)["results"]
    assert [row["folder"] for row in rows[::2]] == ["vanishing_eps2", "vanishing_eps7", "noise_eps2", "noise_eps7"]
    assert [row["victim"] for row in rows[:2]] == ["data/demo_detector", "copy/demo_detector"]
    assert rows[2]["adversarial"] == rows[3]["adversarial"]
    assert rows[2]["adversarial"]["ap50"] < rows[6]["adversarial"]["ap50"]
    own = tmp_path / "run" / rows[2]["folder"]
    assert json.loads((own / "report.json").read_text())["settings"]["eps"] == 7 / 255
    assert (own / "victims/copy-demo_detector/adversarial.json").exists()


def test_without_labels_the_clean_detections_are_the_truth(detect, scenes):
    report = detect(data=scenes.parent / "images", limit=2)
    assert report["clean"]["ap50"] == pytest.approx(1)
    assert report["adversarial"]["ap50"] < 0.3
    assert "no labels" in report["notes"][0]


def test_eval_scores_saved_images_as_the_run_did(detect, scenes, tmp_path):
    report = detect(limit=3, eps=2 / 255)
    again = detattack.evaluate(
        demo.DETECTOR, scenes, tmp_path / "run/images", limit=3, out=tmp_path / "again", quiet=True
    )
    assert (again["adversarial"], again["linf"]) == (report["adversarial"], 2)
    with pytest.raises(InputError, match="no image for scene003"):
        detattack.evaluate(demo.DETECTOR, scenes, tmp_path / "run/images", out=tmp_path / "more")


def test_auto_keeps_the_worst_case(detect, scenes, tmp_path):
    report = detect(attack="auto", eps=2 / 255, limit=3)
    figures = report["results"][0]["auto"]["ap50"]
    doubled = figures.pop("doubled")
    assert doubled < report["adversarial"]["ap50"] == min(figures.values()) < figures["noise"]
    assert not report["warnings"]
    again = detattack.evaluate(
        demo.DETECTOR, scenes, tmp_path / "run/images", limit=3, out=tmp_path / "again", quiet=True
    )
    assert (again["adversarial"], again["linf"]) == (report["adversarial"], 2)


def command(scenes, out, *launcher):
    options = "--attack tog-untargeted --steps 12 --batch 1 --threads 1 --quiet"
    options += f" --model {demo.DETECTOR} --data {scenes} --out {out}"
    return [sys.executable, *launcher, "-m", "detattack", "det", *options.split()]


SAME = {"attack": "tog-untargeted", "steps": 12, "batch": 1, "threads": 1}


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return scores(detattack.attack_detector(demo.DETECTOR, scenes, out=out, quiet=True, **SAME)), saved_images(out)


def test_a_killed_run_is_finished_by_two_ranks(scenes, tmp_path, unbroken):
    run, first = tmp_path / "run", tmp_path / "run/state/batch-000000.safetensors"
    with subprocess.Popen(command(scenes, run)) as process:
        while not first.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not (run / "report.json").exists()
    written = first.stat().st_mtime_ns
    output = subprocess.run(command(scenes, run, *TWO_RANKS), check=True, capture_output=True, text=True).stdout
    assert output.count("attacked AP50") == 1
    assert first.stat().st_mtime_ns == written
    assert (scores(json.loads((run / "report.json").read_text())), saved_images(run)) == unbroken


@pytest.mark.parametrize("failing", ["scene002.png", "batch-000004.safetensors", "report.json"])
def test_a_run_carries_on_after_a_full_disk(detect, tmp_path, unbroken, monkeypatch, failing):
    write = folder_module.write_atomically

    def filling(path, chunks, scratch):
        def half():
            yield b"half"
            raise OSError(errno.ENOSPC, "No space left on device")

        write(path, half() if path.name == failing else chunks, scratch)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space left.*{failing}"):
        patch.setattr(folder_module, "write_atomically", filling)
        detect(**SAME)
    assert not list(tmp_path.rglob(failing))
    assert (scores(detect(**SAME)), saved_images(tmp_path / "run")) == unbroken


def test_another_run_is_refused_and_nothing_is_overwritten(detect, scenes, tmp_path):
    data = shutil.copytree(scenes.parent, tmp_path / "data") / "data.yaml"
    same = {"data": data, "attack": "noise", "limit": 2}
    detect(**same)
    before = saved_images(tmp_path / "run")
    checkpoint = torch.load(demo.DETECTOR, weights_only=False)
    next(checkpoint["model"].parameters()).data += 0.01
    torch.save(checkpoint, tmp_path / "demo_detector.pt")
    for changes, cause in (
        ({"seed": 1}, "--seed"),
        ({"eps": 0.1}, "--eps"),
        ({"model": tmp_path / "demo_detector.pt"}, "model"),
    ):
        with pytest.raises(InputError, match=f"holds another run.*{cause}"):
            detect(**same | changes)
    with FileLock(tmp_path / "run/state/run.lock"), pytest.raises(InputError, match="in use"):
        detect(**same)
    (data.parent / "labels/scene000.txt").write_text("")
    with pytest.raises(InputError, match="different labels"):
        detect(**same)
    shutil.copy(data.parent / "images/scene005.png", data.parent / "images/scene000.png")
    with pytest.raises(InputError, match="different images"):
        detect(**same)
    assert saved_images(tmp_path / "run") == before


def test_a_run_stays_out_of_its_input_and_of_other_folders(detect, scenes, tmp_path):
    for out in (scenes.parent, scenes.parent / "images/run"):
        with pytest.raises(InputError, match="never writes into its input"):
            detect(out=out)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a run"):
        detect(out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("room", [2, 0])
def test_out_of_memory_means_a_smaller_batch_or_a_clear_message(detect, monkeypatch, room):
    candidates, sizes = AnchorFreeDetector.candidates, []

    def tight(self, inputs, layout):
        sizes.append(len(inputs))
        if len(inputs) > room:
            torch.empty(2**60, dtype=torch.uint8)
        return candidates(self, inputs, layout)

    monkeypatch.setattr(AnchorFreeDetector, "candidates", tight)
    if room:
        report = detect(steps=5)
        assert (report["images"], sizes[:3]) == (6, [6, 3, 2])
        assert report["asr"] > 0.7
    else:
        with pytest.raises(OSError, match=r"out of memory.*scene000"):
            detect()


@pytest.mark.parametrize("link", ["images", "deeper/images", "state"])
def test_a_run_never_writes_through_a_link(detect, scenes, tmp_path, link):
    data = shutil.copytree(scenes.parent, tmp_path / "data")
    (tmp_path / "run" / link).parent.mkdir(parents=True)
    (tmp_path / "run" / link).symlink_to(data / "images")
    before = saved_images(data)
    with pytest.raises(InputError, match="holds a link"):
        detect(data=data, attack="noise")
    assert saved_images(data) == before
    assert len(list((data / "images").iterdir())) == 6


def test_data_that_links_into_the_run_is_not_overwritten(detect, tmp_path):
    detect(attack="noise", limit=1)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/scene000.png").symlink_to(tmp_path / "run/images/scene000.png")
    with pytest.raises(InputError, match="never writes into its input"):
        detect(data=tmp_path / "linked")


@pytest.mark.parametrize("content", ["[]", "{}", "{", '{"format": 7, "settings": {}}'])
def test_a_damaged_manifest_is_named(detect, tmp_path, content):
    (tmp_path / "run/state").mkdir(parents=True)
    (tmp_path / "run/state/run.json").write_text(content)
    with pytest.raises(InputError, match=r"run\.json|format 7"):
        detect(attack="noise", limit=1)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_calls_alone_does_all_the_work(detect, tmp_path, unbroken, monkeypatch, rank):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    assert (scores(detect(**SAME)), saved_images(tmp_path / "run")) == unbroken
