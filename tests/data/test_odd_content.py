"""Whatever a data file holds, it is read or refused with an InputError."""

import json
import tracemalloc

import numpy as np
import pytest
import yaml

from detattack import InputError
from detattack.data.chips import load_chips
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import image, images, phoenix, voc_file, write, yolo_set

ODD = [None, True, -1, 1e308, 10**400, float("nan"), "", ".", "..", "/", "a\0b", "\ud800", "~nobody9/x", "x" * 300]
ODD += [[], [[]], [1, 2, 3, 4], {}, {"a": {}}]


def variations(value):
    """`value` with each of its parts in turn replaced by each odd one."""
    yield from ODD
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for changed in variations(value[key]):
            copy = value.copy()
            copy[key] = changed
            yield copy


def count_refusals(path, texts, load=load_detection_set):
    refused = 0
    for text in texts:
        try:
            data = load(write(path, text))
            json.dumps([data.classes, data.remarks(), getattr(data, "image_ids", [])], allow_nan=False)
            "".join(data.classes).encode()
        except InputError as error:
            assert len(str(error)) < 1500
            refused += 1
    return refused


@pytest.mark.filterwarnings("error")
def test_any_value_anywhere_in_a_coco_file(tmp_path):
    image(tmp_path / "a.png")
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "area": 12, "iscrowd": 0, "oriented": [2, 4, 3, 4, 0]}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 100, "ignored_regions": [[50, 50, 9, 9]]}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [box],
    }
    assert count_refusals(tmp_path / "set.json", [json.dumps(content)]) == 0
    assert count_refusals(tmp_path / "set.json", map(json.dumps, variations(content))) > 400


def test_any_value_anywhere_in_a_yaml_file(tmp_path, monkeypatch):
    root = tmp_path / "set"
    path = yolo_set(root, "0 .5 .5 .2 .2")
    monkeypatch.chdir(root)
    content = {"path": ".", "val": ["images"], "names": {0: "car"}, "kpt_shape": [1, 2], "task": "pose"}
    changed = [*variations(content), *({"val": "images", "nc": value} for value in ODD)]
    changed = [each for each in changed if not isinstance(each, dict) or each.get("val") not in ("/", ["/"])]
    assert count_refusals(path, map(yaml.safe_dump, changed)) > 100


def test_deep_nesting_and_endless_numbers(tmp_path):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))
    texts = ["names: " + "[" * 900, laughs + "nc: *a59", laughs + "nc: 1\nval: *a59", laughs + "? *a59\n: 1"]
    assert count_refusals(tmp_path / "data.yaml", texts) == 4
    assert count_refusals(tmp_path / "set.json", ["[" * 10**5, "9" * 5000, b"\xff\xfe{"]) == 3
    images(tmp_path, "a.png")
    rows = ["a.png," + "9" * 5000, "a\0.png,1", "a.png,\0", '"' + "x" * 200_000, "/,1"]
    assert count_refusals(tmp_path / "labels.csv", (f"file,label\n{row}" for row in rows), load_chips) == 5


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".bmp", ".gif", ".webp", ".ppm"])
@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_an_images_header(tmp_path, suffix):
    content, rng = image(tmp_path / f"a{suffix}", (4, 4)).read_bytes(), np.random.default_rng(0)
    damaged = [content[:length] for length in (3, 6, 12, 20)]
    for position in rng.integers(min(len(content), 130), size=30):
        damaged.append(content[:position] + bytes([rng.integers(256)]) + content[position + 1 :])
    assert count_refusals(tmp_path / f"a{suffix}", damaged) >= 4


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("images/0.png", ".", "150 megapixels"),
        ("labels/0.txt", ".", "limit of 100 MB"),
        ("data.yaml", ".", "limit of 2 MB"),
        ("set.json", "set.json", "limit of 2,000 MB"),
        ("voc/a.xml", "voc", "limit of 100 MB"),
        ("chips/HB1.000", "chips", "header has no end"),
        ("chips/labels.csv", "chips", "limit of 100 MB"),
    ],
)
def test_a_huge_file_is_refused_unread(tmp_path, name, given, cause):
    yolo_set(tmp_path, "")
    images(tmp_path, "voc/a.png", "chips/a.png")
    voc_file(tmp_path / "voc/a.xml")
    with (tmp_path / name).open("ab") as file:
        file.truncate(5 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            (load_chips if given == "chips" else load_detection_set)(tmp_path / given)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_raw_chip_past_the_limit_is_refused_by_its_header(tmp_path):
    content = phoenix(np.ones((2, 2)), np.ones((2, 2))).replace(b"= 2\n", b"= 20000\n")
    with pytest.raises(InputError, match="150 megapixels"):
        load_chips(write(tmp_path / "HB1.000", content).parent)
