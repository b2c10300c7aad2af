"""A detection folder that no file describes: its splits and its label format are told from what it holds."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detattack.data import coco, dota, label_files, splits, video, visdrone, voc, yolo, yolo_labels
from detattack.data.annotations import DetectionSet
from detattack.data.files import entries, folded, real_paths, visible_files
from detattack.data.images import images_among
from detattack.data.selection import Selection
from detattack.data.text import lines
from detattack.errors import InputError, some

_VISDRONE_CELLS, _FEWEST_YOLO_CELLS = 8, 5


def refuse_image_root(path: Path, image_root: Path | None) -> None:
    """Refuses `--image-root` for data that lists no image paths.

    Args:
        path: the data.
        image_root: the option's value.
    """
    if image_root:
        raise InputError(f"{path}: --image-root is for COCO JSON and data.yaml files")


def _text_format(files: Sequence[Path]) -> str | None:
    """What the first row of a folder's label files looks like; None if all are empty and nothing else tells."""
    line = next((line for file in files for _, line in lines(file)), None)
    if line is None:
        return "DOTA" if folded(files[0].parent.name).startswith("labeltxt") else None
    if dota.fits(line):
        return "DOTA"
    cells = re.findall(r'[^\s,;"]+', line)
    if not cells or not cells[0].lstrip("-")[:1].isdigit():
        return "other"
    if len(cells) == _VISDRONE_CELLS:
        return "VisDrone"
    return "YOLO" if len(cells) >= _FEWEST_YOLO_CELLS and cells == line.split() else "other"


def is_visdrone(folder: Path) -> bool:
    """Whether a folder has `images/`, and text files in `annotations/` that are in no other format that is read.

    Args:
        folder: any.
    """
    if not os.path.isdir(folder / "images"):
        return False
    texts = [file for file in visible_files(folder / "annotations") if folded(file.suffix) == ".txt"]
    return bool(texts) and _text_format(texts) not in ("DOTA", "YOLO")


@dataclass(frozen=True)
class Contents:
    """The files below a folder."""

    folder: Path
    files: list[Path]
    images: list[Path]
    labels: list[Path]
    """Whatever seems to hold labels, in any format."""
    others: tuple[Path, ...] = ()
    """The images of the splits that are not wanted."""

    @classmethod
    def of(cls, folder: Path) -> Contents:
        """Lists a folder.

        Args:
            folder: a data set's.
        """
        files = visible_files(folder)
        return cls(folder, files, images_among(files), label_files.among(files, folder))

    def _markers(self) -> dict[Path, str]:
        """For each file that states a split, the name that does so: its folder's, or a COCO file's own."""
        files = [*self.images, *self.labels]
        folders = splits.of_files(files, splits.split_folders(files, self.folder))
        own = {file: file.stem for file in self._documents() if splits.mentioned(file.stem)}
        return own | {file: folder.name for file, folder in folders.items()}

    def _documents(self) -> list[Path]:
        """The JSON files that are not one image's own."""
        stems = {name for image in self.images for name in (image.stem, image.name)}
        return [file for file in self.labels if folded(file.suffix) == ".json" and file.stem not in stems]

    def splits(self) -> list[str]:
        """The splits that the folder states."""
        return sorted({str(splits.mentioned(name)) for name in set(self._markers().values())})

    def only(self, split: str, own: Path | None) -> Contents:
        """The files of one split, and the label files that are for all.

        Args:
            split: as the user gave it.
            own: the subfolder that is named for it, if any.
        """
        markers = self._markers() | {image: own.name for image in self.images if own and image.is_relative_to(own)}
        name = Path(os.path.abspath(self.folder)).name
        if not markers and splits.matching(split, [name]):
            return self
        wanted = {name for name in set(markers.values()) if splits.matching(split, [name])}
        if not wanted:
            raise splits.not_stated(split, self.splits() or filter(None, [splits.mentioned(name)]), self.folder)
        labels = [file for file in self.labels if file not in markers or markers[file] in wanted]
        if listed := [file for file in self._documents() if markers.get(file) in wanted]:
            return replace(self, labels=listed)  # such a file says itself which images belong
        images = [image for image in self.images if markers.get(image) in wanted]
        if not any(image in markers for image in self.images):  # as in images/ beside labels/train and labels/val
            stems = {file.stem for file in labels if file in markers}
            images = [image for image in self.images if image.stem in stems]
        return replace(self, images=images, labels=labels, others=tuple(set(self.images) - set(images)))

    def read(self, image_root: Path | None, selection: Selection) -> DetectionSet:
        """Reads the labels in the first format that is there. Labels that cannot be read are an error.

        Args:
            image_root: where a COCO file's images lie.
            selection: which images to take.
        """
        is_own_layout = is_visdrone(self.folder)
        if not is_own_layout and (document := self._coco_file()):
            return self._coco(document, image_root, selection)
        refuse_image_root(self.folder, image_root)
        if not self.images:
            videos = [file for file in self.files if folded(file.suffix) in video.SUFFIXES]
            raise InputError(
                f"{self.folder}: holds no images" + f"; give one video as --data: {some(videos)}" * bool(videos)
            )
        if is_own_layout and not self.others:
            return visdrone.load(self.folder, selection)
        if data := self._file_for_each_image(selection):
            return data
        if self.labels:
            raise InputError(
                f"{self.folder}: holds labels ({self.labels[0].relative_to(self.folder)}) that are in no format that "
                "is read, or are not for these images; give VisDrone, COCO, YOLO, Pascal VOC or DOTA labels, or a "
                "folder of images alone"
            )
        return DetectionSet.unlabelled(selection.take(self.images)).noting(*self._labels_nearby())

    def _coco_file(self) -> Path | None:
        documents = self._documents()
        # COCO's own download has captions and keypoints too.
        documents = [file for file in documents if file.name.startswith("instances")] or documents
        if len(found := [file for file in documents if coco.is_coco(file)]) > 1:
            raise InputError(f"{self.folder}: holds several COCO files ({some(found)}); give one of them as --data")
        return found[0] if found else None

    def _coco(self, document: Path, image_root: Path | None, selection: Selection) -> DetectionSet:
        data = coco.load(document, image_root, selection, set(real_paths(self.others).values()))
        held, taken = (set(real_paths(paths).values()) for paths in (self.images, (i.path for i in data.items)))
        if held and not held & taken and not image_root:
            raise InputError(
                f"{self.folder}: its images are not those that {document.name} lists; give that file as --data, or "
                "a folder of images alone"
            )
        return data.noting(f"The labels were read from {document.relative_to(self.folder).as_posix()}.")

    def _file_for_each_image(self, selection: Selection) -> DetectionSet | None:
        stems = {folded(name) for image in self.images for name in (image.stem, image.name)}
        own = [file for file in self.labels if folded(file.stem) in stems]
        by_folder, by_format = defaultdict(list), defaultdict[str | None, list[Path]](list)
        for file in own:
            if folded(file.suffix) == ".txt":
                by_folder[file.parent].append(file)
        for texts in by_folder.values():
            by_format[_text_format(texts)] += texts

        def paired(files: list[Path]) -> dict[Path, Path | None]:
            return label_files.pair(self.images, files, self.folder)

        if "VisDrone" in by_format:
            return visdrone.read(paired(by_format["VisDrone"] + by_format[None]), selection, self.folder)
        if "DOTA" in by_format:
            return dota.read(paired(by_format["DOTA"] + by_format[None]), selection, self.folder)
        if any((documents := paired([file for file in own if folded(file.suffix) == ".xml"])).values()):
            return voc.read(documents, selection, self.folder)
        if "YOLO" in by_format:
            classes = yolo.listed_classes(self.files, self.folder)
            return yolo_labels.read(paired(by_format["YOLO"] + by_format[None]), classes, None, selection, self.folder)
        return None

    def _labels_nearby(self) -> list[str]:
        """A folder of images is scored as it is given, but its user may have meant the set around it."""
        folder = Path(os.path.abspath(self.folder))
        for above in folder.parents[: 2 if folder.parent.name == "images" else 1]:
            beside = entries(above) if os.access(above, os.R_OK) else []
            if found := [entry.name for entry in beside if label_files.is_label_folder(entry.name)]:
                return [f"Only the images' folder was given. To use the {found[0]}/ near it, give the whole set."]
        return []
