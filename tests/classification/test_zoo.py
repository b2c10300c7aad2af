import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import alexnet

import detattack
from detattack import InputError
from detattack.classification.zoo import ARCHITECTURES, load_classifier
from detattack.cli import main
from detattack.core.pixels import to_tensor
from tests.conftest import SHAPES, write_chips


def enlarged(folder, side):
    for path in folder.glob("*/*"):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path), 0), (side, side)))
    return folder


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return enlarged(write_chips(tmp_path_factory.mktemp("few"), 1, seed=0), 128)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_trains_a_step_saves_and_is_attacked(few, tmp_path, arch):
    checkpoint = tmp_path / "model.pt"
    detattack.train_classifier(few, arch=arch, epochs=1, out=checkpoint, quiet=True)
    report = detattack.attack_classifier(checkpoint, few, attack="fgsm", limit=1, out=tmp_path / "run", quiet=True)
    checkpoint.unlink()
    assert report["linf"] == 15
    assert report["results"][0]["changed_pixels"] > 5000


def test_training_learns_and_the_commands_fit_together(tmp_path, capsys):
    data, model = enlarged(write_chips(tmp_path / "chips", 30, seed=0), 100), tmp_path / "model.pt"
    assert main(f"train-cls --data {data} --imgsz 100 --epochs 12 --batch 16 --out {model}".split()) == 0
    assert load_classifier(model, torch.device("cpu")).classes == SHAPES
    common = f"--model {model} --data {data} --per-class 4"
    assert main(f"cls {common} --eps 0 --fail-under 0.9 --out {tmp_path}/clean".split()) == 0
    assert main(f"cls {common} --attack tbaa --eps 0.15 --out {tmp_path}/run".split()) == 0
    assert main(f"eval {common} --images {tmp_path}/run/images --fail-under 0.2 --out {tmp_path}/again".split()) == 1
    assert Image.open(tmp_path / "run/images/bar/000.png").size == (100, 100)
    with pytest.raises(InputError, match="exists already"):
        detattack.train_classifier(data, out=model)


def test_a_checkpoint_of_format_1_keeps_torchvisions_head(tmp_path):
    network, images = alexnet(num_classes=3).eval(), torch.rand(1, 3, 96, 96)
    steps = {"mean": [0] * 3, "std": [1] * 3, "resize": None, "interpolation": "bilinear", "crop": 96, "chip": 128}
    about = {"format": 1, "arch": "alexnet", "classes": SHAPES, "preprocessing": steps}
    save_file(network.state_dict(), tmp_path / "old.pt", {"detattack": json.dumps(about)})
    loaded = load_classifier(tmp_path / "old.pt", torch.device("cpu"))
    (tmp_path / "old.pt").unlink()
    assert torch.allclose(loaded(images), network(images), atol=1e-6)


def test_a_hub_model_predicts_as_timm_does(shared, tmp_path):
    import timm

    name, data = "timm/resnet18.a1_in1k", shared / "data/imagenet100"
    try:
        ours = load_classifier(name, torch.device("cpu"))
    except InputError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    image = Image.open(next((data / "images").iterdir()))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    with torch.no_grad():
        assert torch.allclose(ours(to_tensor([np.asarray(image)])), theirs(transform(image)[None]), atol=0.15)
    report = detattack.attack_classifier(ours, data, limit=6, steps=3, out=tmp_path, quiet=True)
    assert report["clean"]["accuracy"] > 0.6
    assert report["adversarial"]["accuracy"] == 0
