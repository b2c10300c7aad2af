"""The adapters, under the real `maite` package."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detattack import Attacker, InputError, wrap_module
from detattack.data import demo
from detattack.maite import AttackAugmentation, wrap_model
from tests.conftest import change
from tests.toys import BrightCells, cells_picture

protocols = pytest.importorskip("maite.protocols.object_detection")
CELLS = wrap_module(BrightCells(), ["a", "b"])
PICTURES = [cells_picture((0, 1, 0), (1, 2, 1)), cells_picture((2, 0, 1), size=(48, 32)), cells_picture((1, 3, 0))]


class Model:
    """A detector behind MAITE's protocol, which insists on its `dtype`."""

    def __init__(self, detector, dtype="uint8", every_class=False):
        self.attacker, self.dtype, self.every_class = Attacker(detector), dtype, every_class
        self.metadata = {"id": "model", "index2label": dict(enumerate(self.attacker.names))}

    def __call__(self, images):
        assert all(np.asarray(image).dtype == self.dtype for image in images)
        return [self.target(found) for found in self.attacker.detect([torch.as_tensor(image) for image in images])]

    def target(self, found):
        spread = np.eye(len(self.attacker.names))[found.labels] * found.scores[:, None]
        return SimpleNamespace(
            boxes=found.boxes, labels=found.labels, scores=spread if self.every_class else found.scores
        )


class Dataset:
    def __init__(self, images):
        nothing = SimpleNamespace(boxes=np.zeros((0, 4)), labels=np.zeros(0, int), scores=np.zeros(0))
        self.data, self.metadata = [(image, nothing, {"id": i}) for i, image in enumerate(images)], {"id": "cells"}

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Count:
    def __init__(self):
        self.metadata, self.count = {"id": "count"}, 0

    def reset(self):
        self.count = 0

    def update(self, predictions, targets, metadata):
        self.count += sum(int((found.scores > 0.5).sum()) for found in predictions)

    def compute(self):
        return {"detections": self.count}


@pytest.mark.parametrize(
    ("dtype", "form"), [("uint8", np.asarray), ("float32", lambda image: torch.from_numpy(image) / 255)]
)
def test_an_evaluation_under_maites_own_checks_loses_its_detections(dtype, form):
    from maite.spotcheck import spotcheck
    from maite.tasks import evaluate

    checked = spotcheck(evaluate, ai_problem="object_detection")
    dataset = Dataset([form(picture.transpose(2, 0, 1)) for picture in PICTURES])
    augmentation = AttackAugmentation(Attacker(CELLS, attack="vanishing", eps=8 / 255))
    assert isinstance(augmentation, protocols.Augmentation)
    assert "vanishing" in augmentation.metadata["id"]
    usual = {"model": Model(CELLS, dtype), "dataset": dataset, "metric": Count(), "batch_size": 3}
    assert checked(**usual)[0] == {"detections": 4}
    figures, _, ((images, _, _),) = checked(**usual, augmentation=augmentation, return_augmented_data=True)
    assert figures == {"detections": 0}
    for image, (clean, _, _) in zip(images, dataset.data, strict=True):
        assert (type(image), image.dtype, image.shape) == (type(clean), clean.dtype, clean.shape)


def test_the_id_seeds_the_attack_and_the_rest_passes_through():
    attacker, image = Attacker(CELLS, attack="noise"), PICTURES[0].transpose(2, 0, 1)
    targets, metadata = [object()] * 3, [{"id": 7, "hour": 3}, {"id": "x"}, {"id": np.int64(7)}]
    (first, second, third), same_targets, same_metadata = AttackAugmentation(attacker)(([image] * 3, targets, metadata))
    assert same_targets is targets and same_metadata is metadata
    assert np.array_equal(first, third) and not np.array_equal(first, second)
    assert np.array_equal(second.transpose(1, 2, 0), attacker(PICTURES[0], names="x"))
    assert change(image, first).max() == 8


@pytest.mark.parametrize(
    ("image", "metadata", "cause"),
    [
        (PICTURES[0], {"id": "a"}, "datum a has the shape .* move the channels to the front"),
        (PICTURES[0].transpose(2, 0, 1) * 1.0, {"id": 0}, "divide by 255"),
        (PICTURES[0].transpose(2, 0, 1), {}, "needs metadata with an `id`"),
    ],
)
def test_a_wrong_batch_is_refused(image, metadata, cause):
    with pytest.raises(InputError, match=cause):
        AttackAugmentation(Attacker(CELLS))(([image], [None], [metadata]))


@pytest.mark.parametrize(("dtype", "every_class"), [("uint8", False), ("float32", True)])
def test_a_maite_model_predicts_as_itself(dtype, every_class):
    wrapped = Attacker(wrap_model(Model(CELLS, dtype, every_class), dtype))
    assert wrapped.names == ["a", "b"]
    assert wrapped.predict(PICTURES[0]) == pytest.approx(Attacker(CELLS).predict(PICTURES[0]))
    assert len(wrapped.predict(PICTURES[0] * 0)) == 0


def test_a_maite_model_is_a_victim(detect):
    victims = [demo.DETECTOR, wrap_model(Model(demo.DETECTOR), "uint8")]
    own, wrapped = detect(victim=victims, limit=1, steps=2).rows()
    assert wrapped["adversarial_ap50"] == pytest.approx(own["adversarial_ap50"])
    assert wrapped["adversarial_ap50"] < wrapped["clean_ap50"]


def test_what_maite_leaves_open_has_to_be_given():
    with pytest.raises(InputError, match="index2label"):
        wrap_model(SimpleNamespace(metadata={"id": "m"}), "uint8")
    with pytest.raises(InputError, match="float32"):
        wrap_model(Model(CELLS), "int64")
