"""What makes a classifier's gradient fast must change no prediction and no decision."""

from collections import Counter

import pytest
import torch
from torch import nn

from detattack import Classifier, Preprocessing
from detattack.core.modules import probe_image
from tests.conftest import saved_images


def test_bfloat16_gives_the_gradient_and_leaves_the_logits(networks):
    exact, reduced = Classifier(networks[0]), Classifier(networks[0])
    exact.prepare(1, 32, 32, "float32")
    reduced.prepare(1, 32, 32, "bfloat16")
    images = probe_image(1, 32, 32, torch.device("cpu")).requires_grad_()
    assert torch.equal(reduced(images), exact(images))
    assert torch.equal(exact.fast_logits(images), exact(images))
    rough = reduced.fast_logits(images)
    assert rough.dtype == torch.float32
    assert torch.equal(rough, rough.bfloat16().float())
    found, expected = (torch.autograd.grad(logits[0, 0], images)[0].flatten() for logits in (rough, exact(images)))
    assert 0.95 < torch.cosine_similarity(found, expected, 0) < 1


def test_float32_is_kept_where_bfloat16_would_lose_the_differences_between_logits(networks):
    common = nn.Linear(3, 3, bias=False)
    common.weight.data = torch.eye(3) + 1000
    model = Classifier(nn.Sequential(networks[0], common))
    model.prepare(1, 32, 32, "bfloat16")
    images = probe_image(1, 32, 32, torch.device("cpu"))
    assert torch.equal(model.fast_logits(images), model(images))


@pytest.mark.parametrize("attack", ["sigma-zero", "de-jsma", "deepfool", "sparsefool", "cw", "interference"])
def test_attacks_that_stop_on_success_do_not_depend_on_the_precision(classify, tmp_path, attack):
    settings = {"attack": attack, "limit": 2} | ({"steps": 10} if attack in ("sigma-zero", "cw") else {})
    for precision in ("float32", "bfloat16"):
        classify(precision=precision, out=tmp_path / precision, **settings)
    assert saved_images(tmp_path / "float32/images") == saved_images(tmp_path / "bfloat16/images")


def test_the_precision_reaches_the_gradient_and_not_the_predictions(classify, tmp_path):
    exact, reduced = (classify(precision=name, eps=0.1, out=tmp_path / name) for name in ("float32", "bfloat16"))
    assert saved_images(tmp_path / "float32/images") != saved_images(tmp_path / "bfloat16/images")
    assert exact["clean"] == reduced["clean"]
    assert exact["asr"] == reduced["asr"] == 1


def test_a_step_never_waits_for_a_card(cards, classify, networks, tmp_path):
    model, counts = Classifier(networks[0], preprocessing=Preprocessing(mean=[0.0], std=[1.0])), []
    for steps in (3, 5):
        cards.waits.clear()
        classify(
            model=model,
            attack="pgd,tbaa,transfer,sigma-zero",
            steps=steps,
            device="1",
            limit=2,
            out=tmp_path / str(steps),
        )
        counts.append(Counter(cards.waits))
    assert not counts[1] - counts[0]


def test_logits_are_float32_under_a_callers_autocast(networks):
    model, images = Classifier(networks[0]), probe_image(1, 32, 32, torch.device("cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        found = model(images)
    assert torch.equal(found, model(images))
