"""What the attacks spend their passes on, with a model whose every output can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import detattack
from detattack import Attacker, Candidates, Detections
from detattack.core.boxes import Objects
from detattack.core.pixels import to_tensor
from detattack.data import demo
from detattack.detection.canvas import SampledCanvas
from detattack.detection.holding import Holding
from tests.toys import BrightCells, cells_picture

CPU = torch.device("cpu")


class Counted(BrightCells):
    """Notes the size of each batch that it is given, with and without gradients."""

    calls = None

    def forward(self, images):
        if Counted.calls is not None:
            Counted.calls.append((len(images), images.requires_grad))
        return super().forward(images)


def passes(monkeypatch, pictures, **options):
    attacker = Attacker(detattack.wrap_module(Counted(), ["a", "b"]), **options)
    monkeypatch.setattr(Counted, "calls", calls := [])
    attacked = attacker(pictures)
    monkeypatch.setattr(Counted, "calls", None)
    return calls, attacked, attacker


def test_untargeted_takes_its_objects_from_its_first_pass(monkeypatch):
    calls, (attacked,), _ = passes(monkeypatch, [picture := cells_picture((0, 1, 0))], steps=2)
    assert calls == [(1, True), (1, True)]
    assert attacked[0, 16, 0] == picture[0, 16, 0] - 8


def test_behind_a_transform_the_objects_come_from_a_prediction(monkeypatch):
    calls, *_ = passes(monkeypatch, [cells_picture((0, 1, 0))], attack="untargeted+jitter", steps=1)
    assert calls == [(1, True), (1, False)]


def test_mislabel_spends_its_steps_on_the_images_that_are_not_done(monkeypatch):
    """In the first picture the other channel can rise to 136, above the threshold's 120.5. In the second it cannot."""
    easy, hopeless = cells_picture((0, 1, 0)), cells_picture((0, 1, 0))
    easy[:16, 16:32, 1] = 120
    calls, attacked, attacker = passes(monkeypatch, [easy, hopeless], attack="mislabel", target="b", eps=16 / 255)
    assert [length for length, has_gradient in calls if has_gradient] == [2, 2, *[1] * 19]  # and then 20 without a gain
    assert attacker.detect(attacked[0]).confident(0.25).labels.tolist() == [1]
    assert attacked[1][0, 16].tolist() == [133 - 16, 100 + 16, 100]


def test_holding_counts_missed_objects_and_fabricated_boxes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [20, 0, 30, 9], [40, 0, 50, 10], [60, 0, 70, 10]])
    logits = torch.tensor([[[-9.0, 3], [-9, 1], [2, -9], [1, -9], [-4, -9]]], requires_grad=True)
    objects = Objects.padded([Objects(boxes[:2], torch.ones(2), torch.ones(2).long())])
    held = Holding()(Candidates(logits, lambda: boxes[None]), objects, threshold=0)
    assert (held.missed.item(), held.fabricated.item()) == (1, 1)  # the second is outscored, and the fourth is astray
    pressed = torch.autograd.grad(held.strays, logits)[0][0].amax(1)
    assert pressed.tolist() == pytest.approx([0, 0, 0, 0.953, 0], abs=0.03)  # sigmoid(2 × (1 + 0.5))


def test_padding_keeps_outlines_and_marks_what_is_absent():
    turned = Detections([[0, 0, 4, 2]], [0.5], [3], [[2, 1, 4, 2, 0]])
    padded = Objects.padded([Objects.as_fractions(each, (1, 1), CPU) for each in (Detections.of([]), turned)])
    assert padded.present.tolist() == [[False, False], [True, False]]
    assert padded.oriented[1, 0].tolist() == [2, 1, 4, 2, 0]


@pytest.mark.parametrize("size", [(9, 10), (8, 15)])
def test_the_way_back_from_the_networks_grid_is_the_one_of_least_norm(size):
    canvas, change = SampledCanvas([np.zeros((*size, 3), np.uint8)], (3, 4), CPU), torch.rand(1, 3, 3, 4)
    reduction = torch.autograd.functional.jacobian(canvas.shown, canvas.clean).reshape(change.numel(), -1)
    lifted = canvas.lifted(change)
    assert torch.allclose(lifted.flatten(), torch.linalg.pinv(reduction) @ change.flatten(), atol=1e-5)
    assert lifted.norm() == pytest.approx((change / canvas.gains).norm())


def test_an_rms_attack_at_the_networks_size_matches_one_on_the_pixels(pictures):
    """A transform that does nothing sends the same search over the pixels that the reduction reads."""
    large = np.ascontiguousarray(pictures[0][:, :600])
    options = {"norm": "rms", "eps": 1 / 255, "imgsz": 256, "steps": 2, "precision": "float32", "attack": "vanishing"}
    reduced, sampled = (Attacker(demo.DETECTOR, **options) for _ in range(2))
    object.__setattr__(sampled._plan, "attack", replace(sampled._plan.attack, recipe=sampled._plan.recipe.then(_same)))
    first, second = ((to_tensor([each(large)]) - to_tensor([large])).flatten() for each in (reduced, sampled))
    assert first.square().mean().sqrt() == pytest.approx(1 / 255, rel=0.01)
    assert torch.cosine_similarity(first, second, 0) > 0.95


def _same(view):
    yield view
