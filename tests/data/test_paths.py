"""Links, special files, and the paths of other machines."""

import json
import os
import shutil
from pathlib import Path

import pytest

from detattack import InputError
from detattack.data.chips import load_chips
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import coco_file, files, image, images, link, names, noted, write, yolo_set

ROW = "0 0.25 0.5 0.3 0.5"


def test_loops_and_second_paths_add_no_image(tmp_path):
    root = tmp_path / "set"
    images(root, *(f"d{i}/{i}.png" for i in range(9)), "../outside/o.png", "../unrelated.png")
    for i in range(9):
        for j in range(9):
            link(root / f"d{i}/to{j}", f"../d{j}")
    for name, target in (("a", "d3"), ("up", ".."), ("x", "y"), ("y", "x"), ("b.png", "d0/0.png"), ("z", "../outside")):
        link(root / name, target)
    link(tmp_path / "outside/back", "../set")
    data = load_detection_set(root)
    assert names(data) == [*(f"d{i}/{i}" for i in range(9)), "z/o"]
    assert noted(data, "b.png")


def test_a_split_may_be_a_link_to_another(tmp_path):
    images(tmp_path, "test/bus/1.png")
    link(tmp_path / "val", "test")
    assert names(load_chips(tmp_path, split="val")) == ["bus/1"]


def test_one_chip_cannot_have_two_classes(tmp_path):
    images(tmp_path, "bus/1.png")
    link(tmp_path / "car/1.png", "../bus/1.png")
    with pytest.raises(InputError, match="two classes"):
        load_chips(tmp_path)


def test_labels_lie_beside_the_link_or_else_beside_its_target(tmp_path):
    yolo_set(tmp_path / "store", "1 .5 .5 .2 .2")
    link(tmp_path / "view/images/mine.png", tmp_path / "store/images/0.png")
    config = write(tmp_path / "view/data.yaml", "val: images\nnames: [car, bus]")
    assert load_detection_set(config).truths[0].labels.tolist() == [1]
    write(tmp_path / "view/labels/mine.txt", ROW)
    assert load_detection_set(config).truths[0].labels.tolist() == [0]


@pytest.mark.parametrize("name", ["images/1.png", "labels/1.txt", "images/more"])
def test_a_broken_link_is_named(tmp_path, name):
    config = yolo_set(tmp_path, ROW, ROW)
    (tmp_path / name).unlink(missing_ok=True)
    link(tmp_path / name, "gone")
    with pytest.raises(InputError, match=f"{name}: is a broken link"):
        load_detection_set(config)


@pytest.mark.parametrize("name", ["images/0.png", "labels/0.txt", "data.yaml"])
def test_a_pipe_is_never_opened(tmp_path, name):
    yolo_set(tmp_path, ROW)
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: is not a regular file"):
        load_detection_set(tmp_path)


def test_a_pipe_among_chips_is_passed_over_unless_it_is_named_as_one(tmp_path):
    images(tmp_path, "bus/1.png")
    os.mkfifo(tmp_path / "bus/log")
    assert names(load_chips(tmp_path)) == ["bus/1"]
    os.mkfifo(tmp_path / "bus/HB1.004")
    with pytest.raises(InputError, match="not a regular file"):
        load_chips(tmp_path)


@pytest.fixture
def cars(tmp_path):
    """Both splits have an image of the same name."""
    root = tmp_path / "Cars"
    for split in ("train", "valid"):
        image(root / split / "images/a.png")
        write(root / split / "labels/a.txt", ROW)
    return root


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(
    ("entry", "line"),
    [
        ("/content/datasets/Cars-4/valid/images", ""),
        ("D:\\sets\\Cars\\Valid\\images", ""),
        ("Cars/valid/images", ""),
        ("../valid/images", ""),
        ("list.txt", "data/valid/images/a.png"),
        ("data/list.txt", "/home/x/Cars/valid/images/A.PNG"),
    ],
)
def test_yolo_paths_of_another_machine(cars, entry, line, forced):
    write(cars / "list.txt", line)
    config = write((cars.parent if forced else cars) / "data.yaml", f"val: {entry}\nnames: [car]")
    assert files(load_detection_set(config, image_root=cars if forced else None), cars) == ["valid/images/a.png"]


def test_image_root_goes_before_an_absolute_path_that_exists(cars, tmp_path):
    copy = shutil.copytree(cars, tmp_path / "copy")
    config = write(cars / "data.yaml", f"val: {cars}/valid/images\nnames: [car]")
    document = coco_file(tmp_path / "set.json", f"{cars}/valid/images/a.png")
    for path in (config, document):
        assert files(load_detection_set(path), cars) == ["valid/images/a.png"]
        assert files(load_detection_set(path, image_root=copy), copy) == ["valid/images/a.png"]


@pytest.mark.parametrize("entry", ["/content/test/images", "list.txt"])
def test_another_splits_images_never_stand_in(cars, entry):
    write(cars / "list.txt", "/content/test/images/a.png")
    config = write(cars / "data.yaml", f"val: {entry}\nnames: [car]")
    for root in (None, cars / "train"):
        with pytest.raises(InputError, match="cannot find"):
            load_detection_set(config, image_root=root)


def test_a_folder_of_all_splits_never_stands_for_one(tmp_path):
    images(tmp_path, "images/train/a.png", "images/val/b.png")
    with pytest.raises(InputError, match="cannot find"):
        load_detection_set(write(tmp_path / "data.yaml", "val: /content/valid/images\nnc: 1"))


def test_a_path_starts_from_ultralytics_datasets_folder(cars, tmp_path, monkeypatch):
    settings = write(tmp_path / "home/Ultralytics/settings.json", json.dumps({"datasets_dir": str(tmp_path)}))
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(settings.parents[1]))
    config = write(tmp_path / "a/b/c/cars.yaml", "path: Cars\nval: valid/images\nnames: [car]")
    assert files(load_detection_set(config), cars) == ["valid/images/a.png"]


def test_a_relative_data_path(cars, monkeypatch):
    write(cars / "data.yaml", "val: valid/images\nnames: [car]")
    coco_file(cars / "valid/set.json", "a.png")
    monkeypatch.chdir(cars / "valid")
    for path in ("..", "../data.yaml", ".", "set.json"):
        assert load_detection_set(Path(path)).items[0].path.samefile(cars / "valid/images/a.png")


FOREIGN = [
    "C:\\Users\\x\\pictures\\a b.png",
    "/content/drive/MyDrive/set/images/a b.png",
    "../../label-studio/media/upload/3/8f2a1b3c-a b.png",
    "/data/local-files/?d=pictures/a%20b.png",
    "http://localhost:8080/data/upload/3/a%20b.png",
]


@pytest.mark.parametrize("path", FOREIGN)
def test_coco_files_and_tables_with_another_tools_paths(tmp_path, path):
    image(tmp_path / "images/a b.png")
    table = write(tmp_path / "labels.csv", f"image,choice\n{path},car\n")
    for data in (load_detection_set(coco_file(tmp_path / "result.json", path)), load_chips(table)):
        assert files(data, tmp_path) == ["images/a b.png"]


def test_one_file_never_stands_for_two_listed_ones(tmp_path):
    image(tmp_path / "a.png")
    with pytest.raises(InputError, match="would both be"):
        load_detection_set(coco_file(tmp_path / "set.json", "/x/cam1/a.png", "/x/cam2/a.png"))
    with pytest.raises(InputError, match="would both be"):
        load_chips(write(tmp_path / "labels.csv", "file,label\n/x/cam1/a.png,car\n/x/cam2/a.png,car\n"))


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    images(tmp_path, "cat/1.png", "dog/2.png", "2.png")
    with pytest.raises(InputError, match=r"cannot find the image 'cat/2\.png'"):
        load_detection_set(coco_file(tmp_path / "set.json", "cat/2.png"))
    (tmp_path / "2.png").unlink()
    with pytest.raises(InputError, match=r"line 3: .* matches no image"):
        load_chips(write(tmp_path / "labels.csv", "file,label\n/x/cat/1.png,cat\n/x/cat/2.png,cat\n"))


def test_of_two_paths_to_one_image_the_labelled_one_is_taken(tmp_path):
    config = yolo_set(tmp_path, ROW)
    link(tmp_path / "images/linked.png", "0.png")
    (tmp_path / "labels/0.txt").rename(tmp_path / "labels/linked.txt")
    assert names(load_detection_set(config)) == ["linked"]


def test_a_row_for_another_split_matches_no_chip(tmp_path):
    images(tmp_path, "test/1.png")
    with pytest.raises(InputError, match="matches no image"):
        load_chips(write(tmp_path / "labels.csv", "file,label\n/content/train/1.png,cat\n"))
