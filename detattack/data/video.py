"""A video file as unlabelled detection data. Its frames are decoded when asked for, and never stored."""

import hashlib
import itertools
import threading
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from detattack.core.pixels import Picture
from detattack.data.annotations import DetectionSet
from detattack.data.images import Item, check_pixels
from detattack.data.selection import Selection
from detattack.data.text import word
from detattack.errors import InputError

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".asf", ".flv"}
USUAL_RATE = 30
"""Frames a second, for a file that states no believable rate."""
_MAX_RATE = 1000
_WORTH_SEEKING = 250
"""A seek decodes from the last key frame, and encoders put those up to 250 frames apart."""


def _digest(frame: np.ndarray) -> str:
    return hashlib.sha256(frame.tobytes()).hexdigest()


class _Decoder:
    """Gives frames by number. Seeking is inexact in many files, so each frame is checked against its digest."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._seeks_well = path, threading.Lock(), True
        self._rewind()

    def _rewind(self) -> None:
        name = word(str(self._path.absolute()), "--data")
        self.capture, self._next = cv2.VideoCapture(name, cv2.CAP_FFMPEG), 0

    def onwards_to(self, number: int) -> np.ndarray | None:
        """A frame in BGR, by decoding all before it; None past the end."""
        if number < self._next:
            self._rewind()
        while self._next <= number:
            if not self.capture.grab():
                return None
            self._next += 1
        return self.capture.retrieve()[1]

    @property
    def decoded(self) -> int:
        return self._next

    def frame(self, number: int, digest: str) -> Picture:
        with self._lock:
            if self._seeks_well and not 0 <= number - self._next <= _WORTH_SEEKING:
                self.capture.set(cv2.CAP_PROP_POS_FRAMES, number)
                self._next = number
            frame = self.onwards_to(number)
            if frame is None or _digest(frame) != digest:
                self._seeks_well = False
                self._rewind()
                frame = self.onwards_to(number)
                if frame is None or _digest(frame) != digest:
                    raise InputError(f"{self._path}: frame {number} is not as it was; the file is damaged or changed")
        return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


@dataclass(frozen=True, kw_only=True)
class Video(DetectionSet):
    """Frames of one file, which is every item's path. An item's digest is that of its pixels."""

    numbers: list[int]
    """Each item's frame number, from 0."""
    decoder: _Decoder = field(compare=False)

    def picture(self, position: int) -> Picture:
        """One frame as RGB uint8. Any thread may ask, in any order.

        Args:
            position: its place in `items`.
        """
        return self.decoder.frame(self.numbers[position], self.items[position].digest)


def load(path: Path, every: int | None, selection: Selection) -> Video:
    """Reads every Nth frame of a video, from the first.

    Args:
        path: the video file.
        every: N; by default the frame rate, which gives one frame a second.
        selection: which of those frames to take.
    """
    if every is not None and every < 1:
        raise InputError(f"--every must be above 0, not {every}")
    decoder = _Decoder(path)
    stated = decoder.capture.get
    check_pixels(stated(cv2.CAP_PROP_FRAME_WIDTH) * stated(cv2.CAP_PROP_FRAME_HEIGHT), path)
    rate, length = stated(cv2.CAP_PROP_FPS), stated(cv2.CAP_PROP_FRAME_COUNT)
    second = max(round(rate), 1) if 0 < rate < _MAX_RATE else USUAL_RATE
    step = every or second
    notes = [f"One frame in {step} of the video was taken (--every)."]
    frames: dict[str, tuple[int, Item]] = {}
    for number in itertools.islice(itertools.count(0, step), selection.limit):
        if (frame := decoder.onwards_to(number)) is None:
            if decoder.decoded < length - second:  # some formats only estimate their length
                notes.append(f"The video states {length:.0f} frames, but only {decoder.decoded} could be decoded.")
            break
        name = f"frame{number:06}"
        frames[name] = number, Item(name, path, (frame.shape[0], frame.shape[1]), _digest(frame), colour=True)
    if not frames:
        raise InputError(f"{path}: not a video that can be decoded; it may be damaged or unfinished")
    numbers, items = zip(*(frames[name] for name in selection.of(list(frames))))
    return Video(list(items), [item.name for item in items], notes=notes, numbers=list(numbers), decoder=_Decoder(path))
