"""Values in the forms that torch users pass them."""

import inspect
import math
from pathlib import PurePath

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode

import detattack
from detattack import Classifier, InputError, Model, Preprocessing
from detattack.core.pixels import to_tensor
from detattack.options import Options, options_of
from tests.toys import Brightness


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("eps", torch.tensor([0.5, 0.25]), (0.5, 0.25)),
        ("eps", np.float32(0.5), (0.5,)),
        ("eps", (i / 4 for i in (1, 2)), (0.25, 0.5)),
        ("steps", torch.tensor(3), 3),
        ("steps", 3.0, 3),
        ("imgsz", torch.Size([320, 320]), 320),
        ("device", torch.device("cpu"), "cpu"),
        ("device", [0], "0"),
        ("norm", math.inf, "linf"),
        ("norm", 2, "l2"),
        ("precision", torch.bfloat16, "bfloat16"),
        ("classes", {2, 0}, ("0", "2")),
        ("target", torch.tensor(1), "1"),
        ("quiet", np.True_, True),
        ("ground_truth", 1, True),
        ("model", PurePath("a.pt"), (Model("a.pt"),)),
        ("class_map", {0: "car", "bus": ["a", "b"]}, (("0", "car"), ("bus", "a"), ("bus", "b"))),
    ],
)
def test_options(name, given, expected):
    assert getattr(Options.of("det", {name: given}), name) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"imgsz": (320, 640)},
        {"steps": True},
        {"data": 7},
        {"class_map": "a"},
        {"model": {"weight": 1}},
        {"eps": [[1, 2]]},
    ],
)
def test_what_is_ambiguous_is_refused(given):
    with pytest.raises(InputError):
        Options.of("det", given)


class Wrapping(Brightness):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, images):
        return self.wrap(super().forward(images))


def with_weights():
    layers = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 16), torch.nn.BatchNorm2d(2), torch.nn.Flatten()).eval()
    layers[0].weight.data = torch.tensor([1.0, -1.0]).view(2, 1, 1, 1).repeat(1, 1, 16, 16) / 16
    layers[0].bias.data = torch.tensor([-8.0, 8.0])
    return layers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.export.export(
            with_weights(), (torch.zeros(2, 1, 16, 16),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        ).module(),
        lambda: torch.nn.DataParallel(with_weights()),
        lambda: torch.compile(with_weights(), backend="eager"),
        lambda: with_weights().half(),
        lambda: Wrapping(lambda logits: {"logits": logits}),
        lambda: Wrapping(lambda logits: (logits,)),
        lambda: Classifier(
            with_weights(), {"dark": 1, "bright": 0}, Preprocessing(mean=torch.zeros(1), std=np.ones(1))
        ),
    ],
)
def test_classifiers(greys, make):
    report = greys(model=make(), attack="fgsm")
    assert (report["clean"]["accuracy"], report["adversarial"]["accuracy"]) == (1, 0)


def test_autoattack_on_two_classes(greys):
    assert greys(attack="autoattack")["adversarial"]["accuracy"] == 0


def test_a_classifiers_classes_can_be_mapped(greys):
    assert (
        greys(model=Classifier(Brightness(), ["day", "night"]), class_map="day=bright,1=dark")["clean"]["accuracy"] == 1
    )


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [1.0, 0.875])
def test_timms_crop_modes(pictures, crop_mode, crop_pct):
    import timm

    picture, statistics = pictures[0][:151, :250], {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.2)}
    theirs = timm.data.create_transform(
        64, crop_pct=crop_pct, crop_mode=crop_mode, interpolation="bicubic", **statistics
    )
    ours = Preprocessing(
        resize=int(64 / crop_pct), crop=64, crop_mode=crop_mode, interpolation=InterpolationMode.BICUBIC, **statistics
    )
    assert torch.allclose(ours(to_tensor([picture]))[0], theirs(Image.fromarray(picture)), atol=0.025)


def test_help_names_every_parameter():
    for name in detattack.__all__:
        public = getattr(detattack, name)
        own_init = vars(public).get("__init__") if inspect.isclass(public) else None
        text = f"{public.__doc__} {own_init and own_init.__doc__}"
        for parameter in set(
            inspect.signature(own_init or public).parameters if own_init or inspect.isfunction(public) else ()
        ):
            assert parameter in ("self", "options") or parameter in text, (name, parameter)
    assert all(f"{option}:" in detattack.attack_detector.__doc__ for option in options_of("det"))
