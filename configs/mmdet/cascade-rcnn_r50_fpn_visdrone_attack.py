# Test under the vanishing attack.
_base_ = "cascade-rcnn_r50_fpn_visdrone.py"

custom_imports = dict(imports=["detattack.hooks"])
custom_hooks = [dict(type="AttackHook", attack="vanishing", eps=8 / 255)]
