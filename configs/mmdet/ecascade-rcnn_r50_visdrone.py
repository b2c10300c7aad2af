# ECascade-RCNN (Lin et al. 2021): a RECONSTRUCTION. No code or weights are public, so this follows the paper's
# outline (a trident FPN, attention, clustered anchors) and is not expected to give its figures.
_base_ = "cascade-rcnn_r50_fpn_visdrone.py"

custom_imports = dict(imports=["detattack.hooks"])
model = dict(
    neck=dict(type="TridentAttentionFPN", dilations=(1, 2, 3)),
    # k-means on the log sizes and log height/width ratios of the boxes in 156 training images, at 1333x800.
    rpn_head=dict(anchor_generator=dict(base_sizes=[6, 12, 22, 40, 82], scales=[1], ratios=[0.52, 1.04, 2.09])),
)
