import numpy as np
import pytest
from PIL import Image

from detattack import InputError
from detattack.data.chips import load_chips
from tests.data.helpers import phoenix


def test_raw_files_give_label_magnitude_and_phase(tmp_path):
    magnitude = np.arange(24.0).reshape(4, 6) / 100
    (tmp_path / "HB1.004").write_bytes(phoenix(magnitude, magnitude + 1))
    chips = load_chips(tmp_path).cropped(2)
    assert chips.labels == ["T72"]
    assert chips.picture(chips.items[0])[..., 0].tolist() == [[89, 100], [155, 166]]
    assert chips.phase(chips.items[0]) == pytest.approx(magnitude[1:3, 2:4] + 1)
    with pytest.raises(InputError, match=r"HB1\.004: the chip is 6x4 px, smaller than the 5 px crop"):
        load_chips(tmp_path).cropped(5)


@pytest.mark.parametrize("length", [0, 60, 300])
def test_a_truncated_raw_file_is_named(tmp_path, length):
    (tmp_path / "HB1.004").write_bytes(phoenix(np.ones((4, 6)), np.ones((4, 6)))[:length])
    with pytest.raises(InputError, match=r"HB1\.004: truncated"):
        load_chips(tmp_path)


def test_the_real_sets(shared):
    raw = load_chips(shared / "data/mstar_raw")
    assert raw.labels == ["BMP2", "BMP2", "BMP2", "BTR70", "SLICEY", "T72"]
    assert len({item.name for item in raw.items}) == 6
    assert load_chips(shared / "data/fusar").classes == ["BulkCarrier", "Dredger", "Fishing"]
    photographs = load_chips(shared / "data/imagenet100")
    assert dict(zip((item.name for item in photographs.items), photographs.labels))["0c7ac4a8c9dfa802"] == "305"


def test_fusar_style_split_is_fixed_and_four_to_one(tmp_path):
    for number in range(20):
        path = tmp_path / ("Tanker", "Fishing")[number % 2] / f"Sub{number % 3}" / f"{number}.tiff"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(path)

    def names(split, seed=0):
        return {item.name for item in load_chips(tmp_path, split=split, seed=seed).items}

    assert load_chips(tmp_path, split="test").labels == ["Fishing"] * 2 + ["Tanker"] * 2
    assert len(names("train")) == 16
    assert not names("train") & names("test")
    assert names("test") == names("test", seed=1)
    assert names("test") == {"Fishing/Sub0/3", "Fishing/Sub2/11", "Tanker/Sub2/2", "Tanker/Sub2/14"}
    assert "four to one" in load_chips(tmp_path, split="TEST").remarks()[0]
    assert load_chips(tmp_path, per_class=3).labels == ["Fishing"] * 3 + ["Tanker"] * 3


@pytest.fixture
def flat(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,7\nb.png,2\n",
        '\ufeffFile Name;Label\r\n"a.png";7,0\r\n;\r\nB.PNG;2\r\n',
        "Labels of 3 May\n\nnote\tlabel\tfile\nx\t7.0\ta\n\t2\tb",
        "sep=,\nImageId, TrueLabel\na, 8\nb, 3\n",
    ],
)
def test_label_tables_as_spreadsheets_save_them(flat, text):
    (flat / "labels.csv").write_bytes(text.encode())
    chips = load_chips(flat)
    assert (chips.labels, chips.indexed, chips.colour) == (["7", "2"], True, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\na.png,1\n", r"no row for .*b\.png"),
        ("file,label\na.png,1\nb.png,\n", "line 3: the file or the label is missing"),
        ("file,label\na.png,1\nc.png,1\n", "line 3: 'c.png' matches no image"),
        ("file,label\na.png,1\na,2\n", "line 3: .*another label"),
        ("file;label\na.png;1\nb.png;1.200\n", "line 3: .*thousands separator"),
        ("file,label,split\na.png,1,test\nb.png,2,\n", "line 3: the split is missing"),
        ("a.png,1\nb.png,2\n", "expected a header"),
    ],
)
def test_a_bad_label_table_is_named(flat, text, cause):
    (flat / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_chips(flat)
