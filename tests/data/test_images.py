import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from detattack import InputError
from detattack.data.files import name_files
from detattack.data.images import check_images, read_picture


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_a_turned_photograph_is_read_upright(tmp_path, pictures, suffix):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pictures[0])).save(path, exif=exif, quality=95) if suffix != ".tif" else Image.fromarray(
        np.rot90(pictures[0])
    ).save(path, exif=exif)
    assert check_images({"a": path})[0].size == pictures[0].shape[:2]
    assert np.abs(read_picture(path) - pictures[0].astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", ".jpg"), ("CMYK", ".jpg"), ("RGBA", ".png"), ("P", ".png"), ("LA", ".png")]
)
def test_colour_modes_are_read_as_the_frameworks_read_them(tmp_path, pictures, mode, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(pictures[0]).convert(mode).save(path)
    assert np.abs(read_picture(path).astype(int) - cv2.imread(str(path))[..., ::-1]).max() <= 2


def test_unreadable_and_huge_images_are_named(tmp_path, pictures):
    import detattack.detection.adapters.yolo.compat  # noqa: F401  (which wraps Image.open)

    Image.fromarray(pictures[0]).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:5000])
    (tmp_path / "empty.png").touch()
    header = b"IHDR" + struct.pack(">IIBBBBB", 13000, 13000, 8, 2, 0, 0, 0)
    huge = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    (tmp_path / "huge.png").write_bytes(huge)
    for name, cause in (
        ("cut.jpg", "truncated"),
        ("empty.png", "not an image"),
        ("huge.png", "150 megapixels"),
        ("no.jpg", "No such"),
    ):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            check_images({"a": tmp_path / name})


def test_names_never_collide_even_where_case_is_ignored(tmp_path):
    files = [tmp_path / name for name in ("a.jpg", "A.jpg", "a.png", "a.jpg.png", "x/a.jpg")]
    names = name_files(files)
    assert len({name.lower() for name in names}) == 5
    assert names["x/a"] == 4
