import os
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import settings
from torch import nn

import detattack
from detattack.core.pixels import to_tensor
from detattack.data import demo
from detattack.data.images import read_picture
from detattack.detection.adapters.base import predictions
from tests.devices.imitation import imitated_cards
from tests.toys import Brightness, write_greys

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
# Many tests expect identical images, which only a CPU gives. They imitate the cards that they need.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
TWO_RANKS += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SHAPES = ["bar", "disc", "ring"]


def pytest_collection_modifyitems(items):
    """The manual's examples are the longest test, so they start first and no worker waits for them at the end."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture(scope="session", autouse=True)
def threads_stay():
    """ultralytics takes every core whenever it predicts, and two workers that both do so crawl."""
    from detattack.detection.adapters.yolo import compat

    with compat.without_side_effects():
        from ultralytics.utils import torch_utils
    with mock.patch.object(torch_utils, "cpu_threads", lambda most=None: torch.get_num_threads()):
        yield


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "weights").is_dir():
        pytest.skip("needs the real data and checkpoints in ../shared, which are not part of the project")
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The data.yaml of six demo scenes."""
    return demo.write_scenes(tmp_path_factory.mktemp("scenes"), 6)


@pytest.fixture(scope="session")
def pictures(scenes):
    return [read_picture(path) for path in sorted((scenes.parent / "images").iterdir())]


@pytest.fixture
def detect(scenes, tmp_path):
    """Runs the demo detector on the scenes, into tmp_path/run unless told otherwise."""

    def run(**options):
        usual = {"model": demo.DETECTOR, "data": scenes, "out": tmp_path / "run", "quiet": True}
        return detattack.attack_detector(**usual | options)

    return run


def write_chips(folder, count, seed):
    """Faint speckled shapes, 32 px, in class folders."""
    rng = np.random.default_rng(seed)
    for name in SHAPES:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            chip, (x, y) = np.full((32, 32), 90, np.uint8), rng.integers(14, 19, 2).tolist()
            if name == "bar":
                cv2.rectangle(chip, (x - 7, y - 2), (x + 7, y + 2), 115, -1)
            else:
                cv2.circle(chip, (x, y), 6, 115, -1 if name == "disc" else 2)
            cv2.imwrite(str(folder / name / f"{number:03}.png"), (chip + rng.normal(0, 6, chip.shape)).astype(np.uint8))
    return folder


@pytest.fixture(scope="session")
def chips(tmp_path_factory):
    return write_chips(tmp_path_factory.mktemp("chips"), 4, seed=1)


@pytest.fixture(scope="session")
def networks(tmp_path_factory):
    """Two small classifiers of the shapes, trained apart."""
    files = sorted(write_chips(tmp_path_factory.mktemp("training"), 60, seed=0).glob("*/*"))
    images = to_tensor([read_picture(file, colour=False) for file in files])
    labels = torch.tensor([SHAPES.index(file.parent.name) for file in files])
    trained = []
    for seed in range(2):
        torch.manual_seed(seed)
        layers = [nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 5, 2), nn.ReLU()]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 3))
        optimiser = torch.optim.Adam(network.parameters(), 3e-3)
        for _ in range(80):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimiser.step()
        trained.append(network.eval())
    return trained


@pytest.fixture
def classify(networks, chips, tmp_path):
    def run(**options):
        usual = {"model": networks[0], "data": chips, "imgsz": 32, "out": tmp_path / "run", "quiet": True}
        return detattack.attack_classifier(**usual | options)

    return run


def saved_images(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.png"))}


def change(before, after):
    return np.abs(after.astype(int) - before)


def rows_of(detector, picture):
    return predictions(detector, [picture])[0].rows()


def calm(model, inputs):
    """Give an untrained network BatchNorm statistics, and keep its activations near linear: as built, it is chaotic."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.fill_(0.5)
            module.bias.data.fill_(1.5)
    with torch.no_grad():
        model.train()(inputs)
    return model.eval()


def mean_score(detector, picture):
    """Over all candidates and classes: what vanishing lowers, also in a network that detects nothing real."""
    layout = detector.layout(picture.shape[:2])
    return detector.candidates(layout.place(to_tensor([picture])), layout)[0].logits.sigmoid().mean().item()


@pytest.fixture
def greys(tmp_path):
    """Runs a `Brightness` model on four flat chips, each 7.5 or 12.5 levels from its boundary."""
    data = write_greys(tmp_path / "greys", [135, 140, 120, 115])

    def run(**options):
        usual = {"model": Brightness(), "data": data, "imgsz": 16, "out": tmp_path / "run", "quiet": True}
        return detattack.attack_classifier(**usual | options)

    return run


@pytest.fixture
def cards():
    """Two imitated GPUs. A test gives `device="1"`, and then nothing may touch the first."""
    with imitated_cards() as imitation:
        yield imitation
    assert imitation.used - {torch.device("cpu")} == {torch.device("cuda", 1)}
