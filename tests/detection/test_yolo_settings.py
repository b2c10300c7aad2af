"""What ultralytics' checkpoints and live models record, the forms in which they are saved, and the refusals."""

import copy
import json
import pickle
import sys
import zipfile
from pathlib import PureWindowsPath

import dill
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import detattack
from detattack import InputError
from detattack.core import pickles
from detattack.core.boxes import as_xywh
from detattack.core.pixels import resize, to_tensor
from detattack.data.images import read_picture
from detattack.detection.adapters.yolo import base
from detattack.detection.adapters.yolo.checkpoints import importing_from
from tests.detection.yolo_models import (
    NAMES,
    NOISE,
    SIDE,
    adapter,
    assert_same_rows,
    assert_yields,
    ours,
    saved,
    theirs,
    tiny,
)

# isort: split
from ultralytics import YOLO
from ultralytics.nn.tasks import ClassificationModel

CLASSIFIER = {"nc": 2, "backbone": [[-1, 1, "Conv", [8, 3, 2]]], "head": [[-1, 1, "Classify", ["nc"]]]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


@pytest.mark.parametrize(
    "overrides",
    [
        {"imgsz": 128},
        {"imgsz": [32, 128]},
        {"iou": 0.3},
        {"max_det": 9},
        {"agnostic_nms": True, "iou": 0.3},
        {"classes": [0, 2]},
    ],
    ids=str,
)
def test_a_live_models_overrides_count_as_in_its_own_prediction(model, overrides):
    usual = adapter(model)
    model.overrides.update(overrides)
    detector = adapter(model)
    assert_same_rows(ours(detector), theirs(model))
    assert detector.settings != usual.settings == {"imgsz": SIDE, "iou": 0.7, "max_det": 500}
    assert not np.array_equal(ours(detector), ours(usual))


def test_classes_that_a_model_does_not_report_are_no_candidates(model):
    model.overrides["classes"] = 1
    detector = adapter(model)
    (head,) = detector.candidates(to_tensor(NOISE[:1]), detector.layout((64, SIDE)))
    assert (head.logits.sigmoid().amax((0, 1)) > 1e-6).tolist() == [False, True, False]


def test_training_arguments_that_prediction_ignores_are_ignored(model, tmp_path):
    arguments = {"imgsz": SIDE, "iou": 0.1, "max_det": 3, "classes": [1], "agnostic_nms": True, "augment": True}
    path = saved(model, tmp_path / "a.pt", train_args=arguments)
    assert_same_rows(ours(adapter(path)), theirs(YOLO(path)))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"augment": True}, "augmentation"), ({"tile": 64}, "tiling"), ({"classes": [7]}, "leaves none")],
)
def test_overrides_that_cannot_be_followed_are_refused(model, overrides, cause):
    model.overrides.update(overrides)
    with pytest.raises(InputError, match=cause):
        adapter(model)


@pytest.mark.parametrize("head", ["Detect", "Segment", "OBB", "RTDETRDecoder"])
def test_like_val_gives_the_predictions_of_val(tmp_path, head):
    model, sizes = tiny(tmp_path, head), [(64, 96), (150, 101), (77, 77), (41, 200)]
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number, size in enumerate(sizes):
        Image.fromarray(resize(NOISE[number], size)).save(tmp_path / f"images/{number}.png")
        outline = head in ("Segment", "OBB")
        (tmp_path / f"labels/{number}.txt").write_text("0 .1 .1 .5 .1 .5 .5 .1 .5" if outline else "0 .5 .5 .2 .2")
    (tmp_path / "data.yaml").write_text(f"train: images\nval: images\nnames: {NAMES}")
    detector, found = adapter(model, like_val=True), {}

    class Recording(model.task_map[model.task]["validator"]):
        def update_metrics(self, predictions, batch):
            (prediction,), (about,) = predictions, self._prepare_batch(batch)
            boxes = {key: prediction[key] for key in ("bboxes", "conf", "cls")}
            scale = self.scale_preds if head != "Segment" else super(type(self).__base__, self).scale_preds
            found[about["im_file"]] = torch.column_stack([scale(boxes, about)[key] for key in boxes]).numpy()
            super().update_metrics(predictions, batch)

    model.val(Recording, data=tmp_path / "data.yaml", batch=1, plots=False, project=tmp_path, verbose=False)
    assert len(found) == len(sizes)
    for file, expected in found.items():
        assert_same_rows(ours(detector, np.asarray(Image.open(file))), expected)


def test_like_val_gives_the_json_of_val_on_real_images(shared, tmp_path, monkeypatch):
    weights, files = shared / "weights/yolov5nu_visdrone.pt", sorted((shared / "data/visdrone/val/images").iterdir())
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for file in files[::70]:
        (tmp_path / "images" / file.name).write_bytes(file.read_bytes())
        (tmp_path / f"labels/{file.stem}.txt").write_text("0 .5 .5 .2 .2")
    (tmp_path / "data.yaml").write_text("train: images\nval: images\nnc: 10")
    monkeypatch.setattr("ultralytics.models.yolo.detect.DetectionValidator.eval_json", lambda self, stats: stats)
    results = YOLO(weights).val(data=tmp_path / "data.yaml", save_json=True, plots=False, project=tmp_path)
    rows, detector = json.loads((results.save_dir / "predictions.json").read_text()), adapter(weights, like_val=True)
    for file in files[::70]:
        expected = [
            [*row["bbox"], row["score"], row["category_id"] - 1] for row in rows if row["file_name"] == file.name
        ]
        found = ours(detector, read_picture(file))
        # val's NMS shifts each class's boxes in float32, which can tip an overlap that is at the threshold.
        assert_same_rows(np.hstack([as_xywh(found[:, :4]), found[:, 4:]]), np.array(expected), misses=1)


def test_a_grey_model_sees_a_picture_as_ultralytics_converts_it(tmp_path):
    model = tiny(tmp_path, channels=1)
    detector = adapter(saved(model, tmp_path / "a.pt"))
    for picture in (NOISE[0], resize(NOISE[1], (131, 75))):
        assert_same_rows(ours(detector, picture), theirs(model, picture))
    colour, grey = (
        to_tensor([picture]) for picture in (NOISE[0], np.array(Image.fromarray(NOISE[0]).convert("L").convert("RGB")))
    )
    layout = detector.layout((64, SIDE))
    assert torch.allclose(*(detector.candidates(each, layout)[0].logits for each in (colour, grey)), atol=0.1)
    assert_yields(detector, prefixes=["tog-"])


def test_other_numbers_of_channels_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"images of 4 channels; only RGB and grey models are supported$"):
        adapter(saved(tiny(tmp_path, channels=4), tmp_path / "a.pt"))


def test_an_old_single_class_model_reports_its_best_output_as_one_class(model, tmp_path):
    detector = adapter(saved(model, tmp_path / "a.pt", train_args={"imgsz": SIDE, "single_cls": True}))
    expected = theirs(model, agnostic_nms=True) * [1, 1, 1, 1, 1, 0]
    assert detector.names == ["item"]
    assert_same_rows(ours(detector), expected)
    detattack.check_detector(detector, NOISE[:1])


def rewritten(path, old, new):
    """The checkpoint with other text in its pickle."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(path.with_name("new.pt"), "w") as target:
        for name in source.namelist():
            content = source.read(name)
            assert old in content or not name.endswith("data.pkl")
            target.writestr(name, content.replace(old, new) if name.endswith("data.pkl") else content)
    return path.with_name("new.pt")


@pytest.mark.parametrize("writer", [pickle, dill])
@pytest.mark.parametrize("form", ["fused", "half", "bare", "whole object", "parallel", "in training"])
def test_a_checkpoint_loads_however_it_was_saved(model, tmp_path, writer, form):
    network = model.model.half().float()
    expected = theirs(copy.deepcopy(model))
    arguments = {"data": PureWindowsPath("D:/data.yaml"), "class_weights": np.ones(3)}
    content = {
        "fused": lambda: {"model": network.fuse(verbose=False), "train_args": arguments},
        "half": lambda: {"model": network.half(), "ema": None},
        "bare": lambda: network,
        "whole object": lambda: model,
        "parallel": lambda: {"model": nn.DataParallel(network)},
        "in training": lambda: {"model": None, "ema": network.train(), "optimizer": {"state": {}}},
    }[form]()
    torch.save(content, tmp_path / "a.pt", pickle_module=writer)
    detector = adapter(tmp_path / "a.pt", imgsz=SIDE)
    assert detector.names == NAMES
    assert_same_rows(ours(detector), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"modules.conv\nConv\n", b"modules\nConv\n"), (b"tasks\nDetectionModel", b"tasks\nYOLOv10DetectionModel")],
)
def test_the_names_that_older_releases_gave_to_classes_load(model, tmp_path, old, new):
    assert_same_rows(ours(adapter(rewritten(saved(model, tmp_path / "a.pt"), old, new))), theirs(model))


def test_no_function_that_dill_stored_is_run(tmp_path):
    mark = tmp_path / "ran"

    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    calls = [
        Calls(lambda: mark.touch(), ()),
        Calls(dill._dill._eval_repr, (f"open({str(mark)!r}, 'w')",)),
        Calls(dill._dill._create_array, (open, (str(mark), "w"), None)),
    ]
    for call in calls:
        torch.save({"model": call}, tmp_path / "a.pt", pickle_module=dill)
        with pytest.raises(InputError):
            adapter(tmp_path / "a.pt")
    assert not mark.exists()


def test_dill_keeps_arrays_and_sets(tmp_path):
    torch.save({"array": np.arange(3.0), "set": {1, 2}}, tmp_path / "a.pt", pickle_module=dill)
    content = pickles.load(tmp_path / "a.pt")
    assert (content["array"].tolist(), content["set"]) == ([0, 1, 2], {1, 2})


def test_a_fork_of_the_ultralytics_package_runs_its_own_code(model, tmp_path):
    package = tmp_path / "fork/ultralytics"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "extra.py").write_text(
        "import torch\nclass Half(torch.nn.Module):\n    def forward(self, x):\n        return x.relu() / 2\n"
    )
    with importing_from(package.parent):
        from ultralytics.extra import Half
    model.model.model[4].act = nn.Hardtanh()
    path = rewritten(
        saved(model, tmp_path / "a.pt"), b"torch.nn.modules.activation\nHardtanh", b"ultralytics.extra\nHalf"
    )
    model.model.model[4].act = Half()
    with pytest.raises(InputError, match=r"ultralytics\.extra\.Half, which ultralytics 8\.4.* lacks.*--model-code"):
        adapter(path)
    installed = sys.modules["ultralytics"]
    assert_same_rows(ours(adapter(path, model_code=package.parent)), theirs(model))
    assert sys.modules["ultralytics"] is installed


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pt", lambda network: network.state_dict(), "only weights"),
        ("a.pth", lambda network: {"model": network.state_dict(), "epoch": 3}, "only weights"),
        ("a.pth", lambda network: {"state_dict": {"bbox_head.weight": torch.ones(1)}}, "give its config as --config"),
        ("a.pth", lambda network: {"state_dict": {}, "meta": {}}, "give its config as --config"),
        ("a.pt", lambda network: torch.ones(3), "not a YOLO checkpoint"),
        ("a.pt", lambda network: nn.Sequential(nn.Conv2d(3, 3, 1)), "no YOLO head"),
        ("a.pt", lambda network: torchvision.ops.MLP(2, [2]), "torchvision.*MLP, which is not a YOLO"),
        ("a.pt", lambda network: {"model": network, "modelopt": {"state": 1}}, "quantisation"),
        ("a.pt", lambda network: {"model": ClassificationModel(CLASSIFIER, verbose=False)}, "a classification model"),
    ],
)
def test_another_kind_of_file_is_named_for_what_it_is(model, tmp_path, name, make, cause):
    torch.save(make(model.model), tmp_path / name)
    with pytest.raises(InputError, match=cause) as refusal:
        adapter(tmp_path / name)
    assert "--model-code" not in str(refusal.value)


def test_a_live_model_without_boxes_or_layers_is_named_for_what_it_is(tmp_path):
    with pytest.raises(InputError, match="a classification model, which detects no boxes"):
        adapter(ClassificationModel(CLASSIFIER, verbose=False))
    (tmp_path / "best.onnx").touch()
    with pytest.raises(InputError, match=r"the exported file .*best\.onnx; give that file's path"):
        adapter(YOLO(tmp_path / "best.onnx", task="detect"))


@pytest.mark.parametrize("step", [(base, "prepare"), (torch, "load")])
def test_running_out_of_memory_is_not_blamed_on_the_file(model, tmp_path, monkeypatch, step):
    def full(*args, **options):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    path = saved(model, tmp_path / "a.pt")
    monkeypatch.setattr(*step, full)
    with pytest.raises(RuntimeError, match="allocate memory"):
        adapter(path)
