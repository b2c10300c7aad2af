"""Our stand-ins for mmcv's compiled ops, and our patches of mmdet."""

import mmcv.ops
import pytest
import torch
import torch.nn.functional as F
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmdet.registry import MODELS

from detattack import InputError
from detattack.detection.adapters.mmdet import compat
from detattack.detection.adapters.mmdet.roi_pooling import pool


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_the_fast_pooling_is_roi_align(sampling_ratio):
    layer = {"type": "RoIAlign", "output_size": 7, "sampling_ratio": sampling_ratio}
    extractor = MODELS.build(
        {
            "type": "SingleRoIExtractor",
            "roi_layer": layer,
            "out_channels": 5,
            "featmap_strides": [4, 8],
            "finest_scale": 20,
        }
    )
    torch.manual_seed(0)
    features = [torch.randn(2, 5, 40 // i, 56 // i, requires_grad=True) for i in (1, 2)]
    corner = torch.rand(60, 2) * 150 - 10
    rois = torch.cat([torch.randint(2, (60, 1)), corner, corner + 1 + torch.rand(60, 2) ** 2 * 150], 1)
    pooled, order = pool(features)(extractor, rois)
    ours, theirs = pooled[order], extractor(features, rois)
    assert torch.allclose(ours, theirs, atol=1e-4)
    for got, expected in zip(*(torch.autograd.grad(result.square().sum(), features) for result in (ours, theirs))):
        assert torch.allclose(got, expected, atol=1e-3)


def test_compiled_ops_are_left_alone_and_missing_ones_are_named():
    boxes = torch.tensor([[0.0, 0, 4, 4, 0]])
    if compat.COMPILED:
        assert mmcv.ops.roi_align is not compat._roi_align
        assert mmcv.ops.deform_conv2d is not compat._deform_conv2d
    else:
        with pytest.raises(InputError, match="box_iou_rotated"):
            mmcv.ops.box_iou_rotated(boxes, boxes)


def test_a_deformable_convolution_reads_where_its_offsets_point():
    torch.manual_seed(0)
    features, weight = torch.randn(1, 4, 9, 11), torch.randn(6, 2, 3, 3)
    one_row_down = torch.tensor([1.0, 0.0]).repeat(9)[None, :, None, None].expand(1, 18, 7, 9).contiguous()
    expected = F.conv2d(F.pad(features[:, :, 1:], (0, 0, 0, 1)), weight, groups=2)
    assert torch.allclose(mmcv.ops.deform_conv2d(features, one_row_down, weight, 1, 0, 1, 2), expected, atol=1e-5)
    half = torch.full((1, 9, 7, 9), 0.5)
    modulated = mmcv.ops.modulated_deform_conv2d(features, one_row_down, half, weight, None, 1, 0, 1, 2)
    assert torch.allclose(modulated, expected / 2, atol=1e-5)


@pytest.mark.skipif(not compat.COMPILED, reason="needs a compiled mmcv to compare with")
@pytest.mark.parametrize("maps", [(5, 6), (9, 11)], ids=["as the output", "larger, as DyHead's"])
def test_the_stand_ins_equal_the_compiled_convolutions(maps):
    torch.manual_seed(0)
    features, weight, bias = torch.randn(2, 4, 9, 11, requires_grad=True), torch.randn(6, 2, 3, 3), torch.randn(6)
    offset, mask = 3 * torch.randn(2, 36, *maps), torch.rand(2, 18, *maps)
    calls = {"modulated_deform_conv2d": (features, offset, mask, weight, bias, 2, 1, 1, 2, 2)}
    if maps == (5, 6):
        calls["deform_conv2d"] = (features, offset, weight, 2, 1, 1, 2, 2)
    for name, arguments in calls.items():
        ours, theirs = getattr(compat, f"_{name}")(*arguments), getattr(mmcv.ops, name)(*arguments)
        assert torch.allclose(ours, theirs, atol=1e-4)
        gradients = [torch.autograd.grad(result.square().sum(), features)[0] for result in (ours, theirs)]
        assert torch.allclose(*gradients, atol=1e-3)


def test_the_focal_loss_for_a_gpu_is_mmdets_own():
    logits, labels = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 3, 2, 3, 1])
    expected = py_sigmoid_focal_loss(logits, F.one_hot(labels)[:, :3], gamma=1.5, alpha=0.3, reduction="none")
    assert torch.allclose(compat._sigmoid_focal_loss(logits, labels, 1.5, 0.3, None, "none"), expected, atol=1e-6)
