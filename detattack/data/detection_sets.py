"""Choosing the reader for `--data`."""

import os
from pathlib import Path

from detattack.data import coco, splits, video, voc, yolo
from detattack.data.annotations import DetectionSet
from detattack.data.files import folded
from detattack.data.folders import Contents, is_visdrone, refuse_image_root
from detattack.data.images import is_image
from detattack.data.selection import Selection
from detattack.data.text import file_size
from detattack.errors import InputError, some


def load_detection_set(
    path: Path,
    *,
    split: str | None = None,
    image_root: Path | None = None,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    every: int | None = None,
    full_scale: float | None = None,
) -> DetectionSet:
    """Reads and checks detection data in any format.

    Args:
        path: a COCO file, a YOLO YAML file, a video, an image, or a folder: of VisDrone, COCO, YOLO, Pascal VOC or
            DOTA data, or of images without labels.
        split: one of the splits that the data states. Labelled data with several gives `val` by default.
        image_root: where the images of a COCO or YAML file lie.
        limit: takes the first so many images by name.
        sample: takes so many images at random.
        seed: draws the sample.
        every: takes one in so many frames of a video; by default one a second.
        full_scale: the value that means white in images of more than 8 bits.
    """
    selection = Selection(limit, sample, seed, full_scale)
    if not os.path.lexists(path):
        raise InputError(f"{path}: no such file or folder")
    if image_root and not os.path.isdir(image_root):
        raise InputError(f"--image-root {image_root} is not a folder")
    suffix = None if os.path.isdir(path) else folded(path.suffix)
    if every is not None and suffix not in video.SUFFIXES:
        raise InputError(f"{path}: --every is for a video file")
    if suffix is None:
        return _folder(path, split, image_root, selection)
    file_size(path)
    if suffix in yolo.SUFFIXES:
        return yolo.load(path, split, image_root, selection)
    own = splits.mentioned(path.stem) or splits.named(path.absolute().parent.name)
    if split and own != splits.canonical(split):
        raise splits.not_stated(split, [own] if own else [], path)
    if suffix == ".json":
        return coco.load(path, image_root, selection)
    refuse_image_root(path, image_root)
    if suffix in video.SUFFIXES:
        return video.load(path, every, selection)
    if not is_image(path):
        raise InputError(f"{path}: expected a folder, an image, a video, a COCO .json file or a YOLO .yaml file")
    return DetectionSet.unlabelled(selection.take([path]))


def _folder(folder: Path, split: str | None, image_root: Path | None, selection: Selection) -> DetectionSet:
    """Goes by the file that describes a folder, or else by the subfolder of the split, or else by what it holds."""
    if os.path.lexists(folder / "data.yaml"):
        return yolo.load(folder / "data.yaml", split, image_root, selection)
    names = splits.subfolders(folder)
    own = folder / name if split and (name := splits.choose(split, names, folder)) else None
    if not is_visdrone(own or folder) and (config := yolo.config_in(folder)):
        return yolo.load(config, split, image_root, selection)
    if voc.fits(folder):
        refuse_image_root(folder, image_root)
        return voc.load(folder, split, selection)
    if own and (yolo.config_in(own) or Contents.of(own).labels):
        return _folder(own, None, image_root, selection)
    contents = Contents.of(folder)
    if own and not contents.labels:
        return _folder(own, None, image_root, selection)
    inner = [folder / name for name in names if voc.fits(folder / name) or yolo.config_in(folder / name)]
    if inner and all(any(map(image.is_relative_to, inner)) for image in contents.images):  # as an archive unpacks
        if len(inner) > 1:
            raise InputError(f"{folder}: holds several data sets ({some(inner)}); give one of them as --data")
        if not inner[0].is_symlink():
            return _folder(inner[0], split, image_root, selection)
    if split:
        return contents.only(split, own).read(image_root, selection)
    if len(stated := contents.splits()) < 2:
        return contents.read(image_root, selection)
    if not contents.labels:
        note = f"The images of all the data's splits were taken ({some(stated)}); --split chooses one."
        return contents.read(image_root, selection).noting(note)
    if not (usual := [name for name in ("val", "test") if name in stated]):
        raise InputError(f"{folder}: holds the splits {some(stated)}; choose one with --split")
    return _folder(folder, usual[0], image_root, selection).noting(splits.taken_note(usual[0]))
