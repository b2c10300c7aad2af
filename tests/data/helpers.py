"""Small files for the readers' tests."""

import json

import numpy as np
from PIL import Image


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def image(path, size=(100, 80), shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade,) * 3).save(path)
    return path


def images(root, *names):
    for name in names:
        image(root / name, (8, 8))
    return root


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def phoenix(magnitude, phase, target="t72_tank", depression=""):
    rows, columns = magnitude.shape
    header = (
        f"\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= 00200\nNumberOfColumns= {columns}\nNumberOfRows= {rows}\n"
        f"DesiredDepression= {depression}\nTargetType= {target}\n[EndofPhoenixHeader]\n"
    )
    return header.encode().ljust(200) + np.stack([magnitude, phase]).astype(">f4").tobytes()


def coco_file(path, *file_names, boxes=((10, 20, 30, 40),)):
    """Every image has the same boxes, all of cars."""
    content = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(file_names)],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [
            {"image_id": i, "category_id": 1, "bbox": box} for i in range(len(file_names)) for box in boxes
        ],
    }
    return write(path, json.dumps(content))


def voc_file(path, *objects, size=(100, 80)):
    """An object is a name, xmin, ymin, xmax, ymax and further XML."""
    boxes = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax>"
        "</bndbox></object>"
        for name, a, b, c, d, extra in objects
    )
    return write(
        path, f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{boxes}</annotation>"
    )


def yolo_set(root, *rows, config=""):
    """One image of 100x80 px for each text."""
    for number, text in enumerate(rows):
        image(root / f"images/{number}.png")
        write(root / f"labels/{number}.txt", text)
    return write(root / "data.yaml", f"val: images\nnames: [car, bus]\n{config}")


def names(data):
    return [item.name for item in data.items]


def files(data, root):
    return [item.path.relative_to(root).as_posix() for item in data.items]


def noted(data, words):
    return any(words in note for note in data.remarks())
