"""The embedded demo: synthetic aerial-style scenes, and the small detector trained on them."""

from pathlib import Path

import cv2
import numpy as np
import yaml

from detattack.core.pixels import Picture
from detattack.data.images import encode

DETECTOR = Path(__file__).with_name("demo_detector.pt")
CLASSES = ["car", "truck", "bus"]
HEIGHT, WIDTH = 384, 640
_LENGTHS = [(26, 36), (36, 50), (46, 62)]
_ROAD = 76


def _texture(rng: np.random.Generator, cell: int) -> np.ndarray:
    coarse = rng.normal(size=(HEIGHT // cell + 2, WIDTH // cell + 2)).astype(np.float32)
    return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)[..., None]


def _vehicle(rng: np.random.Generator, label: int) -> np.ndarray:
    """Seen from above, driving to the right."""
    length, width = rng.integers(*_LENGTHS[label]), rng.integers(14, 18) + 2 * label
    body = np.ones((width, length, 3), np.float32) * (rng.uniform(85, 150) + rng.uniform(-22, 22, 3))
    if label == 0:  # two windows
        body[2:-2, length // 5 : length // 5 + 3] *= 0.72
        body[2:-2, length * 3 // 5 : length * 3 // 5 + 5] *= 0.72
    elif label == 1:  # a load behind a cab
        body[:, : length - 12] = rng.uniform(105, 150)
        body[:, length - 12 : length - 9] *= 0.72
    else:  # roof hatches
        for start in range(7, length - 8, 13):
            body[5:-5, start : start + 6] *= 1.2
    return body


def scene(rng: np.random.Generator) -> tuple[Picture, np.ndarray]:
    """A crossroads among fields, and its vehicles as rows of class, centre x, centre y, width, height in fractions.

    Args:
        rng: draws the scene.
    """
    image = np.array([104, 118, 88]) + rng.uniform(-12, 12, 3) + 9 * _texture(rng, 64) + 5 * _texture(rng, 6)
    image = image.astype(np.float32)
    for _ in range(7):  # roofs
        x, y, w, h = rng.integers([0, 0, 40, 40], [WIDTH, HEIGHT, 90, 80])
        image[y : y + h, x : x + w] = rng.uniform(95, 150) + rng.uniform(-12, 12, 3)
        image[y : y + h // 2, x : x + w] *= 0.9
    top, left = rng.integers(0, [HEIGHT - _ROAD, WIDTH - _ROAD])
    image[top : top + _ROAD] = image[:, left : left + _ROAD] = rng.uniform(95, 115)
    image[top + _ROAD // 2, np.arange(WIDTH) % 28 < 14] = image[np.arange(HEIGHT) % 28 < 14, left + _ROAD // 2] = 150
    taken, rows = np.zeros((HEIGHT, WIDTH), bool), []
    for _ in range(rng.integers(10, 24)):
        label, turns = int(rng.choice(3, p=[0.5, 0.25, 0.25])), int(rng.choice(4, p=[0.3, 0.2, 0.3, 0.2]))
        body = np.rot90(_vehicle(rng, label), turns)
        h, w = body.shape[:2]
        lane = (_ROAD // 4 if turns > 1 else _ROAD * 3 // 4) + rng.integers(-4, 5)
        x, y = rng.integers(0, [WIDTH - w - 2, HEIGHT - h - 2])
        x, y = (left + lane - w // 2, y) if turns % 2 else (x, top + lane - h // 2)
        if not taken[y : y + h + 3, x : x + w + 3].any():
            taken[y : y + h + 3, x : x + w + 3] = True
            image[y + 2 : y + h + 2, x + 2 : x + w + 2] *= 0.85
            image[y : y + h, x : x + w] = body
            rows.append([label, (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT])
    image = cv2.GaussianBlur(image, (0, 0), 0.9) + 2 * _texture(rng, 2)
    return image.clip(0, 255).astype(np.uint8), np.array(rows)


def write_scenes(folder: Path, count: int = 24, seed: int = 0) -> Path:
    """Write scenes as a YOLO data set, and return its data.yaml. The detector was trained on other seeds.

    Args:
        folder: where to write.
        count: how many scenes.
        seed: draws them.
    """
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for position in range(count):
        picture, rows = scene(np.random.default_rng([seed, position]))
        (folder / "images" / f"scene{position:03}.png").write_bytes(encode(picture))
        np.savetxt(folder / "labels" / f"scene{position:03}.txt", rows, "%g")
    config = folder / "data.yaml"
    config.write_text(yaml.safe_dump({"train": "images", "val": "images", "names": CLASSES}), encoding="utf-8")
    return config
