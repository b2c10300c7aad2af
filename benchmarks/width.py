"""Every attack through each interface on a few images, and `vanishing` at ten times the usual size."""

import json
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.common import arguments, command, every, models, row, scratch, seconds, target


def scale(shared: Path, folder: Path) -> None:
    from detattack.core.pixels import resize
    from detattack.data.images import encode, find_images, read_picture

    target("--help, s", seconds(partial(command, "det", "--help")), at_most=0.5)
    usual = shared / "data/visdrone/val"
    for part in ("images", "annotations"):
        (folder / "many" / part).mkdir(parents=True)
        for copy in range(10):
            for file in (usual / part).iterdir():
                (folder / "many" / part / f"{copy}-{file.name}").symlink_to(file.resolve())
    (folder / "4k.png").write_bytes(encode(resize(read_picture(find_images(usual / "images")[0]), (2160, 3840))))
    cases: dict[str, list[object]] = {
        "137 images": [usual],
        "1,370 images": [folder / "many"],
        "one 4K frame": [folder / "4k.png"],
        "4 images at --imgsz 1536": [usual, "--imgsz", 1536, "--limit", 4],
    }
    found = []
    for name, data in cases.items():
        with scratch() as out:
            model = models(shared, ["yolov5nu"])["model"][0]
            found.append(
                command("det", "--attack=vanishing", "--quiet", "--model", model, "--out", out, "--data", *data)
            )
            row(
                name,
                "seconds, GB, seconds attacking",
                *found[-1],
                json.loads((out / "report.json").read_text())["seconds"]["attack"],
            )
    target("time at ten times the images, over ten times the time", found[1][0] / found[0][0] / 10, at_most=1.1)
    target("memory at ten times the images, over the usual", found[1][1] / found[0][1], at_most=1.3)


def interfaces(shared: Path, folder: Path) -> None:
    """Milliseconds an image for two steps of each attack, on Cascade R-CNN."""
    import detattack.hooks  # noqa: F401
    from detattack import Attacker
    from detattack.core.corruptions import CORRUPTIONS
    from detattack.data import coco, visdrone
    from detattack.data.images import read_picture
    from detattack.detection.attacks import ATTACKS

    # isort: split
    from mmengine import Config
    from mmengine.runner import Runner

    options, subset = models(shared, ["cascade"]), every(50, shared, folder)
    model, data = options["model"][0], visdrone.load(subset, None)
    (folder / "val.json").write_text(json.dumps(coco.as_coco(data, folder)))
    settings = ["--model", model, "--config", options["config"], "--data", subset, "--steps=2", "--quiet"]
    attacks = [name for name in ATTACKS if name not in CORRUPTIONS or name == "fog"]  # which stands for all fifteen
    command("det", *settings, "--attack", ",".join(attacks), "--out", folder / "run")
    config = Config.fromfile(options["config"])
    config.test_dataloader.dataset.data_root, config.test_evaluator.ann_file = str(folder), str(folder / "val.json")
    config.update(load_from=str(model), work_dir=str(folder), log_level="ERROR")
    pictures = [read_picture(item.path) for item in data.items]
    row("attack", "command (attack alone)", "Attacker", "hook (scoring included)")
    for result in json.loads((folder / "run/report.json").read_text())["results"]:
        name, times = result["attack"], [result["seconds"]["attack"]]
        if not ATTACKS[name].fit:
            given = {"attack": name} | ({"steps": 2} if "steps" in ATTACKS[name].reads else {})
            times.append(seconds(partial(Attacker(model, config=options["config"], **given), pictures), 0))
            config.custom_hooks = [{"type": "AttackHook", **given}]
            with redirect_stdout(None):  # pycocotools prints every figure
                times.append(seconds(Runner.from_cfg(config).test, 0))
        row(name, *(round(1000 * spent / len(pictures)) for spent in times))


def classifier_attacks(shared: Path, folder: Path) -> None:
    """Milliseconds a chip for each attack with its defaults, on an A-ConvNet that is trained for three epochs."""
    from detattack.classification.attacks import ATTACKS

    command("train-cls", "--data", shared / "data/mstar/train", "--epochs=3", "--quiet", "--out", folder / "a.pt")
    settings = ["--model", folder / "a.pt", "--data", shared / "data/mstar/test", "--per-class=1", "--quiet"]
    command("cls", *settings, "--attack", ",".join(ATTACKS), "--out", folder / "chips")
    for result in json.loads((folder / "chips/report.json").read_text())["results"]:
        row(result["attack"], "ms a chip, success", round(100 * result["seconds"]["attack"]), result["asr"])


if __name__ == "__main__":
    parts = {"scale": scale, "interfaces": interfaces, "classifiers": classifier_attacks}
    args = arguments(__doc__, list(parts))
    for part in args.parts:
        with scratch() as folder:
            parts[part](args.shared, folder)
