"""The parts of hardening, against values worked out by hand."""

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from detattack import InputError
from detattack.core.boxes import Detections
from detattack.data import demo
from detattack.data.annotations import REGION, DetectionSet, Row, Truth
from detattack.data.images import Item
from detattack.detection.adapters import load_detector
from detattack.hardening.examples import Examples
from detattack.hardening.images import choose_images
from detattack.hardening.optimiser import keep_statistics, optimiser_for, set_rate
from detattack.hardening.teacher import Teacher
from detattack.options import Options
from detattack.reports.findings import why_no_gain
from detattack.resolving import hardening_settings
from detattack.runs.ranks import Ranks

CPU = torch.device("cpu")


def views_of(tmp_path, side):
    """Of a black picture with a red square that is labelled, and a green one in an ignored region."""
    picture = np.zeros((384, 640, 3), np.uint8)
    picture[100 : 100 + side, 240 : 240 + side, 0] = picture[20:80, 300:400, 1] = 200
    cv2.imwrite(str(tmp_path / "a.png"), picture[..., ::-1])
    truth = Truth.of([Row(240, 100, side, side, 1), Row(296, 16, 108, 68, REGION)], "")
    data = DetectionSet([Item("a", tmp_path / "a.png", (384, 640), "")], ["a"], demo.CLASSES, [0, 1, 2], [truth])
    return Examples(data, {0: Detections(truth.boxes, [1], [1])}, load_detector(demo.DETECTOR, CPU), seed=0)


def test_a_label_follows_its_object_into_every_view_and_an_ignored_region_is_painted_out(tmp_path):
    examples = views_of(tmp_path, 60)
    views = [examples[epoch, 0] for epoch in range(24)]
    assert examples.size == (192, 192) and len(examples) == 2  # of an input of 192 by 320
    for view in views:
        red, green, blue = view.picture.astype(int).transpose(2, 0, 1)
        assert not (green - blue > 60).any()
        for box in view.objects.boxes:
            rows, columns = np.nonzero(red - blue > 100)
            assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.1)
    assert len({view.objects.boxes.tobytes() for view in views if len(view.objects)}) > 16
    assert np.array_equal(examples[3, 0].picture, views[3].picture)


def test_a_large_object_gets_whole_views(tmp_path):
    assert views_of(tmp_path, 280).size == (192, 320)


def test_ranks_share_an_epochs_views_and_each_epoch_has_its_own(tmp_path):
    def seen(ranks, epoch):
        loader = examples.loader(1, ranks, list)
        loader.sampler.set_epoch(epoch)
        return {view.picture.tobytes() for (view,) in loader}

    examples = views_of(tmp_path, 60)
    assert seen(Ranks(0, 2), 5) ^ seen(Ranks(1, 2), 5) == seen(Ranks(), 5) != seen(Ranks(), 6)


def test_the_penalty_is_the_relative_squared_error_in_proportion_to_the_loss():
    teacher, seen = Teacher(lambda clean: [clean, 10 * clean], 4), torch.tensor([2.0, 3.0], requires_grad=True)
    teacher.look_at(torch.tensor([1.0, 3.0]))  # whose variance is 2
    teacher.watch([seen, torch.tensor([10.0, 30.0])])
    penalty = teacher.penalty(seen.sum())
    penalty.backward()
    assert penalty.item() == pytest.approx(4 * 5 * (0.5 / 2 + 0) / 2)
    assert seen.grad.tolist() == pytest.approx([5, 0])  # and none by way of the loss


def test_the_first_layers_learn_faster_and_statistics_stay():
    network = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(20)), nn.BatchNorm2d(1))
    keep_statistics(network)
    optimiser = optimiser_for(network.train())
    (1e6 * network(torch.ones(2, 1, 2, 2)).sum()).backward()
    assert network[-1].running_mean == 0
    set_rate(optimiser, 0.1, step=9, progress=0.25)
    assert [(len(group["params"]), group["lr"]) for group in optimiser.param_groups] == [
        (14, pytest.approx(8 * 0.1 * 0.5 * 0.75)),
        (28, pytest.approx(0.1 * 0.5 * 0.75)),
    ]
    assert torch.cat([weight.grad.flatten() for weight in network.parameters()]).norm() == pytest.approx(1)


def shared_out(data, **options):
    images = choose_images(
        hardening_settings(Options.of("harden", {"model": demo.DETECTOR, "data": data, **options})), CPU
    )
    trained = {images.training.items[i].digest for i in images.objects}
    audited = {item.digest for item in images.val.with_data(images.audited).items}
    return trained, {images.val.items[i].digest for i in images.checked}, audited, images.notes


def test_no_image_is_both_trained_and_scored_on(scenes, tmp_path):
    trained, checked, audited, notes = shared_out(scenes, val=demo.write_scenes(tmp_path / "a", 5, 1), val_sample=1)
    assert (len(trained), len(checked), len(audited), notes) == (6, 2, 1, [])
    assert len(trained | checked | audited) == 9
    # The first six of these eight are the training images themselves.
    trained, checked, audited, notes = shared_out(scenes, val=demo.write_scenes(tmp_path / "b", 8), val_sample=1)
    assert not trained & (checked | audited) and (len(checked), len(trained | checked | audited)) == (2, 8)
    trained, checked, audited, notes = shared_out(scenes)
    assert (len(trained), len(checked)) == (5, 1) and checked == audited and not trained & checked
    assert "set aside" in notes[0] and "also chose the epoch" in notes[1]


def test_the_training_split_is_train_where_the_data_states_one(tmp_path):
    for split, count in (("train", 3), ("val", 2)):
        demo.write_scenes(tmp_path / split, count, seed=count).unlink()
    (tmp_path / "data.yaml").write_text("train: train/images\nval: val/images\nnames: [car, truck, bus]")
    assert [len(part) for part in shared_out(tmp_path / "data.yaml")[:3]] == [3, 2, 2]
    with pytest.raises(InputError, match="--val-split chooses"):
        shared_out(tmp_path / "data.yaml", val_split="test")


def audit_of(attacked, interval, difference, warnings=()):
    def model(ap50, interval):
        rows = [{"eps": 1 / 255, "ap50": 0.9, "interval": None}, {"eps": 2 / 255, "ap50": ap50, "interval": interval}]
        return {
            "linf": [*rows, {"eps": 4 / 255, "ap50": 0, "interval": None}],
            "no_gradient": False,
            "warnings": warnings,
        }

    return {"models": [model(0.1, [0.05, 0.15]), model(attacked, interval)], "comparisons": [{"interval": difference}]}


@pytest.mark.parametrize(
    ("audit", "reason"),
    [
        (audit_of(0.3, [0.2, 0.4], None), None),
        (audit_of(0.2, [0.1, 0.3], [1, 5]), None),
        (audit_of(0.2, [0.1, 0.3], [-1, 5]), "could be chance"),
        (audit_of(0.01, [0, 0.02], [10, 20]), "no better"),  # a ruined model has little to lose, and breaks late
        (audit_of(0.3, [0.2, 0.4], [1, 5], ["noise does as well"]), "may not have worked"),
    ],
)
def test_a_gain_must_be_beyond_chance_and_no_masked_gradient(audit, reason):
    found = why_no_gain(audit, 3 / 255)
    assert reason in found if reason else found is None
