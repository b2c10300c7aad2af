"""Models of any framework: the wrappers, `check_detector`, `Model`, and the one attack path."""

import json
import shutil

import numpy as np
import pytest
import torch

import detattack
from detattack import Attacker, Detections, InputError, Layout, Model, check_detector, wrap_module, wrap_predictor
from detattack.cli import main
from detattack.core.boxes import iou
from detattack.core.pixels import resize
from detattack.core.randomness import Randomness
from detattack.data import demo
from detattack.data.images import encode, read_picture
from detattack.detection.adapters import nms
from tests.conftest import change
from tests.toys import BrightCells, cells_picture

NAMES = ["a", "b"]
PICTURE = cells_picture((0, 1, 0), (1, 3, 1))


def test_a_wrapped_module_predicts_and_is_attacked():
    detector = wrap_module(BrightCells(), NAMES)
    check_detector(detector, [PICTURE])
    (rows,) = Attacker(detector).predict([PICTURE])
    assert rows[:2] == pytest.approx(np.array([[16, 0, 32, 16, 0.7032, 0], [48, 16, 64, 32, 0.7032, 1]]), abs=1e-4)
    attacker = Attacker(detector, attack="mislabel", eps=40 / 255)
    (found,) = attacker.detect(attacker([PICTURE]))
    assert found.labels[iou(rows[:2, :4], found.boxes).argmax(1)].tolist() == [1, 0]


class Faulty(BrightCells):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, images):
        boxes, scores = super().forward(images - (images.mean() - 0.4) * (self.fault == "batch"))
        return {
            "detached": (boxes, scores.detach()),
            "logits": (boxes, 10 * scores - 5),
            "sizes": (torch.cat([boxes[..., :2] + 20, boxes[..., 2:] - boxes[..., :2]], 2), scores),
            "transposed": (boxes, scores.transpose(1, 2)),
            "random": (boxes, scores * torch.rand(())),
        }.get(self.fault, (boxes, scores))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("detached", "no gradient"),
        ("batch", "depends on the other pictures in its batch"),
        ("logits", r"must lie in \[0, 1\]"),
        ("sizes", "not corners"),
        ("transposed", "must return corners"),
        ("random", "changes from one call to the next"),
    ],
)
def test_the_checker_says_what_is_wrong_with_a_module(fault, cause):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=cause):
        check_detector(wrap_module(Faulty(fault), NAMES), [PICTURE])


@pytest.mark.parametrize("fault", ["channels", "layout", "scores"])
def test_the_checker_sees_candidates_that_are_not_the_predictions(fault):
    detector = wrap_module(BrightCells(), NAMES)
    candidates = detector.candidates
    if fault == "layout":
        detector.layout = lambda size: Layout(size, (size[0], size[1] + 16), left=8)
    else:
        detector.candidates = lambda x, layout: candidates(x[:, [1, 0, 2]] if fault == "channels" else x * 0.95, layout)
    with pytest.raises(InputError, match="candidates are not the predictions"):
        check_detector(detector, [PICTURE])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[0, 0, 5, 5, 0.9]], "not an array of the shape"),
        ([[0, 0, 5, 5, 1, 0.9]], "whole numbers"),
        ([[0, 0, 5, 5, 90, 1]], "scores outside 0 to 1"),
        ([[0, 0, 5, 5, 0.9, 2]], "outside its 2 names"),
        ([[0, 0, 5, np.nan, 0.9, 1]], "not finite"),
        ({"boxes": []}, "not a dict"),
    ],
)
def test_a_function_that_returns_something_else_is_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        check_detector(wrap_predictor(lambda picture: rows, NAMES))


def test_detections_from_rows_lists_and_tensors():
    found = Detections(torch.tensor([[0, 0, 4, 2], [1, 1, 1, 3]]), [0.2, 0.9], np.array([1.0, 0.0]))
    assert found.best_first().rows()[0].tolist() == pytest.approx([1, 1, 1, 3, 0.9, 0])
    assert found.confident(0.1).moved((2, 3), (1, 0)).boxes.tolist() == [[1, 0, 9, 6]]
    assert len(Detections.of([])) == len(Detections([], [], [])) == 0
    turned = Detections([[0, 0, 2, 4]], [1], [0], [[1, 2, 4, 2, np.pi / 2]]).moved((2, 2), (1, 0))
    assert turned.oriented == pytest.approx(np.array([[3, 4, 8, 4, np.pi / 2]]), abs=1e-5)


@pytest.fixture(scope="module")
def function():
    attacker = Attacker(demo.DETECTOR)
    return wrap_predictor(lambda picture: attacker.predict([picture])[0].tolist(), attacker.names)


def test_a_function_is_a_victim_and_is_scored_under_noise(detect, scenes, function, tmp_path):
    own, wrapped = detect(victim=[demo.DETECTOR, function], limit=2, steps=3)["results"]
    assert (
        wrapped["adversarial"]["ap50"]
        == pytest.approx(own["adversarial"]["ap50"])
        != pytest.approx(own["clean"]["ap50"])
    )
    again = detattack.evaluate(function, scenes, tmp_path / "run", limit=2, out=tmp_path / "again", quiet=True)
    assert again["adversarial"] == wrapped["adversarial"]
    report = detect(model=function, attack="auto", limit=1, out=tmp_path / "auto")
    assert (report["linf"], sum("auto left out" in note for note in report["notes"])) == (8, 4)
    with pytest.raises(InputError, match=r"untargeted needs gradients.*--victim"):
        detect(model=function, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_auto_leaves_out_only_what_a_module_cannot_do(detect, tmp_path):
    (tmp_path / "a.png").write_bytes(encode(PICTURE))
    options = {"model": wrap_module(BrightCells(), NAMES), "data": tmp_path / "a.png", "eps": 30 / 255}
    for refused in ({"attack": "tog-vanishing"}, {"attack": "vanishing", "loss": "class"}):
        with pytest.raises(InputError, match="needs the model's training loss"):
            detect(**options | refused)
    report = detect(attack="auto", **options)
    assert report["notes"][1:] == ["auto left out tog-untargeted: BrightCells does not give the model's training loss."]
    assert report["asr"] == 1


def test_each_model_has_settings_of_its_own(detect, function):
    victims = [Model(demo.DETECTOR, name="small", imgsz=160), demo.DETECTOR, function]
    rows = detect(victim=victims, imgsz=(256, 256), max_det=3, attack="noise", limit=1)["results"]
    assert [(row["victim"], row["victim_settings"].get("imgsz")) for row in rows] == [
        ("small", 160),
        ("demo_detector", 256),
        ("<lambda>", None),
    ]
    assert rows[2]["clean"]["detections"] == 3
    assert not function.settings
    for options in ({"model": Model(function, imgsz=320)}, {"model": function, "imgsz": 320}):
        with pytest.raises(InputError, match="imgsz has no effect"):
            detect(attack="noise", **options)


def test_models_from_a_yaml_mapping_and_from_a_python_file(scenes, tmp_path, capsys):
    (tmp_path / "beside.py").write_text(f"WEIGHTS = {str(demo.DETECTOR)!r}")
    (tmp_path / "mine.py").write_text(
        "import beside, detattack\ndef build(): return detattack.Model(beside.WEIGHTS, iou=0.5)"
    )
    (tmp_path / "run.yaml").write_text(
        f"model: {tmp_path}/mine.py:build\nvictim:\n  - {{source: {tmp_path}/mine.py:build, max-det: 7}}\n"
        f"  - {{source: {demo.DETECTOR}, name: swapped, class_map: {{car: bus, bus: car}}}}\n".replace(
            f"source: {tmp_path}/mine.py:build", f"source: '{tmp_path}/mine.py:build'"
        )
    )
    words = [
        "det",
        "--config",
        tmp_path / "run.yaml",
        "--data",
        scenes,
        "--limit=1",
        "--steps=1",
        "--out",
        tmp_path / "run",
    ]
    assert main(list(map(str, words))) == 0
    built, swapped = detattack.load_run(tmp_path / "run")["results"]
    assert (built["surrogates"], built["victim_settings"]) == (["build"], {"imgsz": 320, "iou": 0.5, "max_det": 7})
    assert swapped["clean"]["per_class"]["car"]["ap50"] < 0.2 < swapped["clean"]["per_class"]["truck"]["ap50"]


@pytest.mark.parametrize("options", [{}, {"defence": "resize-pad", "steps": 1}, {"masks": "background"}])
def test_the_attacker_and_a_run_make_the_same_images(detect, pictures, tmp_path, options):
    options = {"attack": "tog-vanishing", "steps": 2, "seed": 3} | options
    detect(limit=1, **options)
    (attacked,) = Attacker(demo.DETECTOR, **options)(pictures[:1], names=["scene000"])
    folder = tmp_path / ("run/aware" if "defence" in options else "run")
    assert np.array_equal(attacked, read_picture(folder / "images/scene000.png"))


def test_a_pictures_draws_do_not_depend_on_its_place(pictures):
    attacker = Attacker(demo.DETECTOR, attack="noise")
    assert np.array_equal(attacker(pictures[:2])[1], attacker(pictures[1:2])[0])


@pytest.mark.parametrize("masks", ["objects", "background"])
def test_masks_from_the_targets(masks):
    (attacked,) = Attacker(wrap_module(BrightCells(), NAMES), attack="noise", masks=masks, classes=0)([PICTURE])
    inside = np.zeros((32, 64), bool)
    inside[:16, 16:32] = True
    assert np.array_equal(change(PICTURE, attacked).any(2), inside if masks == "objects" else ~inside)


def test_a_run_takes_a_folder_of_masks(detect, pictures, tmp_path):
    mask = np.zeros((*pictures[0].shape[:2], 1), np.uint8)
    mask[:100] = 1
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/scene000.png").write_bytes(encode(mask))
    detect(attack="noise", masks=tmp_path / "masks", limit=1)
    assert np.array_equal(change(pictures[0], read_picture(tmp_path / "run/images/scene000.png")).any(2), mask[..., 0])
    with pytest.raises(InputError, match="no image for scene001"):
        detect(masks=tmp_path / "masks", limit=2)
    shutil.copy(tmp_path / "run/images/scene000.png", tmp_path / "masks")
    with pytest.raises(InputError, match="different masks"):
        detect(attack="noise", masks=tmp_path / "masks", limit=1)


@pytest.mark.parametrize("size", [(576, 960), (480, 800)])
def test_an_l2_attack_on_the_pixels_that_are_read_equals_one_on_all(pictures, size):
    picture = resize(pictures[0], size)
    attacker = Attacker(demo.DETECTOR, attack="vanishing", norm="l2", eps=3, steps=1, precision="float32")
    sampled, whole = (attacker([picture], masks)[0] for masks in (None, [np.ones(size, bool)]))
    assert np.linalg.norm(change(picture, sampled)) / 255 == pytest.approx(3, rel=0.01)
    assert np.linalg.norm(change(whole, sampled)) / 255 < 0.1


class ThreeClasses(BrightCells):
    def forward(self, images):
        boxes, scores = super().forward(images)
        return boxes, torch.cat([scores, scores[..., 1:] / 2], 2)


@pytest.mark.parametrize(("target", "expected"), [("most-likely", "b"), ("least-likely", "c")])
def test_ranked_targets(detect, tmp_path, target, expected):
    (tmp_path / "a.png").write_bytes(encode(cells_picture((0, 1, 0))))
    detect(
        model=wrap_module(ThreeClasses(), list("abc")),
        data=tmp_path / "a.png",
        attack="mislabel",
        target=target,
        steps=1,
    )
    (record,) = json.loads((tmp_path / "run/per_image.json").read_text())
    assert record["assigned"] == [[[0.25, 0, 0.5, 0.5, "a", expected]]]


def test_nms_keeps_the_classes_apart():
    boxes, scores = torch.tensor([[0.0, 0, 9, 9]] * 3), torch.tensor([0.9, 0.8, 0.7])
    assert nms.survivors(boxes, scores, torch.tensor([0, 0, 1]), 0.7, 5).tolist() == [0, 2]


def test_an_attacks_draws_are_not_those_that_its_defence_is_scored_with():
    assert len({Randomness.for_purpose(purpose, 0, "a").seeds()[0] for purpose in ("attack", "defence")}) == 2
