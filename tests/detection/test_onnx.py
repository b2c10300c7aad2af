import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import detattack
from detattack import InputError, Model, check_detector
from detattack.cli import main
from detattack.core.boxes import iou
from detattack.core.pixels import to_tensor
from detattack.data import demo
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.base import predictions
from detattack.detection.adapters.yolo import compat  # noqa: F401  (before anything imports ultralytics)
from detattack.runtime import cpu_threads
from tests.conftest import calm, rows_of
from tests.detection.families import CPU, assert_same_rows, frameworks_imported_by, scene

# isort: split
import yaml
from ultralytics import RTDETR, YOLO

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing
HEADS = {
    "detect": ["Detect", ["nc"]],
    "obb": ["OBB", ["nc", 1]],
    "segment": ["Segment", ["nc", 4, 16]],
    "pose": ["Pose", ["nc", [2, 3]]],
    "rtdetr": ["RTDETRDecoder", ["nc", 32, 20, 2, 2, 1, 32]],
}


@pytest.fixture(autouse=True)
def threads_come_back():
    """With an export, ultralytics' predictor also lowers them to two."""
    with cpu_threads(torch.get_num_threads()):
        yield


def export(folder, task, end2end=False, **options):
    """A model of five layers under the task's head."""
    torch.manual_seed(0)
    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
    design = {"nc": 3, "end2end": end2end, "backbone": layers, "head": [[[3, 4], 1, *HEADS[task]]]}
    (folder / "small.yaml").write_text(yaml.safe_dump(design | ({"kpt_shape": [2, 3]} if task == "pose" else {})))
    model = RTDETR(str(folder / "small.yaml")) if task == "rtdetr" else YOLO(folder / "small.yaml", task=task)
    if task != "rtdetr":
        calm(model.model, to_tensor([scene((64, 96), seed) for seed in range(4)]))
    for name, weight in model.model.named_parameters():
        if "cv3" in name and name.endswith(".2.bias"):
            weight.data.fill_(-1)  # untrained scores would all be under the lowest threshold
    torch.save({"model": model.model}, folder / "small.pt")
    return type(model)(str(folder / "small.pt")).export(format="onnx", simplify=False, **{"imgsz": (64, 96)} | options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The demo detector's export."""
    return YOLO(shutil.copy(demo.DETECTOR, tmp_path_factory.mktemp("onnx"))).export(format="onnx", simplify=False)


def assert_predicts_as_ultralytics(file, pictures, task="detect", **settings):
    ours, theirs = load_detector(Model(file, **settings), CPU), YOLO(file, task=task.replace("rtdetr", "detect"))
    batch = ours._input.shape[0] if isinstance(ours._input.shape[0], int) else 1
    for picture in pictures:
        given = [picture[..., ::-1]] * batch
        result = theirs.predict(given, **{"conf": 0.001, "iou": 0.7, "max_det": 500, "verbose": False} | settings)[0]
        (found,) = predictions(ours, [picture])
        if task == "obb":
            wanted = result.obb.data[:, [0, 1, 2, 3, 5, 6, 4]].numpy()
            assert_same_rows(np.insert(found.oriented, [4, 4], found.rows()[:, 4:], 1), wanted)
        else:
            assert_same_rows(found.rows(), result.boxes.data.numpy())
    check_detector(ours, pictures[:1])


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *((task, {}) for task in HEADS),
        ("detect", {"batch": 2}),
        ("detect", {"nms": True}),
        ("segment", {"nms": True}),
        ("obb", {"nms": True}),
        ("detect", {"end2end": True, "nms": False}),
        ("obb", {"end2end": True, "nms": False}),
    ],
    ids=str,
)
def test_every_form_predicts_as_ultralytics_does(tmp_path, task, options):
    assert_predicts_as_ultralytics(export(tmp_path, task, **options), [scene((75, 201)), scene((150, 101))], task)


def test_a_dynamic_export_is_padded_only_to_its_stride(tmp_path):
    file = export(tmp_path, "detect", dynamic=True)
    assert_predicts_as_ultralytics(file, [scene((75, 201))], imgsz=128, iou=0.3, max_det=9)
    assert_predicts_as_ultralytics(file, [scene((30, 201))])


def test_half_and_quantised_exports(trained, pictures, tmp_path):
    onnx.save(convert_float_to_float16(onnx.load(trained)), tmp_path / "half.onnx")
    quantization.quantize_dynamic(trained, tmp_path / "int8.onnx", weight_type=quantization.QuantType.QUInt8)
    assert_predicts_as_ultralytics(tmp_path / "int8.onnx", pictures[:1])
    half, full = (rows_of(load_detector(file, CPU), pictures[0]) for file in (tmp_path / "half.onnx", trained))
    half, full = half[half[:, 4] > 0.5], full[full[:, 4] > 0.5]
    assert len(half) == len(full) > 0
    assert iou(half[:, :4], full[:, :4]).max(1).min() > 0.7  # rounding may make NMS keep a neighbour


def constant_model(file, output, **metadata):
    """A model that gives `output` for every 64 px picture."""
    given = onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, 64, 64])
    made = onnx.helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, None)
    node = onnx.helper.make_node("Constant", [], ["output0"], value=onnx.numpy_helper.from_array(np.float32([output])))
    graph = onnx.helper.make_graph([node], "constant", [given], [made])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, file)
    return file


@pytest.mark.parametrize(
    ("output", "metadata"),
    [
        ([[32, 32, 16, 8, 0.5, 0.2, 0.8], [33, 32, 16, 8, 0.5, 0, 0.6]], {}),
        ([[24, 28, 40, 36, 0.4, 1], [0, 0, 0, 0, 0, 0]], {"task": "detect"}),
        ([[0.5, 0.5, 0.25, 0.25, 0.1, 0.4]], {"task": "detect", "description": "Ultralytics rtdetr-l model"}),
    ],
    ids=["YOLOv5", "older YOLOv10", "older RT-DETR"],
)
def test_older_forms_by_hand(tmp_path, output, metadata):
    file = constant_model(tmp_path / "a.onnx", output, names="{0: 'a', 1: 'b'}", stride="32", **metadata)
    assert rows_of(load_detector(file, CPU), scene((64, 128))) == pytest.approx(np.array([[48, 24, 80, 40, 0.4, 1]]))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "no class names.*wrap_predictor"),
        ({"names": "open('ran', 'w')", "stride": "32"}, "metadata cannot be read"),
        ({"names": "['a']", "stride": "32", "task": "classify"}, "classify model, which predicts no boxes"),
        ({"names": str(list("abcd")), "stride": "32", "task": "detect"}, "does not fit its 4 class names"),
    ],
)
def test_a_file_that_is_no_such_export_is_refused(tmp_path, monkeypatch, metadata, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"a.onnx: .*{message}"):
        load_detector(constant_model("a.onnx", np.ones((7, 9)), **metadata), CPU)
    assert not (tmp_path / "ran").exists()


def test_missing_and_broken_files_and_a_size_that_it_cannot_take(trained, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(onnx.load(trained).SerializeToString()[:1000])
    for model, message in (
        (tmp_path / "absent.onnx", "no such file"),
        (tmp_path / "cut.onnx", "onnxruntime cannot load it"),
        (Model(trained, imgsz=1280), "for imgsz 1280, export it at that size"),
    ):
        with pytest.raises(InputError, match=message):
            load_detector(model, CPU)


def test_it_is_a_victim_and_is_scored_under_noise_but_has_no_gradient(trained, scenes, tmp_path, capsys):
    common = ["--data", str(scenes), "--limit", "2", "--quiet", "--out"]
    attack = ["det", "--model", str(demo.DETECTOR), "--attack", "vanishing", "--victim", trained]
    assert main([*attack, *common, str(tmp_path / "run")]) == 0
    assert main(["eval", "--model", trained, "--images", f"{tmp_path}/run/images", *common, f"{tmp_path}/eval"]) == 0
    assert main(["det", "--model", trained, "--attack", "noise", *common, str(tmp_path / "noise")]) == 0
    run, scored, noise = (detattack.load_run(tmp_path / name) for name in ("run", "eval", "noise"))
    assert run["adversarial"]["ap50"] == scored["adversarial"]["ap50"] < noise["adversarial"]["ap50"] / 2
    assert main(["det", "--model", trained, *common, str(tmp_path / "refused")]) != 0
    assert "it can only predict" in capsys.readouterr().err


def test_it_is_a_victim_beside_a_model_on_a_gpu(trained, cards, detect):
    report = detect(victim=trained, device="1", steps=4, limit=1)
    assert report["clean"]["ap50"] > 0.7 and report["adversarial"]["ap50"] < 0.3


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "detattack.detection.adapters.onnx", raising=False)
    with pytest.raises(InputError, match=r"needs onnxruntime.*\[onnx\]"):
        load_detector("best.onnx", CPU)


def test_its_user_imports_no_other_framework(trained):
    assert frameworks_imported_by(f"import detattack; detattack.Attacker({trained!r})") == {"onnxruntime"}
