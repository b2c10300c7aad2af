"""mmdet's adapters and the two-stage baselines on an imitated GPU."""

import pytest

import detattack
from tests.devices.imitation import waits_of_a_step
from tests.mmdet.conftest import NOISE, RETINANET, live, noise_set

FASTER_RCNN = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"


@pytest.mark.parametrize(
    ("name", "most"),
    [("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco", 0), (RETINANET, 2), ("detr/detr_r50_8xb2-150e_coco", 0)],
)
def test_a_step_waits_only_in_mmdets_own_decoding(cards, name, most):
    waits = waits_of_a_step(cards, live(name), NOISE)
    assert len(waits) <= most
    assert all("/mmdet/models/" in place for place in waits)


def test_every_attack_on_a_two_stage_detector(cards, tmp_path):
    report = detattack.attack_detector(
        live(FASTER_RCNN),
        noise_set(tmp_path).with_suffix(".png"),
        attack="untargeted,vanishing,mislabel,osfd,tog-untargeted,dag,rap,poa,uea",
        fit_data=noise_set(tmp_path / "other", NOISE[::-1]).with_suffix(".png"),
        steps=2,
        conf=0.01,
        device="1",
        out=tmp_path / "run",
        quiet=True,
    )
    assert all(row["linf"] for row in report["results"])
