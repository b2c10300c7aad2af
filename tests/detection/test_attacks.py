import numpy as np
import pytest

from detattack import Attacker, InputError
from detattack.core.pixels import resize
from detattack.data import demo
from detattack.data.images import read_picture
from tests.conftest import change


@pytest.mark.parametrize(
    ("attack", "least"),
    [
        ("untargeted", 0.9),
        ("vanishing", 0.8),
        ("mislabel", 0.7),
        ("fabrication", 0.7),
        ("transfer", 0.3),
        ("osfd", 0.5),
        ("vanishing+dim+tim+momentum", 0.2),
        ("tog-untargeted", 0.7),
        ("tog-vanishing", 0.5),
        ("tog-mislabel", 0.35),
        ("tog-fabrication", 0.7),
    ],
)
def test_each_attack_reaches_its_goal_within_the_budget(detect, tmp_path, pictures, attack, least):
    report = detect(attack=attack, eps=10 / 255, limit=3, steps=12 if attack in ("transfer", "osfd") else None)
    assert report["asr"] >= least
    assert change(pictures[0], read_picture(tmp_path / "run/images/scene000.png")).max() == report["linf"] == 10


def test_noise_is_a_weak_control(detect):
    report = detect(attack="noise", eps=4 / 255)
    assert report["linf"] == 4
    assert report["adversarial"]["ap50"] > 0.8 * report["clean"]["ap50"]


def test_no_budget_no_change(detect, tmp_path, pictures):
    report = detect(attack="tog-untargeted", eps=0)
    assert report["adversarial"] == report["clean"]
    assert report["asr"] == 0
    assert np.array_equal(read_picture(tmp_path / "run/images/scene000.png"), pictures[0])


@pytest.mark.parametrize("target", ["bus", "least-likely"])
def test_mislabel_targets(detect, target):
    report = detect(attack="mislabel", target=target, eps=16 / 255, steps=40, limit=3)
    assert report["asr"] > 0.7
    assert report["outcomes"]["vanished"] < 0.25 * report["clean"]["detections"]


@pytest.mark.parametrize("attack", ["vanishing", "untargeted", "tog-vanishing"])
def test_classes_restricts_the_attack(detect, attack):
    per_class = detect(attack=attack, classes="car")["adversarial"]["per_class"]
    assert per_class["car"]["ap50"] < 0.5
    assert per_class["bus"]["ap50"] > 0.7


@pytest.mark.parametrize("part", ["box", "class"])
def test_each_loss_part_alone(detect, part):
    report = detect(attack="tog-untargeted", loss=part, ground_truth=True, limit=2)
    assert report["adversarial"]["ap"] < 0.6 * report["clean"]["ap"]


def test_l2_holds_on_the_files(detect, tmp_path, pictures):
    report = detect(norm="l2", eps=8, limit=2)
    assert 7 < np.linalg.norm(change(pictures[0], read_picture(tmp_path / "run/images/scene000.png"))) / 255 <= 8
    assert report["adversarial"]["ap50"] < 0.5 * report["clean"]["ap50"]


def test_the_sparse_attack_keeps_its_pixel_budget(detect, tmp_path, pictures):
    report = detect(attack="ssa", steps=30, limit=1)
    assert change(pictures[0], read_picture(tmp_path / "run/images/scene000.png")).any(2).mean() <= 0.02
    assert report["asr"] > 0.4


def test_the_universal_pattern_works_on_unseen_images(detect, tmp_path, pictures):
    others = demo.write_scenes(tmp_path / "others", 8, seed=5)
    rows = detect(attack="universal,noise", fit_data=others, steps=25, eps=12 / 255, batch=4)["results"]
    assert rows[0]["asr"] > rows[1]["asr"] + 0.25
    first, second = (read_picture(tmp_path / f"run/universal/images/scene00{i}.png") - pictures[i] for i in (0, 1))
    assert (first == second).mean() > 0.999


def test_mixed_sizes_empty_images_and_batch_independence(pictures):
    attacker = Attacker(demo.DETECTOR, steps=1, precision="float32")
    batch = [
        pictures[0],
        resize(pictures[1], (300, 500)),
        np.full_like(pictures[0], 110),
        resize(pictures[2], (801, 1333)),
    ]
    attacked = attacker(batch)
    for clean, result in zip(batch, attacked):
        assert change(clean, result).max() == 8
    assert (attacker(batch[:1])[0] == attacked[0]).mean() > 0.999
    assert attacker.predict(batch[:1])[0] == pytest.approx(attacker.predict(batch)[0], abs=1e-3)


def test_a_change_made_at_network_size_survives_the_reduction(pictures):
    large = resize(pictures[0], (765, 1275))
    attacker = Attacker(demo.DETECTOR, attack="noise")
    seen = change(resize(large, (192, 320)), resize(attacker([large])[0], (192, 320)))
    assert (seen.min(), seen.mean(), seen.max()) == (7, pytest.approx(8, abs=0.02), 9)


def test_the_mask_holds(pictures):
    mask = np.zeros(pictures[0].shape[:2], bool)
    mask[:, :301] = True
    moved = change(pictures[0], Attacker(demo.DETECTOR, attack="tog-vanishing", steps=2)(pictures[:1], [mask])[0]).any(
        2
    )
    assert moved[mask].mean() > 0.9
    assert not moved[~mask].any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"attack": name}, f"{name} needs region proposals") for name in ("dag", "rap", "uea", "poa")),
        ({"attack": "vanishin"}, "did you mean 'vanishing'"),
        ({"attack": "noise+dim"}, "cannot be combined"),
        ({"attack": "vanishing", "target": "bus"}, "--target has no effect"),
        ({"attack": "mislabel", "target": "ship"}, "unknown class 'ship'"),
        ({"loss": "objectness"}, "has only box and class"),
        ({"norm": "l2"}, "needs --eps"),
        ({"attack": "tog-vanishing", "loss": "box"}, "has no box loss"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(detect, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        detect(**options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["yolov5n", "yolov5nu"])
def test_strength_on_visdrone(shared, detect, name, tmp_path):
    model, data = shared / f"weights/{name}_visdrone.pt", shared / "data/visdrone/val"
    untargeted = detect(model=model, data=data, limit=4)
    vanishing = detect(model=model, data=data, attack="vanishing", limit=8, out=tmp_path / "vanishing")
    trucks = detect(model=model, data=data, attack="mislabel", target="truck", limit=1, out=tmp_path / "trucks")
    (mislabel,) = trucks["results"]
    for row in (untargeted, vanishing):
        assert row["adversarial"]["ap50"] < 0.03 * row["clean"]["ap50"]
    assert vanishing["asr"] >= 0.98
    assert mislabel["asr"] >= 0.95
    assert mislabel["outcomes"]["fabricated"] < 0.1 * mislabel["clean"]["detections"]


def test_a_coco_model_on_visdrone_lists_what_it_cannot_score(shared, detect):
    report = detect(model=shared / "weights/yolov5n_coco.pt", data=shared / "data/visdrone/val", limit=4, eps=0)
    assert report["clean"]["per_class"]["pedestrian+people"]["ap50"] > 0.02
    assert any("van, tricycle, awning-tricycle" in note for note in report["notes"])
