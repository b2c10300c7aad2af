"""The Cascade R-CNN that was trained on VisDrone."""

import json

import numpy as np
import pytest
import torch

import detattack
from detattack import Model
from detattack.data.images import read_picture
from detattack.detection.adapters import load_detector
from tests.conftest import rows_of

CPU = torch.device("cpu")


def test_predictions_match_mmdets_own(shared, cascade):
    detector = load_detector(Model(cascade["model"], config=cascade["config"]), CPU)
    detattack.check_detector(detector)
    for file, expected in json.loads((shared / "reference/cascade-rcnn_visdrone.json").read_text()).items():
        rows = rows_of(detector, read_picture(shared / "data/visdrone/val/images" / file))
        assert rows[rows[:, 4] >= 0.25] == pytest.approx(np.reshape(expected, (-1, 6)), abs=0.05)


def test_what_stored_runs_hash_stays_as_it_was(cascade):
    detector = load_detector(Model(cascade["model"], config=cascade["config"], precision="float32"), CPU)
    assert detector.digest.startswith("04d1f56c4f")
    assert list(detector.settings.items()) == [
        ("iou", 0.5),
        ("max_det", 500),
        ("score_thr", 0.01),
        ("config_crc", 4037998960),
    ]


@pytest.fixture
def attack(shared, cascade, tmp_path):
    return lambda **options: detattack.attack_detector(
        data=shared / "data/visdrone/val", out=tmp_path, quiet=True, **cascade, **options
    )


def test_strength_on_visdrone(attack):
    names = "untargeted,vanishing,mislabel,fabrication,tog-untargeted,tog-vanishing"
    untargeted, vanishing, mislabel, fabrication, *published = attack(attack=names, target="truck", limit=1)["results"]
    for row in (untargeted, vanishing):
        assert row["adversarial"]["ap50"] < 0.05 * row["clean"]["ap50"]
    assert vanishing["asr"] >= 0.98
    assert mislabel["asr"] >= 0.85
    assert fabrication["adversarial"]["detections"] > 3 * fabrication["clean"]["detections"]
    assert min(row["asr"] for row in published) > 0.6


@pytest.mark.parametrize("name", ["dag", "rap", "poa"])
def test_the_proposal_baselines_do_harm(attack, name):
    (row,) = attack(attack=name, steps=15, limit=1)["results"]
    assert (max(row["asr_per_class"].values()) if name == "poa" else row["asr"]) > 0.15


def test_uea_trains_a_generator_that_stays_on_the_proposals(attack, tmp_path):
    (row,) = attack(attack="uea", steps=8, limit=1)["results"]
    assert row["asr"] > 0.1
    assert 0 < row["changed_pixels"] < 0.7 * 1920 * 1080
    assert (tmp_path / "fitted.safetensors").exists()
