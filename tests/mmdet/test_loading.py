"""What mmdet's test script reads, we read."""

import os
import sys
from collections import OrderedDict

import pytest
import torch
from mmdet.registry import MODELS

from benchmarks.mmdet_families import small_config
from detattack import InputError, Model
from detattack.core.modules import weights_digest
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.mmdet import checkpoints, configs
from detattack.detection.adapters.mmdet.loading import class_names
from tests.mmdet.conftest import NOISE, RETINANET, live, saved


@pytest.fixture(scope="module")
def model():
    return live(RETINANET)


@pytest.fixture
def load(model, tmp_path):
    """Loads a checkpoint of the given content, with the model's config and some more lines."""
    files = saved(model, tmp_path)
    text = files["config"].read_text()

    def run(content=None, lines=""):
        if content is not None:
            torch.save(content, files["model"])
        files["config"].write_text(f"{text}\n{lines}")
        return load_detector(Model(files["model"], config=files["config"], precision="float32"), torch.device("cpu"))

    return run


NAMED = "test_dataloader['dataset']['metainfo'] = dict(classes=('x', 'y', 'z'))\n"


def test_each_form_of_checkpoint_gives_the_same_weights(model, load):
    state = model.state_dict()
    others = {key: torch.zeros_like(value) for key, value in state.items()}
    for content in (
        state,
        {"state_dict": OrderedDict((f"module.{key}", value) for key, value in state.items()), "meta": None},
        {"state_dict": state, "ema_state_dict": {f"module.{key}": value for key, value in others.items()}},
        {"state_dict": state | {f"ema_{key.replace('.', '_')}": value for key, value in others.items()}},
    ):
        detector = load(content, NAMED)
        assert (detector.digest, detector.names) == (weights_digest(model), ["x", "y", "z"])


def test_the_classes_come_from_the_checkpoint_or_the_config_or_its_type_of_data_set(model, load, tmp_path):
    assert load(lines=NAMED).names == ["a", "b", "c"]
    assert load({"state_dict": model.state_dict(), "meta": {"CLASSES": ("d", "e", "f")}}).names == ["d", "e", "f"]
    (tmp_path / "classes.txt").write_text("g\nh\ni\n")
    listed = f"test_dataloader['dataset']['metainfo'] = dict(classes={str(tmp_path / 'classes.txt')!r})\n"
    assert load(model.state_dict(), listed).names == ["g", "h", "i"]
    with pytest.raises(InputError, match="nothing names the model's 3 classes"):
        load()
    assert class_names(3, [("a", "b"), ("x", "y", "z")]) == ["x", "y", "z"]
    assert class_names(3, [None, "car"], ("x", "y", "z")) == ["car", "unused-1", "unused-2"]
    with pytest.raises(InputError, match="has 1 classes, but its data set names 2"):
        class_names(1, [("a", "b")])


def test_a_stock_config_by_its_name_with_a_bare_state_dict(tmp_path):
    name = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py"
    torch.save(configs.build_model(configs.read(configs.located(name))).state_dict(), tmp_path / "a.pth")
    detector = load_detector(Model(tmp_path / "a.pth", config=name, precision="float32"), torch.device("cpu"))
    assert (len(detector.names), detector.names[:2]) == (80, ["person", "bicycle"])
    with pytest.raises(InputError, match=r"mmdet::yolox/none\.py: no such file"):
        configs.located("mmdet::yolox/none.py")


def test_custom_imports_are_found_beside_the_config(load, tmp_path):
    (tmp_path / "own_neck.py").write_text(
        "from mmdet.models import FPN\nfrom mmdet.registry import MODELS\n"
        "@MODELS.register_module(force=True)\nclass OwnNeck(FPN): pass\n"
    )
    before = list(sys.path)
    detector = load(lines="custom_imports = dict(imports=['own_neck'])\nmodel['neck']['type'] = 'OwnNeck'\n")
    assert (type(detector.model.neck).__name__, sys.path) == ("OwnNeck", before)
    with pytest.raises(InputError, match=r"not a readable mmdet config .*No module named 'absent_neck'"):
        load(lines="custom_imports = dict(imports=['absent_neck'])\n")
    with pytest.raises(InputError, match=r"its model cannot be built .*AbsentNeck"):
        load(lines="model['neck']['type'] = 'AbsentNeck'\n")


LAZY = """
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize
from mmdet.datasets import CocoDataset
from mmdet.models import RetinaNet

default_scope = None
model = {model!r}
model.update(type=RetinaNet)
pipeline = [dict(type=LoadImageFromFile), dict(type=Resize, scale=(128, 128), keep_ratio=True)]
labels = [dict(type=LoadAnnotations), dict(type=PackDetInputs)]
test_dataloader = dict(dataset=dict(type=CocoDataset, pipeline=pipeline + labels))
"""


def test_a_config_that_imports_its_classes(model, load, tmp_path):
    (expected,) = load().predict([NOISE])
    (tmp_path / "lazy.py").write_text(LAZY.format(model=small_config(RETINANET).model.to_dict()))
    detector = load_detector(Model(tmp_path / "model.pth", config=tmp_path / "lazy.py"), torch.device("cpu"))
    assert detector.predict([NOISE])[0].rows() == pytest.approx(expected.rows(), abs=1e-3)


def test_nothing_is_downloaded(load, tmp_path):
    absent = f"model['backbone']['init_cfg'] = dict(type='Pretrained', checkpoint={str(tmp_path / 'absent.pth')!r})\n"
    assert load(lines=absent).names == ["a", "b", "c"]
    config = small_config(RETINANET)
    config.model.backbone = {"type": "FromTimm", "pretrained": True}

    asked = []
    MODELS.register_module("FromTimm", True, lambda pretrained: asked.append(pretrained) or torch.nn.Identity())
    configs.build_model(config)
    assert (asked, config.model.backbone.pretrained) == ([False], True)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_weights_that_do_not_fit_are_never_attacked(model, load, tmp_path):
    state, key = model.state_dict(), "bbox_head.retina_cls.bias"
    meta = {"dataset_meta": model.dataset_meta, "trap": MakesFolder(tmp_path / "ran")}
    cases = {
        "lacks bbox_head.retina_cls.bias": {name: value for name, value in state.items() if name != key},
        "size mismatch for bbox_head.retina_cls.bias": {**state, key: torch.zeros(2)},
        "no place in the model for neck.extra": {**state, "neck.extra": torch.zeros(2)},
    }
    for cause, weights in cases.items():
        with pytest.raises(InputError, match=f"model.pth: does not fit the config.*{cause}"):
            load({"meta": meta, "state_dict": weights})
    assert checkpoints.load_from_local(tmp_path / "model.pth")["meta"]["trap"] is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("method", ["forward", "loss_by_feat", "__init__"])
def test_running_out_of_memory_is_not_taken_for_a_bad_model(model, load, monkeypatch, method):
    def exhausted(*args, **kwargs):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(type(model.bbox_head), method, exhausted)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        load()
