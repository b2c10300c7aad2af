# Cascade R-CNN R50-FPN for VisDrone2019-DET. Make the two JSON files with `detattack visdrone-to-coco`.
_base_ = "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"

data_root = "data/visdrone/"
metainfo = dict(
    classes=("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
)

model = dict(
    rpn_head=dict(anchor_generator=dict(scales=[4])),  # half COCO's size: most objects are under 32 px
    roi_head=dict(bbox_head=[dict(head, num_classes=10) for head in _base_.model.roi_head.bbox_head]),
    test_cfg=dict(rcnn=dict(score_thr=0.001, max_per_img=500)),
)

dataset = dict(data_root=data_root, metainfo=metainfo, data_prefix=dict(img=""))
train_dataloader = dict(dataset=dict(dataset, ann_file="train.json"))
val_dataloader = dict(dataset=dict(dataset, ann_file="val.json"))
test_dataloader = val_dataloader
# CocoMetric's mAP counts at most 100 detections of a class. The command scores all 500.
val_evaluator = dict(ann_file=data_root + "val.json")
test_evaluator = val_evaluator
