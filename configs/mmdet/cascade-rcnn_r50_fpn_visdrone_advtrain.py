# Adversarial training. Validation reports clean metrics, and `adv/` ones beside them.
_base_ = "cascade-rcnn_r50_fpn_visdrone.py"

custom_imports = dict(imports=["detattack.hooks"])
custom_hooks = [
    dict(type="AdversarialTrainingHook", attack="untargeted", eps=2 / 255),
    dict(type="AttackHook", attack="untargeted", eps=1 / 255),
]
