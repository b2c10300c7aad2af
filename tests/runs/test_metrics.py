import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detattack.analysis.matching import ScoredClass
from detattack.analysis.outcomes import Tally
from detattack.analysis.precision import Matches
from detattack.core.boxes import Detections, enclosing, iou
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
        list(zip(rng.uniform(0, 30, 6), [0, 1] * 3, [False] * 5 + [True], rng.permutation([100, 2000, 20000] * 2)))
        for _ in range(3)
    ]
    found = [rows(*zip(rng.uniform(0, 40, 30), rng.random(30), rng.integers(2, size=30))) for _ in range(3)]
    labels = COCO()
    annotations = [
        {
            "id": 1 + 6 * image + i,
            "image_id": image,
            "category_id": label,
            "bbox": [x, 0, 10, 10],
            "area": area,
            "iscrowd": int(crowd),
        }
        for image, group in enumerate(objects)
        for i, (x, label, crowd, area) in enumerate(group)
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
    keys = "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"
    assert [ours[key] for key in keys] == pytest.approx(plain.stats[:6], abs=1e-6)


def test_a_detection_on_objects_of_two_sizes_finds_the_one_of_the_size_that_is_scored():
    small, medium = Row(0, 0, 30, 30, 0), Row(0, 0, 33, 33, 0)
    scores = average_precision([Detections.of([[0, 0, 33, 33, 0.9, 0]])], [Truth.of([small, medium], "test")], CLASSES)
    # Its IoU with the small one is 0.83, which passes seven of the ten thresholds.
    assert (scores["ap_small"], scores["ap_medium"]) == pytest.approx((0.7, 1))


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


@pytest.mark.parametrize(("shift", "fate"), [(3.3, "kept"), (3.4, "vanished")])
def test_a_detection_is_kept_down_to_an_iou_of_one_half(shift, fate):
    """Two boxes of side 10 that are 10/3 apart have an IoU of exactly 0.5."""
    fates = Tally(["a"], [0], 0.25).add(rows((0, 0.9, 0)), rows((shift, 0.9, 0)), (10, 100))
    assert fates == {"kept": 0, "mislabelled": 0, "vanished": 0, "fabricated": fate == "vanished", fate: 1}


def random_set(rng, images):
    truths = [truth(*zip(rng.uniform(0, 90, 4), rng.integers(2, size=4), rng.random(4) < 0.2)) for _ in range(images)]
    found = [rows(*zip(rng.uniform(0, 120, 25), rng.random(25), rng.integers(2, size=25))) for _ in range(images)]
    return found, truths


@pytest.mark.parametrize("protocol", ["coco", "visdrone"])
@given(st.integers(0, 999))
def test_a_resample_equals_scoring_its_images_afresh(protocol, seed):
    rng = np.random.default_rng(seed)
    (found, truths), drawn = random_set(rng, 4), rng.integers(4, size=4)
    afresh = average_precision([found[i] for i in drawn], [truths[i] for i in drawn], CLASSES, protocol)["ap50"]
    (summary,) = Matches.of(found, truths, CLASSES, protocol).ap50(np.bincount(drawn, minlength=4)[None])
    assert summary == pytest.approx(afresh, abs=1e-6)


def test_each_object_keeps_the_score_that_found_it():
    found = [rows((0, 0.9, 0), (1, 0.7, 0), (41, 0.4, 0), (20, 0.8, 1)), rows((0, 0.3, 0))]
    matches = Matches.of(found, [truth((0, 0), (20, 0), (40, 0)), truth((0, 0))], CLASSES).by_class["a"]
    assert [scores.tolist() for scores in matches.found_at] == [pytest.approx([0.9, 0, 0.4]), pytest.approx([0.3])]


def test_equal_scores_rank_in_the_order_of_the_images_as_in_pycocotools():
    scores = average_precision([rows((0, 1, 0)), rows((50, 1, 0))], [truth((0, 0)), truth()], CLASSES)
    assert scores["ap50"] == pytest.approx(1)


def test_oriented_boxes_are_matched_by_their_rotated_overlap():
    """Two 40x10 bars at plus and minus 45 degrees have one upright box, and share 100 of their 700 px."""
    bars = np.array([[50, 50, 40, 10, np.pi / 4], [50, 50, 40, 10, -np.pi / 4]])
    assert iou(bars, bars) == pytest.approx(np.array([[1, 1 / 7], [1 / 7, 1]]), abs=1e-5)
    boxes = enclosing(torch.tensor(bars)).numpy()
    labels = Truth(boxes[:1], np.array([0]), np.array([False]), np.array([400.0]), np.zeros((0, 4)), oriented=bars[:1])
    for bar, expected in zip(bars, (1, 0)):
        assert average_precision([Detections(boxes[:1], [0.9], [0], [bar])], [labels], CLASSES)[
            "ap50"
        ] == pytest.approx(expected)


@pytest.mark.parametrize(("false", "recall"), [(499, 1), (500, 0)])
def test_visdrones_cap_of_500_comes_after_the_ignored_regions(false, recall):
    found = rows((50, 0.95, 0), *[(90, 0.9, 0)] * false, (0, 0.5, 0))
    assert average_precision([found], [truth((0, 0), (50, REGION))], CLASSES, "visdrone")["recall50"] == recall
