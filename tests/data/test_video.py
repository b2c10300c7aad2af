from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from detattack import InputError
from detattack.data.detection_sets import load_detection_set
from tests.data.helpers import image, names, noted, write

LENGTH, RATE, BITS = 300, 25, 9


def film(path, codec="mp4v"):
    """Each frame shows its own number, in red bars for the bits."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), RATE, (16 * BITS, 32))
    for number in range(LENGTH):
        frame = np.zeros((32, 16 * BITS, 3), np.uint8)
        frame[..., 2] = np.repeat([255 * (number >> bit & 1) for bit in range(BITS)], 16)
        writer.write(frame)
    writer.release()
    return path


def shown(picture):
    return sum(int(picture[16, 16 * bit + 8, 0] > 128) << bit for bit in range(BITS))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return film(tmp_path_factory.mktemp("video") / "clip.mp4")


def test_one_frame_a_second_is_taken_and_no_file_written(clip):
    data = load_detection_set(clip)
    assert names(data) == [f"frame{number:06}" for number in range(0, LENGTH, RATE)]
    assert (data.truths, data.items[0].size) == (None, (32, 16 * BITS))
    assert [shown(data.picture(position)) for position in range(12)] == list(range(0, LENGTH, RATE))
    assert list(clip.parent.iterdir()) == [clip]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mp4v"), ("a.avi", "MJPG"), ("a.mpg", "PIM1")])
def test_frames_are_right_in_any_order_from_any_thread(tmp_path, name, codec):
    data = load_detection_set(film(tmp_path / name, codec), every=7)
    order = [42, *np.random.default_rng(0).integers(len(data.items), size=12).tolist(), 3, 3, 0]
    with ThreadPoolExecutor(3) as pool:
        assert [shown(picture) for picture in pool.map(data.picture, order)] == [7 * position for position in order]


def test_a_seek_that_lands_on_the_wrong_frame_is_noticed(clip, monkeypatch):
    class Inexact:
        def __init__(self, *arguments, opener=cv2.VideoCapture):
            self.real = opener(*arguments)
            self.get, self.grab, self.retrieve = self.real.get, self.real.grab, self.real.retrieve

        def set(self, key, number):
            self.real.set(key, number + 2)

    monkeypatch.setattr(cv2, "VideoCapture", Inexact)
    data = load_detection_set(clip, every=10)
    assert [shown(data.picture(position)) for position in (28, 5, 6)] == [280, 50, 60]


def test_limit_and_sample_choose_among_the_frames(clip):
    assert names(load_detection_set(clip, every=3, limit=2)) == ["frame000000", "frame000003"]
    data = load_detection_set(clip, every=1, sample=4)
    assert [f"frame{shown(data.picture(position)):06}" for position in range(4)] == names(data)


def test_damaged_videos_are_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.mp4: not a video"):
        load_detection_set(write(tmp_path / "a.mp4", "text"))
    whole = film(tmp_path / "a.avi", "MJPG").read_bytes()
    assert noted(load_detection_set(write(tmp_path / "a.avi", whole[: len(whole) // 2])), "states 300 frames")
    with pytest.raises(InputError, match="--every is for a video"):
        load_detection_set(image(tmp_path / "a.png"), every=2)
