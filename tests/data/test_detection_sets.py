import json
import time
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detattack import InputError
from detattack.data import coco, visdrone, yolo_labels
from detattack.data.annotations import MAX_BOXES, covered
from detattack.data.class_names import pair_up
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import image, write

ROWS = "10,20,30,40,1,4,0,0\n50,5,8,9,1,1,0,1\n"
BOXES = [[10, 20, 40, 60], [50, 5, 58, 14]]


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.replace("\n", ",\n"),
        ROWS.replace(",", ";") + ";;;;;;;\n",
        ROWS.replace(",", "\t"),
        "\n" + ROWS.replace(",", " , ").rstrip(),
        ROWS.replace("10,", '"10.0",'),
    ],
)
def test_visdrone_rows_as_editors_save_them(tmp_path, text):
    truth = visdrone.read_annotation(write(tmp_path / "a.txt", text))
    assert truth.boxes.tolist() == BOXES
    assert truth.labels.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,2,3,4,1", "expected 8 values"),
        ("1,2,x,4,1,1,0,0", "'x' is not a number"),
        ("#REF!,2,3,4,1,1,0,0", "'#REF!' is not a number"),
        ("1.046;2;3;4;1;1;0;0", "thousands separator"),
        ("1,2,nan,4,1,1,0,0", "not a number"),
        ("1,2,,4,1,1,0,0", "not a number"),
        ("1,2,3,4,1,12,0,0", "category 12"),
        ("1,2,-3,4,1,1,0,0", "negative"),
        ("\xe9", "not UTF-8"),
    ],
)
def test_a_bad_visdrone_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{cause}"):
        visdrone.read_annotation(write(tmp_path / "a.txt", (ROWS + row).encode("latin-1")))


def test_ignored_regions_shield_and_others_do_not(tmp_path):
    regions = "10,20,8,40,0,0,0,0\n18,20,7,40,0,0,0,0\n50,5,8,9,0,11,0,0\n1,1,3,0,1,4,0,0\n"
    truth = visdrone.read_annotation(write(tmp_path / "a.txt", ROWS + regions))
    assert truth.boxes.tolist() == BOXES[1:]  # two regions cover half of the first box between them
    assert truth.degenerate == 1


corners = st.tuples(*[st.integers(0, 15)] * 2, *[st.integers(1, 10)] * 2).map(
    lambda b: (*b[:2], b[0] + b[2], b[1] + b[3])
)


@given(st.lists(corners, min_size=1, max_size=6), st.lists(corners, max_size=5))
def test_coverage_equals_counting_pixels(boxes, regions):
    painted = np.zeros((30, 30))
    for x1, y1, x2, y2 in regions:
        painted[y1:y2, x1:x2] = 1
    expected = [painted[y1:y2, x1:x2].mean() >= 0.5 for x1, y1, x2, y2 in boxes]
    assert covered(np.array(boxes, float), np.array(regions, float)).tolist() == expected


@given(st.text('0123456789,;. -e\n\r\tx"', max_size=60) | st.text(max_size=20))
def test_any_label_text_is_read_or_refused_by_line(tmp_path_factory, text):
    path = write(tmp_path_factory.getbasetemp() / "fuzz.txt", text)
    for read in (visdrone.read_annotation, lambda path: yolo_labels.read_labels(path, (80, 100), 3)):
        try:
            assert np.isfinite(read(path).boxes).all()
        except InputError as error:
            assert "fuzz.txt, line" in str(error)


@given(st.lists(st.tuples(corners, st.integers(1, 10)), max_size=5, unique=True))
def test_visdrone_and_yolo_text_give_the_same_boxes(tmp_path_factory, objects):
    folder = tmp_path_factory.getbasetemp()
    rows = "".join(f"{a},{b},{c - a},{d - b},1,{k},0,0\n" for (a, b, c, d), k in objects)
    shares = "".join(
        f"{k - 1} {(a + c) / 100} {(b + d) / 80} {(c - a) / 50} {(d - b) / 40}\n" for (a, b, c, d), k in objects
    )
    for truth in (
        visdrone.read_annotation(write(folder / "v.txt", rows)),
        yolo_labels.read_labels(write(folder / "y.txt", shares), (40, 50), 10),
    ):
        assert truth.boxes == pytest.approx(np.array([box for box, _ in objects]).reshape(-1, 4))
        assert truth.labels.tolist() == [k - 1 for _, k in objects]


def test_too_many_boxes_are_refused(tmp_path):
    with pytest.raises(InputError, match=f"limit of {MAX_BOXES}"):
        visdrone.read_annotation(write(tmp_path / "a.txt", ROWS * MAX_BOXES))


def test_real_odd_annotations(shared):
    truths = [visdrone.read_annotation(path) for path in sorted((shared / "data/visdrone/odd_annotations").iterdir())]
    assert all(len(truth.boxes) and (truth.boxes[:, 2:] > truth.boxes[:, :2]).all() for truth in truths)
    assert [440, 541, 711, 693] in [box for truth in truths for box in truth.boxes.tolist()]


def test_visdrone_folder_with_names_as_systems_make_them(tmp_path):
    for name in ("a.jpg", "a.png", "b c.v2.JPG", unicodedata.normalize("NFD", "é.jpg")):
        image(tmp_path / "images" / name)
    for litter in ("._a.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/a.jpg"):
        write(tmp_path / "images" / litter, "x")
    for name, text in (("a.txt", ROWS), ("b c.v2.TXT", ""), ("é.txt", ROWS)):
        write(tmp_path / "annotations" / name, text)
    data = load_detection_set(tmp_path)
    assert [item.name for item in data.items][:3] == ["a.jpg", "a.png", "b c.v2"]
    assert [len(truth.boxes) for truth in data.truths] == [2, 2, 0, 2]
    assert [item.name for item in load_detection_set(tmp_path, limit=1).items] == ["a.jpg"]
    image(tmp_path / "images/lonely.jpg")
    with pytest.raises(InputError, match=r"no annotation file for lonely\.jpg"):
        load_detection_set(tmp_path)


def coco_content(image_id=0, category=0):
    return {
        "images": [{"id": image_id, "file_name": "sub\\a.jpg", "width": 100, "height": 80}],
        "categories": [{"id": 90, "name": "bus"}, {"id": category, "name": "car"}],
        "annotations": [
            {"id": 0, "image_id": image_id, "category_id": category, "bbox": [10, 20, 30, 40]},
            {"id": 0, "image_id": str(image_id), "category_id": 90.0, "bbox": [50, 5, 8, 9], "iscrowd": 1},
        ],
    }


@pytest.mark.parametrize(
    ("image_id", "category", "encoding"), [(0, 0, "utf-8"), (977, 7, "utf-8-sig"), ("x1", "c", "utf-16")]
)
def test_coco_ids_and_encodings(tmp_path, image_id, category, encoding):
    image(tmp_path / "val2017/sub/a.jpg")
    path = write(
        tmp_path / "annotations/instances_val2017.json", json.dumps(coco_content(image_id, category)).encode(encoding)
    )
    data = load_detection_set(path)
    assert (data.image_ids, data.class_ids) == ([image_id], [90, category])
    assert data.truths[0].boxes.tolist() == BOXES
    assert (data.truths[0].labels.tolist(), data.truths[0].crowd.tolist()) == ([1, 0], [False, True])


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\]: a box"),
        ("annotations", {"image_id": 5}, "image_id 5 is not listed"),
        ("categories", {"id": 0}, "used twice"),
        ("images", {"width": 80, "height": 100}, "would not fit"),
        ("images", {"file_name": "b.jpg"}, "--image-root"),
    ],
)
def test_bad_coco_is_named(tmp_path, key, change, cause):
    image(tmp_path / "sub/a.jpg")
    content = coco_content()
    content[key][0].update(change)
    with pytest.raises(InputError, match=cause):
        load_detection_set(write(tmp_path / "val.json", json.dumps(content)))


def test_coco_export_keeps_ignored_regions(tmp_path):
    image(tmp_path / "set/images/a.jpg")
    write(tmp_path / "set/annotations/a.txt", ROWS + "60,60,9,9,0,0,0,0\n")
    content = coco.as_coco(load_detection_set(tmp_path / "set"), tmp_path)
    (truth,) = load_detection_set(write(tmp_path / "val.json", json.dumps(content))).truths
    assert (truth.boxes.tolist(), truth.regions.tolist()) == (BOXES, [[60, 60, 69, 69]])


@pytest.mark.parametrize(
    "config",
    [
        "val: valid/images\nnames: [no, 010]",
        "\ufeffpath: .\r\nval: ../valid/images\r\ntest:\r\nnames:\r\n  1: '010'\r\n  0: no",
        "path: C:\\elsewhere\nval: valid\\images\nnames: [no, 010]",
        "val: [list.txt]\nnames: [no, 010]",
    ],
)
def test_yolo_configs(tmp_path, config):
    for name in "ab":
        image(tmp_path / f"valid/images/{name}.jpg")
    write(tmp_path / "list.txt", "./valid/images/a.jpg\r\nvalid\\images\\b.jpg\r\n")
    write(tmp_path / "valid/labels/a.txt", "1 0.25 0.5 0.3 0.5\r\n0 .5 .0625 .58 .0625 .58 .175\r\n")
    data = load_detection_set(write(tmp_path / "data.yaml", config))
    assert data.classes == ["no", "010"]
    assert data.truths[0].boxes == pytest.approx(np.array(BOXES))
    assert "b.jpg" in data.remarks()[0]


def test_labels_in_an_unread_layout_are_not_taken_for_none(tmp_path):
    image(tmp_path / "images/a.jpg")
    assert load_detection_set(tmp_path).truths is None
    write(tmp_path / "labels/a.txt", "0 .5 .5 .1 .1")
    with pytest.raises(InputError, match="holds labels"):
        load_detection_set(tmp_path)


def test_classes_pair_by_name_and_never_by_index():
    model = ["person", "bicycle", "Car", "motorcycle", "airplane"]
    assert pair_up(model, visdrone.CLASSES) == [([0], [0, 1]), ([1], [2]), ([2], [3]), ([3], [9])]
    assert pair_up(visdrone.CLASSES[::-1], visdrone.CLASSES) == [([9 - i], [i]) for i in range(10)]
    assert pair_up(["0", "1"], visdrone.CLASSES) == []


@pytest.mark.parametrize(
    ("mapping", "groups"),
    [
        ([("car", "van"), ("car", "Car")], [([0], [0]), ([1], [1, 2]), ([2], [3])]),
        ([("truck", "van")], [([0], [0]), ([1], [1]), ([2], [2])]),
        ([("car", "van"), ("truck", "truck"), ("2", "2")], [([0], [0]), ([1, 2], [2, 3])]),
    ],
)
def test_a_class_map_overrides_names_and_joins_groups(mapping, groups):
    assert pair_up(["person", "car", "truck"], ["people", "car", "van", "truck"], mapping) == groups


def test_a_class_map_prefers_names_to_indices_and_refuses_strangers():
    assert pair_up(["1", "0"], ["a", "b"], [("0", "a")]) == [([1], [0])]
    for pair, kind in ((("cat", "a"), "model class 'cat'"), (("0", "2"), "data class '2'")):
        with pytest.raises(InputError, match=kind):
            pair_up(["1", "0"], ["a", "b"], [pair])


def test_classes_without_names_of_their_own():
    assert pair_up(["item"], ["car", "bus"]) == [([0], [0, 1])]
    assert pair_up(["item"], ["car", "item"]) == [([0], [1])]
    assert pair_up(["car", "bus"], ["class_0", "class_1"]) == [([0], [0]), ([1], [1])]
    assert pair_up(["car", "bus", "van"], ["class_0", "class_1"]) == []


def test_many_regions_are_quick_and_exact():
    # 2,400 stripes, each half as wide as their spacing, cover exactly half of the first box and less of the second.
    stripes = np.array([[i / 4, 0, i / 4 + 1 / 8, 100] for i in range(2400)] * 2)
    boxes = np.array([[0, 0, 600, 100], [0, 0, 600, 101.0]])
    start = time.process_time()
    assert covered(boxes, stripes).tolist() == [True, False]
    specks = np.random.default_rng(0).uniform(0, 600, (2000, 2))
    assert not covered(boxes, np.c_[specks, specks + 3]).any()
    assert time.process_time() - start < 2
