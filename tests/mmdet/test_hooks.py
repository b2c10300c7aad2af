import copy
import json
import os
import subprocess
import sys

import pytest
import torch

from detattack import InputError
from detattack.core.pixels import to_tensor
from detattack.data import demo, visdrone
from detattack.hooks import AdversarialTrainingHook
from detattack.in_loop import LoopAttack
from tests.conftest import ROOT, TWO_RANKS
from tests.mmdet.conftest import BOXES, LOAD, PACK, RESIZE, as_json, stock_config, use_data

# isort: split
import mmcv
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

PAD = {"type": "Pad", "size": (320, 256), "pad_val": {"img": (114, 114, 114)}}


@pytest.fixture
def toy(scenes, tmp_path):
    """A small untrained RetinaNet on four scenes."""

    def make(pipeline, *hooks):
        narrow = {"neck.out_channels": 16, "bbox_head.in_channels": 16, "bbox_head.feat_channels": 16}
        config = stock_config(tmp_path, "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", **narrow)
        config.train_dataloader = use_data(
            config, as_json(scenes, tmp_path, 4), demo.CLASSES, pipeline, tmp_path / "work"
        )
        config.train_cfg.update(max_epochs=1, val_interval=1)
        config.update(custom_hooks=list(hooks), randomness={"seed": 0})
        return config

    return make


@pytest.fixture
def attacks(monkeypatch):
    """Each batch that a hook attacks: its clean and attacked grey levels, and its objects."""
    seen, attack = [], LoopAttack.__call__

    def watched(self, detector, pictures, objects, *rest):
        result = attack(self, detector, pictures, objects, *rest)
        seen.append((*(to_tensor(each) * 255 for each in (pictures, result[0])), objects))
        return result

    monkeypatch.setattr(LoopAttack, "__call__", watched)
    return seen


@pytest.mark.parametrize("pipeline", [[LOAD, RESIZE, PAD, BOXES, PACK], [LOAD, BOXES, RESIZE, PAD, PACK]])
def test_ground_truth_is_scaled_once_and_padding_is_spared(toy, attacks, tmp_path, pipeline):
    runner, shown = (
        Runner.from_cfg(
            toy(pipeline, {"type": "AttackHook", "attack": "tog-untargeted", "ground_truth": True, "steps": 4})
        ),
        [],
    )
    watcher = Hook()
    watcher.before_test_iter = lambda runner, batch_idx, data_batch: shown.append(data_batch["inputs"][0].clone())
    runner.register_hook(watcher, "LOW")
    metrics = runner.test()
    clean, attacked, objects = attacks[0]
    x, y, width, height = json.loads((tmp_path / "val.json").read_text())["annotations"][0]["bbox"]
    assert objects[0].boxes[0].tolist() == pytest.approx([x / 2, y / 2, (x + width) / 2, (y + height) / 2], abs=0.01)
    assert torch.equal(shown[0].flip(0), attacked[0].round().byte())
    assert (attacked - clean)[:, :, :192].abs().max().round() == 8
    assert (shown[0][:, 192:] == 114).all()
    assert metrics["coco/bbox_mAP_50"] == metrics["clean/coco/bbox_mAP_50"] == 0  # no detections, and still a figure


def test_training_sees_only_the_training_step_and_resumes(toy, attacks):
    class Checked(AdversarialTrainingHook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            state, clean = copy.deepcopy(runner.model.state_dict()), [image.int() for image in data_batch["inputs"]]
            super().before_train_iter(runner, batch_idx, data_batch)
            assert [(after - before).abs().max() for before, after in zip(clean, data_batch["inputs"])] == [0, 2]
            assert all(torch.equal(value, state[name]) for name, value in runner.model.state_dict().items())
            assert all(
                weight.requires_grad and (weight.grad is None or not weight.grad.any())
                for weight in runner.model.parameters()
            )
            assert runner.model.backbone.training

    config = toy([LOAD, BOXES, RESIZE, PACK], {"type": "AttackHook", "attack": "vanishing", "steps": 1})
    config.default_hooks.checkpoint.update(save_best="auto")
    runner = Runner.from_cfg(config)
    runner.register_hook(Checked())
    runner.train()
    assert len(attacks) == 4
    assert {"val/coco/bbox_mAP", "val/adv/coco/bbox_mAP"} <= set(runner.message_hub.log_scalars)
    assert next(hook for hook in runner.hooks if hasattr(hook, "key_indicators")).key_indicators == ["coco/bbox_mAP"]
    config.update(resume=True, custom_hooks=[])
    config.train_cfg.max_epochs = 2
    resumed = Runner.from_cfg(config)
    resumed.train()
    assert len(resumed.message_hub.get_scalar("train/loss").data[0]) == resumed.iter == 4


def test_a_checkpoint_that_did_not_load_stops_the_test(toy, tmp_path):
    torch.save({"state_dict": {"other.weight": torch.zeros(1)}}, tmp_path / "wrong.pth")
    config = toy([LOAD, RESIZE, PACK], {"type": "AttackHook"})
    config.load_from = str(tmp_path / "wrong.pth")
    with pytest.raises(InputError, match="does not fit the config"):
        Runner.from_cfg(config).test()


@pytest.fixture
def real(shared, cascade, tmp_path):
    config = Config.fromfile(cascade["config"])
    annotations = as_json(shared / "data/visdrone/val", tmp_path, 3)
    config.train_dataloader = use_data(config, annotations, visdrone.CLASSES, config.test_pipeline, tmp_path / "work")
    config.update(
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0}},
        load_from=str(cascade["model"]),
        custom_imports={"imports": ["detattack.hooks"]},
        custom_hooks=[{"type": "AttackHook", "attack": "vanishing", "eps": 8 / 255, "steps": 6}],
    )
    return config


TWO_CPU_RANKS = """
import json, sys, torch.distributed, detattack.hooks
from mmengine import Config
from mmengine.runner import Runner

torch.distributed.init_process_group("gloo")  # mmengine would ask for a GPU
runner = Runner.from_cfg(Config.fromfile(sys.argv[1]))
runner.train()
with open(f"metrics-{runner.rank}.json", "w") as file:
    json.dump(runner.test(), file)
"""


def test_the_fall_in_a_real_runner_on_one_rank_and_on_two(real, tmp_path):
    metrics = Runner.from_cfg(real).test()
    assert metrics["coco/bbox_mAP_50"] < 0.05 * metrics["clean/coco/bbox_mAP_50"]
    assert metrics["adv/asr"] >= 0.95
    real.update(launcher="pytorch", model_wrapper_cfg={"type": "MMDistributedDataParallel", "device_ids": None})
    real.train_cfg.val_begin = real.train_cfg.val_interval = 2
    real.custom_hooks.append({"type": "AdversarialTrainingHook", "steps": 1})
    real.dump(tmp_path / "config.py")
    (tmp_path / "ranks.py").write_text(TWO_CPU_RANKS)
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *TWO_RANKS, "ranks.py", "config.py"], cwd=tmp_path, env=no_gpu, check=True)
    for rank in range(2):
        sharded = json.loads((tmp_path / f"metrics-{rank}.json").read_text())
        assert sharded["clean/coco/bbox_mAP_50"] == pytest.approx(metrics["clean/coco/bbox_mAP_50"], abs=0.005)
        assert sharded["adv/asr"] >= 0.95


def test_the_stock_test_script_runs_the_hook(toy, tmp_path):
    """mmdet's own on a compiled mmcv, and our wrapper of it on mmcv-lite."""
    config = toy([LOAD, RESIZE, BOXES, PACK], {"type": "AttackHook", "steps": 1})
    torch.save({"state_dict": Runner.from_cfg(config).model.state_dict()}, tmp_path / "a.pth")
    config.update(log_level="INFO", custom_imports={"imports": ["detattack.hooks"]})
    config.dump(tmp_path / "config.py")
    stock = f"{sys.modules['mmdet'].__path__[0]}/.mim/tools/test.py"
    script = stock if hasattr(getattr(mmcv, "_ext", None), "__file__") else ROOT / "tools/test_mmdet.py"
    output = subprocess.run(
        [sys.executable, script, "config.py", "a.pth"], cwd=tmp_path, check=True, capture_output=True
    )
    assert b"clean/coco/bbox_mAP_50" in output.stdout


def test_validation_during_training_keeps_its_clean_metrics(real):
    runner = Runner.from_cfg(real)
    runner.train()
    clean, attacked = (runner.message_hub.get_scalar(f"val/{key}coco/bbox_mAP_50").current() for key in ("", "adv/"))
    assert attacked < 0.05 < clean
