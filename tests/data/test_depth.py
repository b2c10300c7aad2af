import cv2
import numpy as np
import pytest
from PIL import Image

from detattack import InputError
from detattack.data.chips import load_chips
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import image, names, noted, phoenix, write


def deep(path, values, dtype):
    """A row of grey values, or of RGB triples."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.array([values], dtype)
    assert cv2.imwrite(str(path), pixels[..., ::-1] if pixels.ndim == 3 else pixels)


def greys(data):
    return [data.picture(position)[0, :, 0].tolist() for position in range(len(data.items))]


def test_true_16_bit_keeps_its_high_byte_also_in_a_dark_subset(tmp_path):
    deep(tmp_path / "a.png", [0, 0x0FFF], np.uint16)
    deep(tmp_path / "b.png", [0x12FF, 0xFFFF], np.uint16)
    assert greys(load_detection_set(tmp_path)) == [[0, 0x0F], [0x12, 255]]
    first = load_detection_set(tmp_path, limit=1)
    assert (greys(first), first.full_scale) == ([[0, 0x0F]], 65535)


def test_floats_up_to_one_are_not_stretched(tmp_path):
    deep(tmp_path / "a.tif", [0, 0.2], np.float32)
    deep(tmp_path / "b.tif", [0.2, 0.8], np.float64)
    assert greys(load_detection_set(tmp_path)) == [[0, 51], [51, 204]]


@pytest.mark.parametrize(
    ("values", "dtype", "white", "read"),
    [
        ([160, 4000], np.uint16, 4095, [10, 250]),
        ([10, 250], np.uint16, 255, [10, 250]),
        ([640, 16000], np.int32, 16383, [10, 250]),
        ([10, 250], np.float32, 255, [10, 250]),
        ([0.4, 2], np.float32, 2, [51, 255]),
        ([0.0004, 0.002], np.float32, 0.002, [51, 255]),
    ],
)
def test_an_open_scale_is_asked_for(tmp_path, values, dtype, white, read):
    deep(tmp_path / "a.tif", values, dtype)
    with pytest.raises(InputError, match=f"--full-scale {white}$"):
        load_detection_set(tmp_path)
    assert greys(load_detection_set(tmp_path, full_scale=white)) == [read]


def test_a_stuck_pixel_does_not_make_12_bits_16(tmp_path):
    deep(tmp_path / "a.png", [4000] * 3000 + [65535], np.uint16)
    with pytest.raises(InputError, match="--full-scale 4095"):
        load_detection_set(tmp_path)


def test_a_bright_image_outside_the_subset_still_opens_the_question(tmp_path):
    deep(tmp_path / "a.tif", [0.5], np.float32)
    deep(tmp_path / "b.tif", [3], np.float32)
    with pytest.raises(InputError, match=r"b\.tif: .*--full-scale 3"):
        load_detection_set(tmp_path, limit=1)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_12_bit_colour_is_not_truncated(tmp_path, suffix):
    deep(tmp_path / f"cat/a{suffix}", [[160, 1600, 4095]], np.uint16)
    with pytest.raises(InputError, match="--full-scale 4095"):
        load_chips(tmp_path)
    chips = load_chips(tmp_path, full_scale=4095)
    assert (chips.picture(chips.items[0]).tolist(), chips.colour) == ([[[10, 100, 255]]], True)


def test_float_colour_is_read(tmp_path):
    deep(tmp_path / "a.tif", [[0.2, 0.4, 1]], np.float32)
    assert load_detection_set(tmp_path).picture(0).tolist() == [[[51, 102, 255]]]


def test_clipped_and_black_images_are_named(tmp_path):
    deep(tmp_path / "a.png", [5000], np.uint16)
    deep(tmp_path / "b.png", [50], np.uint16)
    data = load_detection_set(tmp_path, full_scale=4095)
    assert greys(data) == [[255], [3]]
    assert noted(data, "clipped to white in a.png") and noted(data, "Nearly black at that scale: b.png")


def test_8_bit_images_have_no_scale(tmp_path):
    image(tmp_path / "a.png", (1, 1), shade=7)
    data = load_detection_set(tmp_path, full_scale=4095)
    assert (data.full_scale, greys(data)) == (None, [[7]])


def test_sets_that_no_scale_fits_are_refused(tmp_path):
    deep(tmp_path / "mixed/a.tif", [0.5], np.float32)
    deep(tmp_path / "mixed/b.tif", [60000], np.uint16)
    deep(tmp_path / "signed/a.tif", [-3, 1], np.float32)
    for folder, cause in (("mixed", "no one scale"), ("signed", "negative")):
        with pytest.raises(InputError, match=cause):
            load_detection_set(tmp_path / folder, full_scale=1)


@pytest.mark.parametrize("preview", ["HB1.JPG", "HB1.004.jpeg"])
def test_a_raw_chip_is_scored_once_and_by_its_own_rule(tmp_path, preview):
    write(tmp_path / "T72/HB1.004", phoenix(np.array([[0.1, 0.5]]), np.zeros((1, 2))))
    Image.new("RGB", (2, 1)).save(tmp_path / "T72" / preview)
    chips = load_chips(tmp_path)
    assert (names(chips), chips.colour, chips.full_scale) == (["T72/HB1"], False, None)
    assert chips.picture(chips.items[0]).ravel().tolist() == [51, 255]
