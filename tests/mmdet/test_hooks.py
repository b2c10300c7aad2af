import copy
import json
import os
import pickle
import subprocess
import sys
from importlib import resources
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detattack import Attacker, InputError
from detattack.cli import main
from detattack.core import filters
from detattack.core.pixels import to_levels, to_tensor
from detattack.data import demo, visdrone
from detattack.data.images import read_picture
from detattack.detection.adapters.mmdet import compat
from detattack.hooks import AdversarialTrainingHook
from detattack.in_loop import LoopAttack
from tests.conftest import ROOT, TWO_RANKS, change, saved_images
from tests.mmdet.conftest import BOXES, LOAD, PACK, RESIZE, RETINANET, as_json, live, use_data
from tests.mmdet.test_pipelines import NORMALISE

SMALL = RESIZE | {"scale": (160, 160)}
"""A quarter of a scene: 96 by 160 px."""
PAD = {"type": "Pad", "size": (160, 128), "pad_val": {"img": (114, 114, 114)}}
PLAIN = [LOAD, SMALL, BOXES, PACK]


@pytest.fixture(scope="module")
def retinanet(tmp_path_factory):
    model, path = live(RETINANET), tmp_path_factory.mktemp("weights") / "a.pth"
    torch.save({"state_dict": model.state_dict()}, path)
    return model.cfg, path


@pytest.fixture
def toy(retinanet, scenes, tmp_path):
    """The config of a small untrained RetinaNet on three scenes. It has detections with scores of about a half."""

    def make(pipeline, *hooks):
        config, annotations = copy.deepcopy(retinanet[0]), as_json(scenes, tmp_path, 3)
        config.train_dataloader = use_data(config, annotations, demo.CLASSES, pipeline, tmp_path / "work")
        config.train_cfg.update(max_epochs=1, val_interval=1)
        config.update(custom_hooks=list(hooks), randomness={"seed": 0}, load_from=str(retinanet[1]))
        config.custom_imports = {"imports": ["detattack.hooks"]}
        return config

    return make


def attack_hook(**options):
    return {"type": "AttackHook", "attack": "vanishing", "steps": 1, **options}


@pytest.fixture
def attacks(monkeypatch):
    """Each image that a hook attacks: its clean and attacked pictures, and its objects."""
    seen, attack = [], LoopAttack.__call__

    def watched(self, detector, pictures, objects, *rest):
        result = attack(self, detector, pictures, objects, *rest)
        seen.extend(zip(pictures, result[0], objects))
        return result

    monkeypatch.setattr(LoopAttack, "__call__", watched)
    return seen


def watched(runner, mode):
    """The inputs that the loop hands to the model, after our hooks."""
    shown, watcher = [], Hook()
    setattr(watcher, f"before_{mode}_iter", lambda runner, batch_idx, data_batch: shown.extend(data_batch["inputs"]))
    runner.register_hook(watcher, "LOWEST")
    return shown


@pytest.mark.parametrize(
    ("pipeline", "window"),
    [
        ([LOAD, SMALL, PAD, BOXES, PACK], (0, 0, 96, 160)),
        ([LOAD, BOXES, SMALL, PAD, PACK], (0, 0, 96, 160)),
        ([LOAD, RESIZE, SMALL, PAD, BOXES, PACK], (0, 0, 96, 160)),
        ([LOAD, {"type": "Letterbox"}, BOXES, PACK], (40, 32, 64, 128)),
    ],
)
def test_ground_truth_is_scaled_once_and_padding_is_spared(toy, attacks, tmp_path, pipeline, window):
    runner = Runner.from_cfg(toy(pipeline, attack_hook(attack="tog-untargeted", ground_truth=True, steps=4)))
    shown, (top, left, height, width) = watched(runner, "test"), window
    runner.test()
    clean, attacked, objects = attacks[0]
    x, y, across, down = json.loads((tmp_path / "val.json").read_text())["annotations"][0]["bbox"]
    corners = np.multiply([x, y, x + across, y + down], (width / 640, height / 384) * 2) + (left, top) * 2
    assert objects.boxes[0] == pytest.approx(corners, abs=0.01)
    assert np.array_equal(shown[0].flip(0).permute(1, 2, 0), attacked)
    inside = change(clean, attacked)[top : top + height, left : left + width]
    assert (inside.max(), inside.sum()) == (8, change(clean, attacked).sum())
    assert inside[-1].any() and inside[:, -1].any()


def test_the_budget_is_in_grey_levels_behind_a_normalisation(toy):
    def inputs(*hooks):
        runner = Runner.from_cfg(toy([LOAD, SMALL, NORMALISE, PAD | {"pad_val": 0}, PACK], *hooks))
        shown = watched(runner, "test")
        runner.test()
        return shown[0]

    moved = (inputs(attack_hook(eps=4 / 255)) - inputs()).abs()
    assert (moved.amax((1, 2)) * torch.tensor(NORMALISE["std"])).tolist() == pytest.approx([4, 4, 4], abs=1e-3)
    assert not moved[:, 96:].any()
    with pytest.raises(InputError, match="step Normalize changes the grey levels"):
        Runner.from_cfg(toy([LOAD, SMALL, NORMALISE, NORMALISE, PACK], attack_hook())).test()


def test_no_detections_are_still_a_figure(toy):
    config = toy(PLAIN, attack_hook())
    config.model.test_cfg.score_thr = 1
    metrics = Runner.from_cfg(config).test()
    assert metrics["coco/bbox_mAP_50"] == metrics["clean/coco/bbox_mAP_50"] == 0


@pytest.mark.parametrize("masks", ["objects", "background", "drawn"])
def test_masks_confine_the_attack(toy, attacks, scenes, tmp_path, masks):
    (tmp_path / "drawn").mkdir()
    for number, path in enumerate(sorted((scenes.parent / "images").iterdir())):
        drawn = np.zeros((384, 640), np.uint8)
        drawn[40:200, 80 * number : 400] = 255
        Image.fromarray(drawn).save(tmp_path / "drawn" / f"{path.stem}.png")
    hook = attack_hook(masks=str(tmp_path / masks) if masks == "drawn" else masks, ground_truth=True)
    Runner.from_cfg(toy([LOAD, SMALL, PAD, BOXES, PACK], hook)).test()
    assert len(attacks) == 3
    for number, (clean, attacked, objects) in enumerate(attacks):
        allowed = objects.painted((128, 160)) ^ (masks == "background")
        if masks == "drawn":
            allowed = np.pad(np.ones((40, 100 - 20 * number), bool), ((10, 78), (20 * number, 60)))
        allowed[96:] = False
        changed = change(clean, attacked).any(2)
        assert not changed[~allowed].any()
        assert changed[allowed].mean() > 0.9


def dumping(config, folder):
    config.test_evaluator = {"type": "DumpDetResults", "out_file_path": str(folder / "dump.pkl")}
    return config


def best_scores(path):
    return [float(result["pred_instances"]["scores"].max()) for result in pickle.loads(path.read_bytes())]


def test_both_sides_are_scored_behind_the_defence(toy, attacks, tmp_path):
    runner = Runner.from_cfg(dumping(toy(PLAIN, attack_hook(defence="jpeg")), tmp_path))
    runner.test()

    def best(picture):
        inputs = list(to_levels(filters.jpeg(to_tensor([picture]))).flip(1))
        sample = runner.test_dataloader.dataset[0]["data_samples"]
        return (
            runner.model.test_step({"inputs": inputs, "data_samples": [sample]})[0].pred_instances.scores.max().item()
        )

    clean, attacked = best_scores(tmp_path / "dump.clean.pkl"), best_scores(tmp_path / "dump.pkl")
    assert clean == pytest.approx([best(picture) for picture, _, _ in attacks], abs=1e-6)
    assert attacked == pytest.approx([best(picture) for _, picture, _ in attacks], abs=1e-6)
    assert sum(attacked) < sum(clean)
    assert "test_step" not in vars(runner.model)


def test_a_mask_metric_works_behind_a_defence_that_leaves_the_pixels_in_place(scenes, tmp_path):
    model = live("mask_rcnn/mask-rcnn_r50_fpn_1x_coco")
    config = model.cfg
    use_data(config, as_json(scenes, tmp_path, 1), demo.CLASSES, PLAIN, tmp_path / "work")
    config.test_evaluator.update(metric=["bbox", "segm"], format_only=True, outfile_prefix=str(tmp_path / "found"))

    def run(defence):
        parts = {key: config[key] for key in ("work_dir", "test_dataloader", "test_evaluator", "test_cfg")}
        hooks = [attack_hook(defence=defence, conf=0.1)]
        Runner(model, **parts, custom_hooks=hooks, default_scope="mmdet", log_level="ERROR").test()

    run("bit-depth")
    assert all(json.loads((tmp_path / f"found{tag}.segm.json").read_text()) for tag in ("", ".clean"))
    with pytest.raises(InputError, match="the masks cannot follow"):
        run("resize-pad")


def test_training_sees_only_the_training_step_and_resumes(toy, attacks, tmp_path):
    class Checked(AdversarialTrainingHook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            state, clean = copy.deepcopy(runner.model.state_dict()), [image.int() for image in data_batch["inputs"]]
            super().before_train_iter(runner, batch_idx, data_batch)
            changes.extend(int((after - before).abs().max()) for before, after in zip(clean, data_batch["inputs"]))
            assert all(torch.equal(value, state[name]) for name, value in runner.model.state_dict().items())
            head = list(runner.model.bbox_head.parameters())
            assert all(weight.requires_grad and (weight.grad is None or not weight.grad.any()) for weight in head)
            assert runner.model.backbone.training

    changes, config = [], toy([LOAD, BOXES, SMALL, PACK], attack_hook(out=str(tmp_path / "out")))
    config.default_hooks.checkpoint.update(save_best="auto")
    runner = Runner.from_cfg(config)
    runner.register_hook(Checked())
    runner.train()
    assert changes == [0, 2, 2]
    assert len(attacks) == 2 + 3
    assert {"val/coco/bbox_mAP", "val/adv/coco/bbox_mAP"} <= set(runner.message_hub.log_scalars)
    assert next(hook for hook in runner.hooks if hasattr(hook, "key_indicators")).key_indicators == ["coco/bbox_mAP"]
    assert json.loads((tmp_path / "out/iter-2/report.json").read_text())["images"] == 3
    config.update(resume=True, load_from=None, custom_hooks=[])
    config.train_cfg.max_epochs = 2
    resumed = Runner.from_cfg(config)
    resumed.train()
    assert len(resumed.message_hub.get_scalar("train/loss").data[0]) == resumed.iter == 4


def training(toy, **options):
    config = toy([LOAD, BOXES, SMALL, PACK], {"type": "AdversarialTrainingHook", "ratio": 1, "steps": 1, **options})
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    runner = Runner.from_cfg(config)
    shown = watched(runner, "train")
    runner.train()
    return shown


def test_training_under_masks_and_behind_a_defence(toy, attacks):
    shown = training(toy, masks="objects", defence="bit-depth")
    assert len(shown) == 3
    for image, (clean, attacked, objects) in zip(shown, attacks):
        changed, allowed = change(clean, attacked).any(2), objects.painted((96, 160))
        assert changed[allowed].any() and not changed[~allowed].any()
        assert np.array_equal(image.flip(0).permute(1, 2, 0), np.round(attacked / 17) * 17)
    with pytest.raises(InputError, match="moves the pixels away from their labels"):
        training(toy, defence="resize-pad")


def test_a_checkpoint_that_did_not_load_stops_the_test(toy, tmp_path):
    torch.save({"state_dict": {"other.weight": torch.zeros(1)}}, tmp_path / "wrong.pth")
    config = toy(PLAIN, attack_hook())
    config.load_from = str(tmp_path / "wrong.pth")
    with pytest.raises(InputError, match="does not fit the config"):
        Runner.from_cfg(config).test()


TWO_CPU_RANKS = """
import gc, json, sys, torch.distributed, detattack.hooks
from pathlib import Path
from mmengine import Config
from mmengine.runner import Runner

torch.distributed.init_process_group("gloo")  # mmengine would ask for a GPU
runner = Runner.from_cfg(Config.fromfile(sys.argv[1]))
runner.train()
with open(f"metrics-{runner.rank}.json", "w") as file:
    json.dump(runner.test(), file)

# gloo's threads free the last broadcast's tensors, for which they need the GIL. One that asks for it while Python is
# shutting down aborts the process. They are joined when the group is destroyed and the model's wrapper has let it go.
torch.distributed.destroy_process_group()
del runner
gc.collect()
assert not [path for path in Path("/proc/self/task").glob("*/comm") if "gloo_runloop" in path.read_text()]
"""


def test_two_ranks_train_and_write_what_one_does(toy, tmp_path):
    hook = attack_hook(attack="tog-untargeted", steps=2, precision="float32")
    config = toy([LOAD, BOXES, SMALL, PACK], hook | {"out": str(tmp_path / "one")})
    config.test_dataloader.batch_size = 1
    metrics = Runner.from_cfg(config).test()
    config.update(launcher="pytorch", model_wrapper_cfg={"type": "MMDistributedDataParallel", "device_ids": None})
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    config.optim_wrapper.optimizer.lr = 0
    config.custom_hooks = [hook | {"out": "two"}, {"type": "AdversarialTrainingHook", "steps": 1}]
    config.dump(tmp_path / "config.py")
    (tmp_path / "ranks.py").write_text(TWO_CPU_RANKS)
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *TWO_RANKS, "ranks.py", "config.py"], cwd=tmp_path, env=no_gpu, check=True)
    for rank in range(2):
        assert json.loads((tmp_path / f"metrics-{rank}.json").read_text()) == pytest.approx(metrics, abs=0.05)
    # Three images: the second rank's share is padded with the first image, which must count once.
    one, two = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("one", "two"))
    assert (two["images"], two["clean"]["detections"]) == (3, one["clean"]["detections"])
    assert saved_images(tmp_path / "two/clean") == saved_images(tmp_path / "one/clean")
    for name in saved_images(tmp_path / "one/images"):  # the number of threads may differ, and with it a few signs
        clean, first, second = (
            read_picture(tmp_path / part / name) for part in ("one/clean", "one/images", "two/images")
        )
        assert (first == second).mean() > 0.95 > 0.5 > (clean == second).mean()


def test_the_stock_test_script_keeps_the_attacked_results(toy, tmp_path):
    """mmdet's own on a compiled mmcv, and our wrapper of it on mmcv-lite."""
    config = toy(PLAIN, attack_hook())
    config.test_evaluator.outfile_prefix, config.log_level = "found", "INFO"
    config.dump(tmp_path / "config.py")
    script = resources.files("mmdet") / ".mim/tools/test.py" if compat.COMPILED else ROOT / "tools/test_mmdet.py"
    command = [sys.executable, script, "config.py", config.load_from, "--out", "dump.pkl"]
    assert b"clean/coco/bbox_mAP_50" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    attacked, clean = best_scores(tmp_path / "dump.pkl"), best_scores(tmp_path / "dump.clean.pkl")
    assert sum(attacked) < sum(clean)
    for name, scores in (("found.bbox.json", attacked), ("found.clean.bbox.json", clean)):
        assert max(row["score"] for row in json.loads((tmp_path / name).read_text())) == pytest.approx(max(scores))


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--tta"], 2, "detattack: error: AttackHook does not support test-time augmentation; leave out --tta\n"),
        (["--cfg-options", "test_evaluator.ann_file=absent.json"], 2, "detattack: error: absent.json: no such file\n"),
        (["--cfg-options", "model.neck.width=3"], 4, "Traceback"),
    ],
)
def test_only_an_error_of_mmdets_own_keeps_its_traceback(toy, tmp_path, monkeypatch, capsys, arguments, status, said):
    config = toy(PLAIN, attack_hook())
    config.dump(tmp_path / "config.py")
    monkeypatch.setenv("LOCAL_RANK", "0")  # which the script would set for good
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(["test-mmdet", str(tmp_path / "config.py"), config.load_from, *arguments]))
    errors = capsys.readouterr().err
    assert (exit.value.code, said in errors, "Traceback" in errors) == (status, True, status == 4)


@pytest.fixture
def real(shared, cascade, tmp_path):
    config = Config.fromfile(cascade["config"])
    annotations = as_json(shared / "data/visdrone/val", tmp_path, 2)
    config.train_dataloader = use_data(config, annotations, visdrone.CLASSES, config.test_pipeline, tmp_path / "work")
    config.update(
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0}},
        load_from=str(cascade["model"]),
        custom_hooks=[attack_hook(steps=6)],
    )
    return config


def ap50(folder, file):
    """As docs/run-folder.md checks a run."""
    truth = COCO(folder / "ground_truth.json")
    found = [row for row in json.loads((folder / file).read_text()) if not row.get("ignored")]
    check = COCOeval(truth, truth.loadRes(found), "bbox")
    check.params.maxDets = [500]
    check.evaluate()
    check.accumulate()
    precision = check.eval["precision"][0, :, :, 0, 0]
    return precision[precision >= 0].mean()


def test_the_fall_of_a_trained_model_can_be_checked_on_the_saved_files(real, cascade, tmp_path):
    out = tmp_path / "out"
    real.custom_hooks[0]["out"] = str(out)
    real.test_dataloader.batch_size = 1
    metrics = Runner.from_cfg(real).test()
    assert metrics["coco/bbox_mAP_50"] < 0.05 * metrics["clean/coco/bbox_mAP_50"]
    report = json.loads((out / "report.json").read_text())
    assert report["asr"] == metrics["adv/asr"] >= 0.9
    assert report["clean"]["ap50"] == pytest.approx(metrics["clean/coco/bbox_mAP_50"], abs=2e-3)
    model, truth = Attacker(**cascade, precision="float32"), json.loads((out / "ground_truth.json").read_text())
    for side, images in (("clean", "clean"), ("adversarial", "images")):
        assert ap50(out, f"{side}.json") == pytest.approx(report[side]["ap50"], abs=1e-3)
        image = truth["images"][0]
        (found,) = model.detect([read_picture(next((out / images).glob(f"{image['id']}.png")))])
        rows = [
            row["score"] for row in json.loads((out / f"{side}.json").read_text()) if row["image_id"] == image["id"]
        ]
        assert rows == pytest.approx(found.scores.tolist(), abs=1e-3)
    with pytest.raises(InputError, match="is not empty, and the hook overwrites nothing"):
        Runner.from_cfg(real).test()


def test_validation_during_training_keeps_its_clean_metrics(real):
    real.custom_hooks[0]["steps"] = 3
    runner = Runner.from_cfg(real)
    runner.train()
    clean, attacked = (runner.message_hub.get_scalar(f"val/{key}coco/bbox_mAP_50").current() for key in ("", "adv/"))
    assert attacked < 0.05 < clean


def test_both_hooks_on_a_gpu(toy, attacks, cards):
    config = toy([LOAD, BOXES, SMALL, PACK], attack_hook(), {"type": "AdversarialTrainingHook", "steps": 1})
    config.default_hooks.logger = None  # which asks the real driver about its memory
    with mock.patch("mmengine.runner.runner.get_device", lambda: "cuda:1"):
        Runner.from_cfg(config).train()
    assert [change(clean, attacked).max() for clean, attacked, _ in attacks] == [2, 2, 8, 8, 8]
