"""Runs the examples of the README and docs/, in a folder with small stand-ins for the files that they name."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import detattack
from detattack.cli import main
from detattack.data import demo, visdrone
from detattack.data.detection_sets import load_detection_set
from detattack.detection.attacks import ATTACKS
from detattack.options import Options
from tests.classification.test_zoo import enlarged
from tests.conftest import ROOT, SHAPES, write_chips
from tests.mmdet.conftest import BOXES, LOAD, PACK, RESIZE, as_json, stock_config, use_data
from tools import api_reference

TOPICS = "commands python mmdet attacks run-folder extending audit hardening corruptions yolo"
PAGES = ["README.md", *(f"docs/{name}.md" for name in TOPICS.split())]
WALK_THROUGH = "docs/walk-through.md"


def examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True) for line in text.splitlines()]


def walk_through():
    return [words for _, text in examples(WALK_THROUGH) for words in commands(text)]


def write_cascade(folder):
    from mmdet.registry import MODELS
    from mmengine import DefaultScope

    narrow = {"test_cfg.rpn.max_per_img": 20, "test_cfg.rpn.nms_pre": 50}
    config = stock_config(folder, "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py", **narrow)
    for head in config.model.roi_head.bbox_head:
        head.fc_out_channels = 16
    small = RESIZE | {"scale": (96, 96)}
    use_data(
        config, as_json(folder / "data.yaml", folder, 2), demo.CLASSES, [LOAD, small, BOXES, PACK], folder / "work"
    )
    config.dump(folder / "cascade.py")
    with DefaultScope.overwrite_default_scope("mmdet"):
        torch.save({"state_dict": MODELS.build(config.model).state_dict()}, folder / "cascade.pth")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    data = load_detection_set(demo.write_scenes(folder, 2))
    drone = folder / "VisDrone2019-DET-val"
    shutil.copytree(folder / "images", drone / "images")
    (drone / "annotations").mkdir()
    for item, truth in zip(data.items, data.truths):
        categories = [visdrone.CLASSES.index(demo.CLASSES[label]) + 1 for label in truth.labels]
        rows = (
            f"{a},{b},{c - a},{d - b},1,{category},0,0\n" for (a, b, c, d), category in zip(truth.boxes, categories)
        )
        (drone / "annotations" / f"{item.name}.txt").write_text("".join(rows))
    (folder / "VisDrone2019-DET-train").symlink_to(drone)
    for name, source in (("best.pt", demo.DETECTOR), ("other.pt", demo.DETECTOR), ("frame.png", data.items[0].path)):
        shutil.copy(source, folder / name)
    for split in ("train", "test"):
        chips = enlarged(write_chips(folder / "mstar" / split, 1, seed=0), 128)
        for shape, name in zip(SHAPES, ("BMP2", "BTR70", "T72")):
            (chips / shape).rename(chips / name)
    (folder / "denoise.py").write_text("import torch\nclass Denoiser(torch.nn.Identity): ...\n")
    write_cascade(folder)
    return folder


def run_command(words):
    if words[0] == "detattack":
        assert main(words[1:]) == 0, words
    elif words[:1] == ["python"] and words[1].startswith("tools/"):
        subprocess.run([sys.executable, ROOT / words[1], *words[2:]], check=True, capture_output=True)


def test_every_example_runs(folder, monkeypatch):
    """One test, since later pages use what earlier ones made."""
    monkeypatch.chdir(folder)
    monkeypatch.setitem(ATTACKS, "shrink", None)
    for page in PAGES:
        assert examples(page), page
        for language, text in examples(page):
            if language == "sh":
                for words in commands(text):
                    if words not in walk_through():  # which has a test of its own
                        run_command(words)
            elif "custom_hooks" in text:
                (folder / "cascade_attack.py").write_text(f'_base_ = "cascade.py"\n{text}')
                from mmengine.registry import HOOKS

                assert HOOKS.build(runpy.run_path("cascade_attack.py")["custom_hooks"][0])
            else:
                exec(text, {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
            linked = page.parent / file if file else page
            assert linked.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


def test_the_api_reference_is_current_and_explains_every_name_and_parameter():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.reference()
    names = " ".join(api_reference.SECTIONS.values()).split()
    assert set(detattack.__all__) <= set(names)
    for name in names:
        signature, text = api_reference.described(name)
        options = {"options", *Options.__dataclass_fields__} if "(#options)" in text else set()
        assert all(f"`{each}`" in text for each in set(signature.parameters if signature else ()) - options), name


def test_the_walk_through_runs_from_a_built_wheel_outside_the_checkout(folder, tmp_path):
    source = shutil.copytree(ROOT / "detattack", tmp_path / "source/detattack", symlinks=True).parent
    shutil.copytree(ROOT / "configs", source / "configs")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(source.glob("dist/*.whl")), tmp_path / "site", "zip")
    for name in ("best.pt", "VisDrone2019-DET-train", "VisDrone2019-DET-val"):
        (tmp_path / name).symlink_to(folder / name)
    jobs = [*walk_through(), ["detattack", "configs", "copied"], ["detattack", "demo", "--limit=2", "--out=demo"]]
    script = f"""
import detattack.cli
assert "/site/" in detattack.__file__
for words in {jobs}:
    assert detattack.cli.main(words[1:]) == 0, words
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert detattack.load_run(tmp_path / "runs/gate")["gate"]["passed"]
    assert detattack.load_run(tmp_path / "demo")["asr"] > 0.5
    for file in (ROOT / "configs").glob("*/*.*"):
        assert (tmp_path / "copied" / file.relative_to(ROOT / "configs")).read_bytes() == file.read_bytes()
    assert main(["configs", str(tmp_path / "copied")]) == 2
