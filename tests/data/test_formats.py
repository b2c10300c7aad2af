import json
import math

import numpy as np
import pytest

from detattack import InputError
from detattack.data import coco
from detattack.data.annotations import oriented_box
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import coco_file, image, names, noted, voc_file, write, yolo_set

CAR = [[10, 20, 40, 60]]
CAR_ROW = "0 0.25 0.5 0.3 0.5"
# A 3-4-5 rectangle of 25x10 px around (30, 40), in an image of 100x80.
CORNERS = [(23, 28.5), (43, 43.5), (37, 51.5), (17, 36.5)]
TURNED = [[30, 40, 25, 10, math.atan2(3, 4)]]
TURNED_ROW = "1 " + " ".join(f"{x / 100} {y / 80}" for x, y in CORNERS)


def near(values):
    return pytest.approx(np.array(values, float), abs=1e-4)


def test_a_repeated_yolo_row_counts_once(tmp_path):
    data = load_detection_set(yolo_set(tmp_path, f"{CAR_ROW}\n1 .25 .5 .3 .5\n0 .250 .5 .3 .5\n"))
    assert data.truths[0].labels.tolist() == [0, 1]
    assert noted(data, "Repeated label rows")


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize(
    ("keypoints", "shape"),
    [
        (".7 .2 .9 .3", [2, 2]),
        (".7 .2 0 0 .9 .3", [3, 2]),
        (".7 .2 2 .9 .3 1", [2, 3]),
        (".7 .2 2 0 0 0 .9 .3 2", [3, 3]),
    ],
)
def test_a_pose_row_is_its_box(tmp_path, keypoints, shape, stated):
    config = yolo_set(tmp_path, f"0 .8 .25 .2 .125 {keypoints}", config=f"kpt_shape: {shape}" * stated)
    (truth,) = load_detection_set(config).truths
    assert truth.boxes == near([[70, 15, 90, 25]])
    assert truth.oriented is None


def test_rows_that_do_not_fit_kpt_shape_or_may_be_either_are_refused(tmp_path):
    row = "0 .5 .5 .6 .6 .3 .3 .7 .7"
    with pytest.raises(InputError, match="line 1: expected a class and 13 values"):
        load_detection_set(yolo_set(tmp_path, row, config="kpt_shape: [3, 3]"))
    with pytest.raises(InputError, match=r"kpt_shape: \[2, 2\]"):
        load_detection_set(yolo_set(tmp_path, row))
    (truth,) = load_detection_set(yolo_set(tmp_path, row, config="task: segment")).truths
    assert truth.boxes == near([[30, 24, 70, 56]])


def test_four_corners_are_an_oriented_box_that_survives_coco(tmp_path):
    data = load_detection_set(yolo_set(tmp_path, TURNED_ROW, ""))
    assert data.truths[0].oriented == near(TURNED)
    assert data.truths[0].boxes == near([[17, 28.5, 43, 51.5]])
    assert data.truths[1].oriented.shape == (0, 5)
    content = coco.as_coco(data, tmp_path)
    assert content["annotations"][0]["segmentation"][0] == near(np.ravel(CORNERS))
    again = load_detection_set(write(tmp_path / "set.json", json.dumps(content)))
    assert again.truths[0].oriented.tolist() == data.truths[0].oriented.tolist()


def test_a_four_point_polygon_among_others_stays_upright_in_any_subset(tmp_path):
    config = yolo_set(tmp_path, TURNED_ROW, "0 .1 .1 .2 .1 .2 .2")
    assert load_detection_set(config, limit=1).truths[0].oriented is None


def test_yolo_folders_without_a_data_yaml(tmp_path):
    yolo_set(tmp_path, CAR_ROW).rename(tmp_path / "cars.yml")
    write(tmp_path / "args.yaml", "- not a data set")
    assert load_detection_set(tmp_path).classes == ["car", "bus"]
    write(tmp_path / "cars.yml", "validation: images\nnc: 2")
    assert load_detection_set(tmp_path).classes == ["class_0", "class_1"]
    (tmp_path / "cars.yml").unlink()
    write(tmp_path / "classes.txt", "van\ntram\n")
    data = load_detection_set(tmp_path)
    assert (data.classes, data.truths[0].boxes) == (["van", "tram"], near(CAR))


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    for name in "abc":
        image(root / f"JPEGImages/{name}.jpg")
    image(root / "SegmentationClass/a.png")
    part = "<part><name>door</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    voc_file(
        root / "Annotations/a.xml", ("car", 11, 21, 40, 60, part), ("dog", 0, 1, 100, 80, "<difficult>1</difficult>")
    )
    voc_file(root / "Annotations/b.xml", ("cat", 5, 5, 5, 5, "<difficult>Unspecified</difficult>"))
    for name, text in (("val", "a\n"), ("train", "b\n"), ("trainval", "a\nb\n"), ("test", "c\n"), ("car_val", "a 1\n")):
        write(root / f"ImageSets/Main/{name}.txt", text)
    return root


def test_voc_pixels_count_from_one_and_difficult_is_a_crowd(voc):
    data = load_detection_set(voc, split="trainval")
    assert data.classes == load_detection_set(voc, split="trainval", limit=1).classes == ["car", "cat", "dog"]
    assert [truth.boxes.tolist() for truth in data.truths] == [[*CAR, [0, 0, 100, 80]], [[4, 4, 5, 5]]]
    assert [truth.crowd.tolist() for truth in data.truths] == [[False, True], [False]]
    assert [truth.labels.tolist() for truth in data.truths] == [[0, 2], [1]]


def test_voc_takes_its_test_split_where_that_is_labelled(voc):
    assert names(load_detection_set(voc.parent)) == ["a"]
    with pytest.raises(InputError, match=r"test\.txt, line 1: 'c' has no XML file"):
        load_detection_set(voc, split="test")
    voc_file(voc / "Annotations/c.xml")
    assert names(load_detection_set(voc)) == ["c"]


def test_voc_files_beside_their_images(tmp_path):
    for name in ("x/a", "y/a"):
        image(tmp_path / f"{name}.jpg")
    voc_file(tmp_path / "y/a.xml", ("car", 11, 21, 40, 60, ""))
    data = load_detection_set(tmp_path)
    assert ([item.path.parent.name for item in data.items], data.truths[0].boxes.tolist()) == (["y"], CAR)
    assert noted(data, "no XML file")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</annotation>", "", "line 1: not valid XML"),
        (">11<", ">x<", "object 1: 'x' is not a number"),
        (">11<", ">50<", "object 1: the width or height is negative"),
        ("<xmin>11</xmin>", "", "object 1: has no <bndbox><xmin>"),
        (">car<", "><", "object 1: has no <name>"),
        ("<width>100", "<width>200", "would not fit"),
        ("<annotation>", '<?xml version="1.0" encoding="nonsense"?><annotation>', "unknown encoding"),
    ],
)
def test_a_bad_voc_file_is_named(voc, old, new, cause):
    write(voc / "Annotations/a.xml", (voc / "Annotations/a.xml").read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"a\.xml.*{cause}"):
        load_detection_set(voc)


DOTA_ROW = " ".join(str(value) for corner in CORNERS for value in corner)


@pytest.mark.parametrize("folder", ["labelTxt", "labelTxt-v1.5", "annotations", "images"])
def test_dota_labels(tmp_path, folder):
    for name in "ab":
        image(tmp_path / f"images/{name}.png")
    write(tmp_path / folder / "a.txt", f"imagesource:GF\r\ngsd:null\r\n{DOTA_ROW} ship 1\r\n{DOTA_ROW} plane\r\n")
    write(tmp_path / folder / "b.txt", f"{DOTA_ROW} helipad 0")
    data = load_detection_set(tmp_path, limit=1)
    (truth,) = data.truths
    assert [data.classes[label] for label in (*truth.labels, -1)] == ["ship", "plane", "helipad"]
    assert truth.crowd.tolist() == [True, False]
    assert truth.oriented == near(TURNED * 2)


@pytest.mark.parametrize(
    ("row", "cause"),
    [("1 2 3 4 5 6 7 ship 0", "expected 8"), ("1 2 3 4 5 6 7 8 9 0", "expected 8"), ("1 2 x 4 5 6 7 8 ship 0", "'x'")],
)
def test_a_bad_dota_row_is_named(tmp_path, row, cause):
    image(tmp_path / "images/a.png")
    write(tmp_path / "labelTxt/a.txt", f"gsd:0.1\n{row}")
    with pytest.raises(InputError, match=rf"a\.txt, line 2: {cause}"):
        load_detection_set(tmp_path)


def test_the_real_sets(shared, tmp_path):
    assert sum(len(truth.boxes) for truth in load_detection_set(shared / "data/coco").truths) == 1304
    scenes = load_detection_set(shared / "data/dota/devkit")
    rows = [len((shared / f"data/dota/devkit/{name}.txt").read_text().splitlines()) - 2 for name in names(scenes)]
    assert [len(truth.oriented) for truth in scenes.truths] == rows
    config = write(tmp_path / "dota8.yaml", "path: dota8\nval: [images/train, images/val]\nnc: 15")
    tiles = load_detection_set(config, image_root=shared / "data/dota/dota8")
    assert len(tiles.items) == 8 and all(len(truth.oriented) == len(truth.boxes) > 0 for truth in tiles.truths)


def test_a_folder_with_one_coco_file_is_read(tmp_path):
    image(tmp_path / "a.jpg")
    write(tmp_path / "flight.json", '{"pilot": "none"}')
    write(tmp_path / "gps.csv", "file,latitude\na.jpg,51")
    assert load_detection_set(tmp_path).truths is None
    coco_file(tmp_path / "result.json", "a.jpg")
    assert load_detection_set(tmp_path).truths[0].boxes.tolist() == CAR
    coco_file(tmp_path / "other.json", "a.jpg")
    with pytest.raises(InputError, match=r"several COCO files .*other\.json"):
        load_detection_set(tmp_path)


def test_a_coco_file_for_other_images_is_not_taken_for_the_folders(tmp_path):
    image(tmp_path / "clean/a.jpg")
    image(tmp_path / "run/images/a.png")
    coco_file(tmp_path / "run/ground_truth.json", "../clean/a.jpg")
    with pytest.raises(InputError, match=r"not those that ground_truth\.json lists"):
        load_detection_set(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"shapes": [{"label": "car"}]}'),
        ("export.csv", "filename,class,xmin,ymin,xmax,ymax"),
        ("_annotations.createml.json", "[]"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "objects": {"bbox": []}}'),
        ("task.xml", '<annotations><image name="a.jpg"><box xtl="1"/></image></annotations>'),
        ("gt/gt.txt", "1,1,5,5,9,9,1,1,1"),
        ("label_2/a.txt", "Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0"),
        ("cars.tfrecord", ""),
    ],
)
def test_labels_in_other_formats_are_never_taken_for_none(tmp_path, name, text):
    image(tmp_path / "a.jpg")
    write(tmp_path / name, text)
    with pytest.raises(InputError, match=f"holds labels .{name}"):
        load_detection_set(tmp_path)


def test_overhangs_are_kept_and_a_box_wholly_outside_is_not(tmp_path):
    image(tmp_path / "a.jpg")
    boxes = [[-3, -2, 20, 20], [90, 70, 14, 13], [99, 5, 2.5, 9], [10, 10, 9, 9], [200, 5, 9, 9]]
    data = load_detection_set(coco_file(tmp_path / "set.json", "a.jpg", boxes=boxes))
    assert data.truths[0].boxes.tolist() == [[x, y, x + w, y + h] for x, y, w, h in boxes[:4]]
    assert noted(data, "wholly outside")


def test_labels_that_do_not_fit_their_image_are_refused_in_every_format(tmp_path):
    corners = [(70, 60, 80, 70), (75, 10, 95, 30), (5, 5, 20, 20)]
    for folder in ("coco", "fractions", "visdrone/images", "voc", "dota"):
        image(tmp_path / folder / "a.jpg")
    coco_file(tmp_path / "coco/set.json", "a.jpg", boxes=corners)
    coco_file(tmp_path / "fractions/set.json", "a.jpg", boxes=[(0.1, 0.2, 0.3, 0.4)])
    write(tmp_path / "visdrone/annotations/a.txt", "".join(f"{a},{b},{c},{d},1,4,0,0\n" for a, b, c, d in corners))
    voc_file(tmp_path / "voc/a.xml", *(("car", *(2 * v for v in box), "") for box in corners))
    write(tmp_path / "dota/a.txt", "200 0 220 0 220 9 200 9 ship 0")
    causes = {"coco": "corners", "visdrone": "corners", "voc": "another size", "dota": "outside", "fractions": "pixels"}
    for folder, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_detection_set(tmp_path / folder)


def test_corners_inside_the_image_are_told_by_their_areas(tmp_path):
    image(tmp_path / "a.jpg")
    content = json.loads(coco_file(tmp_path / "set.json", "a.jpg").read_text())
    content["annotations"][0]["area"] = 20 * 20
    with pytest.raises(InputError, match="the boxes are corners"):
        load_detection_set(write(tmp_path / "set.json", json.dumps(content)))


def test_a_box_that_reaches_far_outside_is_kept_and_named(tmp_path):
    image(tmp_path / "a.jpg")
    data = load_detection_set(coco_file(tmp_path / "set.json", "a.jpg", boxes=[(40, 5, 90, 9), (1, 1, 9, 9)]))
    assert data.truths[0].boxes[0].tolist() == [40, 5, 130, 14]
    assert noted(data, "reach far outside a")


@pytest.mark.parametrize(("rise", "angle"), [(3, math.atan2(3, 4)), (-3, -math.atan2(3, 4)), (-9, math.atan2(9, -4))])
def test_an_oriented_box_has_its_long_side_first_and_ultralytics_angle(rise, angle):
    along, across = np.array([4, rise]), np.array([-rise, 4])
    corners = np.array([0 * along, 2 * along, 2 * along + across, across]) + 50
    side = math.hypot(4, rise)
    assert oriented_box(corners)[2:] == near([2 * side, side, angle])


def test_a_lone_rectangle_is_not_taken_for_a_pose(tmp_path):
    # Read as a box and two keypoints, this row would have both keypoints in its box.
    (truth,) = load_detection_set(yolo_set(tmp_path, "0 .28 .5 .6 .5 .6 .7 .28 .7")).truths
    assert truth.oriented == near([[44, 48, 32, 16, 0]])
