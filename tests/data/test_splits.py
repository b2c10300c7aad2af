import numpy as np
import pytest

from detattack import InputError
from detattack.data.chips import load_chips
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import coco_file, files, image, images, names, noted, phoenix, write


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("TRAIN/{}", "TEST/{}"),
        ("Training/{}", "Testing/{}"),
        ("{}/train", "{}/test"),
        ("{}/train/sub", "{}/test/sub"),
        ("TARGETS/TRAIN/17_DEG/{}/SN_1", "TARGETS/TEST/15_DEG/{}/SN_1"),
        ("17_DEG/{}", "15_DEG/{}"),
        ("{}/17deg", "{}/15deg"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("TrainSet/images/{}", "TestSet/images/{}"),
    ],
)
def test_chips_are_divided_as_their_folders_say(tmp_path, train, test):
    for label in ("bus", "car"):
        images(tmp_path, f"{train.format(label)}/1.png", f"{test.format(label)}/2.png")
    for split, name in (("train", "1.png"), ("test", "2.png"), ("Testing", "2.png")):
        chips = load_chips(tmp_path, split=split)
        assert ([item.path.name for item in chips.items], chips.labels) == ([name] * 2, ["bus", "car"])
        assert not chips.remarks()
    assert load_chips(tmp_path, split="all").labels.count("bus") == 2
    with pytest.raises(InputError, match="holds the splits test, train"):
        load_chips(tmp_path)
    with pytest.raises(InputError, match="no split 'val'; it states test, train"):
        load_chips(tmp_path, split="val")


def test_a_class_may_be_called_train(tmp_path):
    labels = ["bullet_train", "test_tube", "train"]
    images(tmp_path, *(f"{split}/{label}/{i}.png" for split in ("val", "train") for label in labels for i in range(5)))
    assert load_chips(tmp_path, split="train").classes == labels
    (tmp_path / "val").rename(tmp_path / "things")
    assert load_chips(tmp_path / "things").classes == labels
    assert [len(load_chips(tmp_path / "things", split=split).items) for split in ("train", "test")] == [12, 3]


def test_one_split_word_among_other_names_is_a_class_only_if_it_holds_images(tmp_path):
    images(tmp_path, "notes/valid/1.png", "notes/invalid/1.png", "set/train/bus/1.png", "set/spare/bus/2.png")
    assert load_chips(tmp_path / "notes").classes == ["invalid", "valid"]
    assert names(load_chips(tmp_path / "set", split="train")) == ["bus/1"]
    with pytest.raises(InputError, match="it states train"):
        load_chips(tmp_path / "set", split="test")


def test_folds_are_not_merged(tmp_path):
    images(tmp_path, "bus/1.png", "bus/2.png")
    for name, number in (("train1", 1), ("test1", 2), ("train2", 2), ("test2", 1)):
        write(tmp_path / f"labels/{name}.txt", f"bus/{number}.png")
    assert names(load_chips(tmp_path, split="test2")) == ["bus/1"]
    with pytest.raises(InputError, match="it states test1, test2"):
        load_chips(tmp_path, split="test")


def test_a_training_folder_holds_no_test_chips(tmp_path):
    images(tmp_path, *(f"train/bus/{i}.png" for i in range(5)))
    assert len(load_chips(tmp_path / "train", split="train").items) == 5
    for root in (tmp_path, tmp_path / "train"):
        with pytest.raises(InputError, match="it states train"):
            load_chips(root, split="test")


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": "file,label,split\na.png,bus,Training\nb.png,car,TEST\n"},
        {"labels.csv": "file,label,usage\na.png,bus,train\nb.png,car,test\n"},
        {"labels.csv": "file,label,is_train\na.png,bus,1\nb.png,car,0\n"},
        {"train.csv": "file,label\na.png,bus\n", "test.csv": "file,label\nb.png,car\n"},
    ],
)
def test_chips_are_divided_as_their_tables_say(tmp_path, tables):
    images(tmp_path, "images/a.png", "images/b.png")
    for name, text in tables.items():
        write(tmp_path / name, text)
    for path in (tmp_path, tmp_path / name):
        assert load_chips(path, split="test").labels == ["car"]
    assert load_chips(tmp_path, split="train").labels == ["bus"]
    with pytest.raises(InputError, match="holds the splits"):
        load_chips(tmp_path)


def test_a_mistyped_split_and_an_empty_list_do_not_pass_unseen(tmp_path):
    images(tmp_path, "flat/a.png", "flat/b.png", "listed/bus/a.png")
    table = write(tmp_path / "flat/labels.csv", "file,label,split\na.png,bus,ｔｅｓｔ\nb.png,bus,tset\n")
    assert noted(load_chips(table, split="test"), "left out: tset")
    with pytest.raises(InputError, match="lists no chips"):
        load_chips(write(tmp_path / "listed/test.txt", "").parent, split="test")


def test_tables_for_split_folders_whose_file_names_repeat(tmp_path):
    images(tmp_path, "train/0.png", "test/0.png")
    write(tmp_path / "train.csv", "file,label\n0.png,bus\n")
    write(tmp_path / "test.csv", "file,label\n0.png,car\n")
    chips = load_chips(tmp_path, split="test")
    assert (files(chips, tmp_path), chips.labels) == (["test/0.png"], ["car"])


@pytest.mark.parametrize(
    "lists",
    [
        {"splits.csv": "file,split\nbus/1.png,train\nbus/2.png,test\ncar/1.png,test\n"},
        {"meta/train.txt": "bus/1\n", "meta/test.txt": "bus/2\ncar/1\n"},
        {"train.txt": "bus/1.png 0\n", "test.txt": "bus/2.png 0\ncar/1.png 1\n"},
    ],
)
def test_class_folders_are_divided_as_their_lists_say(tmp_path, lists):
    images(tmp_path, "bus/1.png", "bus/2.png", "car/1.png")
    for name, text in lists.items():
        write(tmp_path / name, text)
    assert names(load_chips(tmp_path, split="test")) == ["bus/2", "car/1"]


def test_raw_chips_are_divided_by_their_depression(tmp_path):
    for number, angle in enumerate((17, 15, 17, 30)):
        write(tmp_path / f"HB{number}.000", phoenix(np.ones((2, 2)), np.ones((2, 2)), depression=angle))
    taken = {split: names(load_chips(tmp_path, split=split)) for split in ("train", "test", "30_DEG")}
    assert taken == {"train": ["HB0", "HB2"], "test": ["HB1"], "30_DEG": ["HB3"]}
    assert noted(load_chips(tmp_path), "all the data's splits")


def test_a_limit_takes_from_the_classes_in_turn(tmp_path):
    images(tmp_path, "a/0.png", *(f"{label}/{i}.png" for label in "bc" for i in range(4)))
    assert names(load_chips(tmp_path, limit=3)) == ["a/0", "b/0", "c/0"]
    assert names(load_chips(tmp_path, limit=6)) == ["a/0", "b/0", "b/1", "b/2", "c/0", "c/1"]


@pytest.mark.parametrize("load", [load_chips, load_detection_set])
def test_a_sample_is_seeded_and_in_order_of_name(tmp_path, load):
    images(tmp_path, *(f"a/{i:02}.png" for i in range(30)))
    drawn = names(load(tmp_path, sample=5))
    assert drawn == sorted(drawn) == names(load(tmp_path, sample=5)) != names(load(tmp_path, sample=5, seed=1))
    assert len(drawn) == 5 and drawn != names(load(tmp_path, limit=5))
    assert set(drawn) < set(names(load(tmp_path, sample=6)))
    assert len(load(tmp_path, sample=99).items) == 30
    with pytest.raises(InputError, match="--limit and --sample"):
        load(tmp_path, sample=5, limit=5)


@pytest.mark.parametrize(
    ("pictures", "labels"),
    [
        ("VisDrone2019-DET-{}/images", "VisDrone2019-DET-{}/annotations"),
        ("images/{}", "annotations/{}"),
        ("data/{}_set/images", "data/{}_set/annotations"),
        ("images", "annotations/{}"),
    ],
)
def test_detection_folders_are_divided_as_they_say(tmp_path, pictures, labels):
    for split, category in (("train", 1), ("val", 4)):
        image(tmp_path / pictures.format(split) / f"{split[0]}.jpg")
        write(tmp_path / labels.format(split) / f"{split[0]}.txt", f"1,2,3,4,1,{category},0,0")
    for split, name, label in (("TRAIN", "t", 0), ("validation", "v", 3), (None, "v", 3)):
        data = load_detection_set(tmp_path, split=split)
        assert (names(data), data.truths[0].labels.tolist()) == ([name], [label])
    assert noted(data, "own val split")
    with pytest.raises(InputError, match="no split 'test'; it states train, val"):
        load_detection_set(tmp_path, split="test")


def test_two_test_splits_are_not_mixed(tmp_path):
    images(tmp_path, "DET-test-dev/a.png", "DET-test-challenge/b.png")
    assert names(load_detection_set(tmp_path, split="test-dev")) == ["a"]
    with pytest.raises(InputError, match="can mean DET-test-challenge, DET-test-dev"):
        load_detection_set(tmp_path, split="test")


def test_cocos_own_layout_is_divided_by_its_files(tmp_path):
    for split in ("train2017", "val2017"):
        image(tmp_path / split / "1.jpg")
        coco_file(tmp_path / f"annotations/instances_{split}.json", "1.jpg")
        coco_file(tmp_path / f"annotations/person_keypoints_{split}.json", "1.jpg")
    for split, file in ((None, "val2017/1.jpg"), ("train", "train2017/1.jpg"), ("val2017", "val2017/1.jpg")):
        assert files(load_detection_set(tmp_path, split=split), tmp_path) == [file]
    with pytest.raises(InputError, match="it states train"):
        load_detection_set(tmp_path / "annotations/instances_train2017.json", split="val")


def test_one_coco_file_for_all_splits(tmp_path):
    for name in ("train/a.jpg", "test/b.jpg"):
        image(tmp_path / name)
    coco_file(tmp_path / "labels.json", "train/a.jpg", "test/b.jpg")
    data = load_detection_set(tmp_path, split="test")
    assert (names(data), data.image_ids) == (["b"], [1])


def test_chips_are_divided_as_their_own_names_say(tmp_path):
    images(tmp_path, "bus/train_1.png", "bus/train_2.png", "bus/test_1.png")
    assert names(load_chips(tmp_path, split="test")) == ["bus/test_1"]
    assert noted(load_chips(tmp_path), "all the data's splits")
