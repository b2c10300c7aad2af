"""Which of mmdet's stock configs run: one for each family, with random weights and a tiny input.

Each is loaded, put through `check_detector`, and given one step of `untargeted` and of `tog-untargeted`.
Run it once on mmcv-lite and once on a compiled mmcv.
"""

import argparse
import copy
import time
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch

import detattack.hooks
from benchmarks.common import row
from detattack import Attacker, InputError
from detattack.core.attack import Capability
from detattack.detection.adapters.base import predictions
from detattack.detection.adapters.mmdet import configs
from detattack.detection.adapters.mmdet.compat import package_folder
from detattack.errors import first_line

# isort: split
from mmdet.utils import register_all_modules

FAMILIES = """
atss/atss_r50_fpn_1x_coco autoassign/autoassign_r50-caffe_fpn_1x_coco boxinst/boxinst_r50_fpn_ms-90k_coco
bytetrack/bytetrack_yolox_x_8xb4-80e_crowdhuman-mot20train_test-mot20test carafe/faster-rcnn_r50_fpn-carafe_1x_coco
cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco cascade_rpn/cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco
centernet/centernet_r18_8xb16-crop512-140e_coco centernet/centernet-update_r50-caffe_fpn_ms-1x_coco
centripetalnet/centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco
condinst/condinst_r50_fpn_ms-poly-90k_coco_instance conditional_detr/conditional-detr_r50_8xb2-50e_coco
convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco
crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman dab_detr/dab-detr_r50_8xb2-50e_coco
dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco dcn/faster-rcnn_r50_fpn_dpool_1x_coco
dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco ddod/ddod_r50_fpn_1x_coco ddq/ddq-detr-4scale_r50_8xb2-12e_coco
deformable_detr/deformable-detr_r50_16xb2-50e_coco deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco
detectors/detectors_cascade-rcnn_r50_1x_coco detr/detr_r50_8xb2-150e_coco dino/dino-4scale_r50_8xb2-12e_coco
double_heads/dh-faster-rcnn_r50_fpn_1x_coco dyhead/atss_r50_fpn_dyhead_1x_coco dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco
efficientnet/retinanet_effb3_fpn_8xb4-crop896-1x_coco empirical_attention/faster-rcnn_r50-attn1111_fpn_1x_coco
fast_rcnn/fast-rcnn_r50_fpn_1x_coco faster_rcnn/faster-rcnn_r50_fpn_1x_coco
faster_rcnn/faster-rcnn_r50-caffe-c4_ms-1x_coco fcos/fcos_r50-caffe_fpn_gn-head_1x_coco
foveabox/fovea_r50_fpn_4xb4-1x_coco fpg/retinanet_r50_fpg-chn128_crop640_50e_coco free_anchor/freeanchor_r50_fpn_1x_coco
fsaf/fsaf_r50_fpn_1x_coco gcnet/mask-rcnn_r50-gcb-r4-c3-c5_fpn_1x_coco gfl/gfl_r50_fpn_1x_coco
ghm/retinanet_r50_fpn_ghm-1x_coco glip/glip_atss_swin-t_a_fpn_dyhead_pretrain_obj365 gn/mask-rcnn_r50_fpn_gn-all_2x_coco
gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco grid_rcnn/grid-rcnn_r50_fpn_gn-head_1x_coco
groie/faste-rcnn_r50_fpn_groie_1x_coco grounding_dino/grounding_dino_r50_scratch_8xb2_1x_coco
guided_anchoring/ga-retinanet_r50_fpn_1x_coco hrnet/faster-rcnn_hrnetv2p-w18-1x_coco htc/htc_r50_fpn_1x_coco
lad/lad_r50-paa-r101_fpn_2xb8_coco_1x ld/ld_r18-gflv1-r101_fpn_1x_coco legacy_1.x/retinanet_r50_fpn_1x_coco_v1
libra_rcnn/libra-faster-rcnn_r50_fpn_1x_coco mask2former/mask2former_r50_8xb2-lsj-50e_coco
mask_rcnn/mask-rcnn_r50_fpn_1x_coco maskformer/maskformer_r50_ms-16xb1-75e_coco ms_rcnn/ms-rcnn_r50_fpn_1x_coco
nas_fcos/nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco
paa/paa_r50_fpn_1x_coco pafpn/faster-rcnn_r50_pafpn_1x_coco panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco
pisa/faster-rcnn_r50_fpn_pisa_1x_coco point_rend/point-rend_r50-caffe_fpn_ms-1x_coco pvt/retinanet_pvt-t_fpn_1x_coco
queryinst/queryinst_r50_fpn_1x_coco regnet/retinanet_regnetx-800MF_fpn_1x_coco
reppoints/reppoints-moment_r50_fpn_1x_coco res2net/faster-rcnn_res2net-101_fpn_2x_coco
resnest/faster-rcnn_s50_fpn_syncbn-backbone+head_ms-range-1x_coco retinanet/retinanet_r50_fpn_1x_coco
rpn/rpn_r50_fpn_1x_coco rtmdet/rtmdet_tiny_8xb32-300e_coco rtmdet/rtmdet-ins_tiny_8xb32-300e_coco
sabl/sabl-retinanet_r50_fpn_1x_coco sabl/sabl-cascade-rcnn_r50_fpn_1x_coco scnet/scnet_r50_fpn_1x_coco
seesaw_loss/mask-rcnn_r50_fpn_seesaw-loss_random-ms-2x_lvis-v1
soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco solo/solo_r50_fpn_1x_coco
solov2/solov2_r50_fpn_1x_coco sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco ssd/ssd300_coco
ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco swin/retinanet_swin-t-p4-w7_fpn_1x_coco
timm_example/retinanet_timm-efficientnet-b1_fpn_1x_coco tood/tood_r50_fpn_1x_coco
tridentnet/tridentnet_r50-caffe_1x_coco vfnet/vfnet_r50_fpn_1x_coco yolact/yolact_r50_1xb8-55e_coco
yolo/yolov3_mobilenetv2_8xb24-320-300e_coco yolof/yolof_r50-c5_8xb8-1x_coco yolox/yolox_nano_8xb8-300e_coco
"""
"""Folders that only change the data set or the training schedule are left out, and one tracker stands for all."""

CLASSES = ["a", "b", "c"]
SIDE = 128
_LARGER_SIDES = {"SSDVGG": 300, "DDODHead": 384}
"""By a part that takes no smaller input."""
_NARROWING = 8
_SMALLER = {
    **dict.fromkeys(("score_thr", "conf_thr"), 0),
    **dict.fromkeys(("nms_pre", "max_per_img", "num_queries", "num_proposals", "num", "topk_queries"), 20),
    **dict.fromkeys(("fc_out_channels", "feedforward_channels"), 32),
    "num_classes": len(CLASSES),
    "stacked_convs": 2,
}
"""Settings that only cost time, wherever they stand. Without thresholds an untrained model has detections."""
_WIDTHS = "in_channels", "out_channels", "feat_channels", "conv_out_channels", "point_feat_channels"
_FIXED_WIDTHS = "DIIHead", "SABLHead", "YOLACT", "SCNet", "CondInst", "BoxInst", "PointRend", "GenericRoI", "Pool"
"""Parts with further widths that would have to match the pyramid's."""
_PYRAMID_WIDTH, _NARROW_PYRAMID = 256, 64


def _narrow(model: Any) -> None:
    """Thin a ResNet and a plain pyramid, where nothing else depends on their widths."""
    backbone, neck = model.get("backbone", {}), model.get("neck")
    neck = neck[0] if isinstance(neck, list) else neck
    if (
        backbone.get("type") not in ("ResNet", "DetectoRS_ResNet")
        or not neck
        or "plugins" in backbone
        or neck.type == "RFP"
    ):
        return
    width = 64 // _NARROWING * (4 if backbone.get("norm_cfg", {}).get("type") == "GN" else 1)  # it has 32 groups
    backbone.update(base_channels=width, stem_channels=width)
    key = "in_channel" if "in_channel" in neck else "in_channels"
    neck[key] = (np.array(neck[key]) * width // 64).tolist()
    if neck is model.neck and neck.type == "FPN" and not any(name in str(model) for name in _FIXED_WIDTHS):
        for section in configs.sections([model[key] for key in ("rpn_head", "roi_head", "bbox_head") if key in model]):
            section.update({key: _NARROW_PYRAMID for key in _WIDTHS if section.get(key) == _PYRAMID_WIDTH})
        neck.out_channels = _NARROW_PYRAMID


def small_config(name: str) -> Any:
    """A stock config with three classes, few proposals and a tiny input, and as thin as it safely can be.

    Args:
        name: its path among mmdet's configs, without the suffix; or any config's file.
    """
    config = configs.read(configs.located(name if name.endswith(".py") else f"mmdet::{name}.py"))
    for section in configs.sections(config.model):
        section.update({key: value for key, value in _SMALLER.items() if key in section})
        if section.get("init_cfg") and "Pretrained" in str(section["init_cfg"]):
            section["init_cfg"] = None
        if isinstance(section.get("pretrained"), str):
            section["pretrained"] = None
        if section.get("type") == "DynamicConv":
            section["feat_channels"] = 4
        if "layer_cfg" in section:
            section["num_layers"] = 2
        if section.get("type") == "FeatureRelayHead":  # SCNet's, which reads the box head's last layer
            section["in_channels"] = _SMALLER["fc_out_channels"]
        if section.get("type") == "SparseRoIHead":
            section.update(num_stages=2, stage_loss_weights=[1, 1], bbox_head=section["bbox_head"][:2])
            section.update({"mask_head": section["mask_head"][:2]} if "mask_head" in section else {})
    _narrow(config.model.get("detector", config.model))
    side = max([SIDE, *(side for part, side in _LARGER_SIDES.items() if part in str(config.model))])
    for section in configs.sections(config.test_dataloader.dataset):
        section.update({key: (side, side) for key in ("scale", "size") if key in section})
    return config


@torch.no_grad()
def untrained(config: Any, picture: np.ndarray) -> Any:
    """A live model whose random weights let every branch count, as trained ones do.

    Args:
        config: a whole config.
        picture: on which the BatchNorm layers get their statistics.
    """
    torch.manual_seed(0)
    model = configs.build_model(copy.deepcopy(config)).eval()
    model.cfg, model.dataset_meta = config, {"classes": CLASSES}
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for name, weight in model.named_parameters():
        if "offset" in name and not weight.any():  # or a deformable convolution would be a plain one
            weight.normal_(0, 0.02 if weight.ndim > 1 else 0.5)
        elif name.endswith("init_proposal_bboxes.weight"):
            weight.uniform_(0.3, 0.7)
        elif name in ("level_embed", "neck.l2_norm.weight"):  # which are built from memory that is not initialised
            weight.uniform_(0.5, 1.5)
        elif name.startswith("roi_head") and "fc_reg" in name:  # a trained head gives every class much the same box
            weight.mul_(0.1)
        elif name.endswith("bias") and ("wh_head.2" in name or "rtm_reg" in name):  # sizes, which must be positive
            weight.fill_(4)

    def calibrate(norm: Any, inputs: tuple[torch.Tensor]) -> None:
        """One scale for all channels, and a shift into the linear part of the activation: or the network is chaotic."""
        values = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(values.mean(1) * (values.shape[1] > 1))  # one position has no spread round its mean
        norm.running_var.fill_((inputs[0].movedim(1, -1) - norm.running_mean).square().mean() + 1e-3)
        if norm.affine:
            norm.weight.fill_(0.3)
            norm.bias.fill_(0.5)

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    with suppress(Exception):  # a model that cannot predict here is left for the adapter to refuse
        model.test_step({key: [value] for key, value in configs.build_pipeline(config)(picture).items()})
    for hook in hooks:
        hook.remove()
    return model


def outcome(name: str) -> str:
    """What runs of one stock config.

    Args:
        name: its path among mmdet's configs, without the suffix.
    """
    picture = np.random.default_rng(0).integers(256, size=(SIDE * 3 // 4, SIDE, 3), dtype=np.uint8)
    config = small_config(name)
    detector = Attacker(untrained(config, picture), precision="float32").detector
    detattack.check_detector(detector, [picture])
    conf = float(predictions(detector, [picture])[0].scores[:5].min())
    has_loss = Capability.LOSSES in detector.capabilities
    for attack in ("untargeted", "tog-untargeted")[: 1 + has_loss]:
        Attacker(detector, attack=attack, steps=1, conf=conf)([picture])  # which refuses an attack without effect
    return "runs" if has_loss else "runs, without the native loss"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the configs whose paths start with one of these")
    words = tuple(parser.parse_args().words) or ""
    warnings.simplefilter("ignore")
    register_all_modules()
    for family in (name for name in FAMILIES.split() if name.startswith(words)):
        start = time.process_time()
        try:
            result = outcome(family)
        except InputError as error:
            result = f"refused: {error}"
        except Exception as error:
            result = f"FAILED: {type(error).__name__}: {first_line(error)}"
        row(family, result.replace(package_folder("mmdet"), "mmdet"), f"{time.process_time() - start:.1f} s")
