from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from detattack import Attacker, InputError, Model
from detattack.core.boxes import Detections, Objects
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.detection.adapters import load_detector
from detattack.detection.adapters.yolo.checkpoints import importing_from
from tests.conftest import calm, mean_score

FORK = Path(__file__).with_name("fork")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def small():
    """High contrast, so that the budget is small beside it and an untrained network stays nearly linear."""
    return list(np.random.default_rng(0).integers(256, size=(2, 96, 160, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def forks(tmp_path_factory, small):
    """For each kind of fork: the live model, and its checkpoint as YOLOv5 writes one."""
    made = {}
    with importing_from(FORK):
        from models import common, yolo

        def changed():
            conv = common.Conv(32, 32)
            conv.extra = nn.Conv2d(32, 32, 1)
            return conv

        blocks = {
            "stock": lambda: common.C3(32, common.Conv(16, 16, 3)),
            "tph-cbam": lambda: nn.Sequential(
                common.SPP(32), common.C3TR(32, common.TransformerBlock(16)), common.CBAM(32)
            ),
            "tph-swin": lambda: common.C3STR(32, common.SwinTransformerBlock(16)),
            "new-layer": lambda: common.Gate(32),
            "changed-layer": changed,
        }
        for name, block in blocks.items():
            torch.manual_seed(0)
            model, path = calm(yolo.Model(block), to_tensor(small)), tmp_path_factory.mktemp(name) / "best.pt"
            torch.save({"model": None, "ema": model.eval().half(), "best_fitness": np.array([0.1])}, path)
            made[name] = model.float(), path
    return made


def assert_same_candidates(detector, model, small):
    inputs = to_tensor(small)
    (head,) = detector.candidates(inputs, detector.layout((96, 160)))
    with torch.no_grad():
        rows = model(inputs)[0]
    assert torch.allclose(head.logits.sigmoid(), rows[..., 4:5] * rows[..., 5:], atol=2e-3)
    assert torch.allclose(head.boxes[..., 2:] - head.boxes[..., :2], rows[..., 2:4], atol=0.5)
    assert torch.allclose((head.boxes[..., 2:] + head.boxes[..., :2]) / 2, rows[..., :2], atol=0.1)


def exact(source, **settings):
    return load_detector(Model(source, imgsz=160, precision="float32", **settings), CPU)


@pytest.mark.parametrize("kind", ["stock", "tph-cbam", "tph-swin"])
def test_checkpoints_load_without_their_source(forks, small, kind):
    model, path = forks[kind]
    assert_same_candidates(exact(path), model, small)


@pytest.mark.parametrize(("kind", "named"), [("new-layer", r"models\.common\.Gate"), ("changed-layer", r"2\.extra")])
def test_a_forks_own_layers_need_its_source_or_its_live_module(forks, small, kind, named):
    model, path = forks[kind]
    with pytest.raises(InputError, match=f"best.pt.*{named}.*--model-code"):
        load_detector(path, CPU)
    assert_same_candidates(exact(path, model_code=FORK), model, small)
    hub = nn.Module()  # AutoShape around DetectMultiBackend
    hub.model = nn.Module()
    hub.model.model = model
    assert_same_candidates(exact(hub), model, small)


@pytest.mark.parametrize("kind", ["tph-cbam", "tph-swin", "new-layer"])
@pytest.mark.parametrize("attack", ["vanishing", "tog-vanishing"])
def test_forks_can_be_attacked(forks, small, kind, attack):
    model, path = forks[kind]
    attacker = Attacker(
        model if kind == "new-layer" else path, attack=attack, imgsz=160, eps=4 / 255, precision="float32"
    )
    assert mean_score(attacker.detector, attacker(small[:1])[0]) < mean_score(attacker.detector, small[0]) - 1e-4


def test_the_loss_of_an_image_does_not_depend_on_its_batch(forks, small):
    detector = exact(forks["stock"][1])
    targets = [
        Objects.as_fractions(Detections.of(rows), (1, 1), CPU)
        for rows in ([[20.0, 20, 45, 50, 1, 2], [100, 30, 112, 41, 1, 0]], [])
    ]
    layout, rng = detector.layout((96, 160)), Randomness.seeded(0, "ab")
    together = detector.losses(to_tensor(small), layout, targets, rng)
    alone = detector.losses(to_tensor(small[:1]), layout, targets[:1], rng)
    for part in ("box", "objectness", "class"):
        assert together[part][0].item() == pytest.approx(alone[part].item(), rel=1e-4)
        assert (together[part][1] > 0) == (part == "objectness")
