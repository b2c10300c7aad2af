"""Every attack on an imitated second GPU. Each adapter's and hook's own tests have a case there too."""

import pytest
import torch

import detattack
from detattack import Attacker
from detattack.classification.attacks import ATTACKS as CLASSIFIER_ATTACKS
from detattack.core.attack import Capability
from detattack.core.corruptions import CORRUPTIONS
from detattack.core.defences import DEFENCES
from detattack.data import demo
from detattack.detection.attacks import ATTACKS
from detattack.runtime import choose_device
from tests.devices.imitation import imitated_cards, waits_of_a_step
from tests.toys import BrightCells, cells_picture

SIDE = 96
CHEAP = {"steps": 2, "queries": 20, "pixels": 3}
STEPPING = [
    name
    for name, row in ATTACKS.items()
    if "steps" in row.reads and not row.fit and Capability.PROPOSALS not in row.needs
]


def cheap(row):
    return {name: value for name, value in CHEAP.items() if name in row.reads}


def test_the_imitation_refuses_mixed_devices_and_notes_waits(cards):
    values = torch.ones(3, device="cuda:1")
    assert (values * torch.tensor(2.0))[1:].device == torch.device("cuda", 1)
    assert not cards.waits
    values.sum().item(), values[values > 0], values.new_tensor([1.0]), values.cpu()
    assert len(cards.waits) == 4
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()


@pytest.mark.parametrize(
    "options",
    [
        *({"attack": name} for name in STEPPING),
        {"attack": "untargeted+dim+tim+st"},
        {"attack": "vanishing", "classes": "car"},
        {"norm": "rms", "eps": 2 / 255},
        {"defence": "resize-pad"},
    ],
    ids=str,
)
def test_a_one_stage_step_never_waits(cards, pictures, options):
    assert waits_of_a_step(cards, demo.DETECTOR, pictures[0][:192, :320], imgsz=160, **options) == []


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "universal,noise,fog", "steps": 1},
        {"attack": "untargeted+bsr", "steps": 1, "limit": 1},
        {"defence": [name for name in DEFENCES if name != "smoothing"], "steps": 1, "limit": 1},
        {"tile": 384, "masks": "objects", "attack": "mislabel", "steps": 2, "limit": 1},
    ],
    ids=str,
)
def test_whole_runs(cards, detect, options):
    report = detect(**{"device": "1", "imgsz": SIDE, "limit": 2} | options)
    assert report["settings"]["device"] == "cuda:1"
    assert all(row["linf"] for row in report["results"])


def test_a_card_gives_the_images_that_the_processor_gives(pictures):
    options = {"attack": "mislabel", "steps": 12, "eps": 30 / 255, "precision": "float32", "imgsz": 160}
    expected = Attacker(demo.DETECTOR, **options)(pictures[0])
    with imitated_cards():
        assert (Attacker(demo.DETECTOR, device="1", **options)(pictures[0]) == expected).all()


@pytest.mark.parametrize("attack", [name for name in CLASSIFIER_ATTACKS if name not in CORRUPTIONS])
def test_classifier_attacks(cards, classify, attack):
    row = CLASSIFIER_ATTACKS[attack]
    report = classify(attack=attack, device="1", limit=2, **cheap(row), **({"eps": 0.3} if row.bounded else {}))
    assert report["linf"] or row.may_give_up


def test_ranks_take_the_cards_in_turn():
    with imitated_cards():
        cards = [[choose_device(name, rank).index for rank in range(3)] for name in (None, "0", "cuda:1")]
    assert cards == [[0, 1, 0], [0, 1, 0], [1, 0, 1]]


def test_predictions_are_made_without_tf32_or_autocast_and_the_switches_come_back(cards):
    def switches():
        return torch.backends.cudnn.conv.fp32_precision, torch.is_autocast_enabled("cuda")

    class Watched(BrightCells):
        def forward(self, images):
            seen.append(switches())
            return super().forward(images.cpu())

    seen = []
    attacker = Attacker(detattack.wrap_module(Watched(), ["a", "b"]), device="1")
    with torch.autocast("cuda"):
        assert len(attacker.predict(cells_picture((0, 0, 0))))
        assert (seen[-1], switches()) == (("ieee", False), ("tf32", True))
