"""Choosing the reader for `--data`."""

from dataclasses import replace
from pathlib import Path

from detattack.data import coco, visdrone, yolo
from detattack.data.annotations import DetectionSet
from detattack.data.images import SUFFIXES, check_images, find_images, name_files, visible_files
from detattack.data.subsets import Subset
from detattack.errors import InputError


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
    """A VisDrone folder, a COCO JSON file, a YOLO data.yaml, or images without labels."""
    if every is not None:
        raise InputError(f"{path}: --every is for video files")
    return replace(_load(path, split, image_root, Subset(limit, sample, seed)), full_scale=full_scale)


def _load(path: Path, split: str | None, image_root: Path | None, subset: Subset) -> DetectionSet:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if (path / "data.yaml").is_file():
        path = path / "data.yaml"
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix in (".yaml", ".yml"):
        return yolo.load(path, split or "val", image_root, subset)
    if split:
        if not (path / split).is_dir():
            raise InputError(f"{path}: has no split {split!r}; --split needs a data.yaml or a subfolder of that name")
        path = path / split
    if suffix == ".json":
        return coco.load(path, image_root, subset)
    if image_root:
        raise InputError(f"{path}: --image-root is for COCO JSON and data.yaml files")
    if suffix is None and (path / "images").is_dir() and any((path / "annotations").glob("**/*.[tT][xX][tT]")):
        return visdrone.load(path, subset)
    if suffix is not None and suffix not in SUFFIXES:
        raise InputError(f"{path}: expected a folder, an image, a COCO .json file or a YOLO .yaml file")
    paths = [path] if suffix else find_images(path)
    if suffix is None:
        _refuse_unread_labels(path, paths)
    files = {name: paths[position] for name, position in name_files(paths, subset=subset).items()}
    return DetectionSet(check_images(files), list(files))


def _refuse_unread_labels(folder: Path, images: list[Path]) -> None:
    """A labelled set that was given the wrong way must not pass for an unlabelled one."""
    stems = {image.stem for image in images}
    for file in visible_files(folder):
        labels_folder = {"annotations", "labels"} & {part.lower() for part in file.relative_to(folder).parts[:-1]}
        if labels_folder or (file.suffix.lower() in (".txt", ".xml") and file.stem in stems):
            raise InputError(
                f"{folder}: holds labels ({file.relative_to(folder)}) in no layout that is read; give a folder with "
                "images/ and annotations/, a COCO .json file or a data.yaml, or a folder of images alone"
            )
