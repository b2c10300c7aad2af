import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detattack.analysis.matching import ScoredClass
from detattack.analysis.outcomes import Tally
from detattack.analysis.precision import Matches
from detattack.core.boxes import Detections
from detattack.data.annotations import REGION, Row, Truth

CLASSES = [ScoredClass("a", [0], [0]), ScoredClass("b", [1], [1])]


def rows(*found):
    return Detections.of([[x, 0, x + 10, 10, score, label] for x, score, label in found])


def average_precision(*arguments):
    return Matches.of(*arguments).figures()


def truth(*objects):
    return Truth.of([Row(x, 0, 10, 10, *rest) for x, *rest in objects], "test")


def test_150_perfect_boxes_score_one():
    found = rows(*((20 * i, 0.9, 0) for i in range(150)))
    scores = average_precision([found], [truth(*((20 * i, 0) for i in range(150)))], CLASSES)
    assert [scores[key] for key in ("ap", "ap50", "ap_small", "ap_large")] == [pytest.approx(1)] * 3 + [None]


@pytest.mark.parametrize("protocol", ["coco", "visdrone"])
def test_a_wipe_out_scores_zero_and_no_objects_score_nothing(protocol):
    assert average_precision([rows()], [truth((0, 0))], CLASSES, protocol)["ap50"] == 0
    assert average_precision([rows((0, 0.9, 0))], [truth()], CLASSES, protocol)["ap50"] is None


@pytest.mark.parametrize(("shield", "expected"), [((50, REGION), 1), ((50, 0, True), 1), ((50, 1, True), 0.5)])
def test_ignored_regions_and_crowds_shield_false_detections(shield, expected):
    scores = average_precision([rows((50, 0.9, 0), (0, 0.5, 0))], [truth((0, 0), shield)], CLASSES)
    assert scores["ap50"] == pytest.approx(expected)


def test_the_visdrone_protocol_integrates_all_points_and_weights_by_images():
    found = [rows((0, 0.9, 0), (90, 0.8, 0), (20, 0.7, 1)), rows((0, 0.6, 0)), rows()]
    truths = [truth((0, 0), (20, 1)), truth((0, 0)), truth((0, 0))]
    first = (1 + 2 / 3) / 3
    assert average_precision(found, truths, CLASSES, "visdrone")["ap50"] == pytest.approx((3 * first + 1) / 4)


@given(st.integers(0, 999))
def test_scores_equal_plain_pycocotools(seed):
    rng = np.random.default_rng(seed)
    objects = [
        [(x, label, crowd) for x, label, crowd in zip(rng.uniform(0, 90, 6), [0, 1] * 3, [False] * 5 + [True])]
        for _ in range(3)
    ]
    found = [rows(*zip(rng.uniform(0, 120, 30), rng.random(30), rng.integers(2, size=30))) for _ in range(3)]
    labels = COCO()
    annotations = [
        {
            "id": 1 + 6 * image + i,
            "image_id": image,
            "category_id": label,
            "bbox": [x, 0, 10, 10],
            "area": 100,
            "iscrowd": int(crowd),
        }
        for image, group in enumerate(objects)
        for i, (x, label, crowd) in enumerate(group)
    ]
    labels.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(3)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": annotations,
    }
    labels.createIndex()
    results = [
        {"image_id": image, "category_id": int(r[5]), "bbox": [r[0], 0, 10, 10], "score": r[4]}
        for image in range(3)
        for r in found[image].rows().tolist()
    ]
    plain = COCOeval(labels, labels.loadRes(results), "bbox")
    plain.evaluate()
    plain.accumulate()
    plain.summarize()
    ours = average_precision(found, [truth(*group) for group in objects], CLASSES)
    assert [ours["ap"], ours["ap50"], ours["ap75"]] == pytest.approx(plain.stats[:3], abs=1e-6)


def test_fates_and_success_rates():
    tally = Tally(["a", "b", "c"], range(3), 0.25)
    clean = rows((0, 0.9, 0), (20, 0.9, 0), (40, 0.9, 0), (60, 0.9, 2), (80, 0.2, 0))
    attacked = rows((0, 0.9, 0), (21, 0.8, 2), (20, 0.5, 0), (40, 0.2, 0), (60, 0.9, 2), (80, 0.6, 1))
    assert tally.add(clean, attacked, (10, 100), 2) == {"kept": 2, "mislabelled": 1, "vanished": 1, "fabricated": 1}
    assert tally.summary("mislabel")["asr_by_goal"] == {
        "untargeted": 0.5,
        "vanishing": 0,
        "mislabel": 1 / 3,
        "fabrication": 0.2,
    }


def test_an_unchanged_image_has_no_casualties_and_an_empty_one_no_rate():
    tally = Tally(["a", "b"], range(2), 0.25)
    tally.add(rows(), rows(), (10, 100))
    assert tally.summary("untargeted")["asr"] is None
    stacked = rows((0, 0.9, 0), (1, 0.5, 1))
    assert tally.add(stacked, stacked, (10, 100), 0)["kept"] == 2
    assert tally.summary("mislabel")["asr"] == 0
