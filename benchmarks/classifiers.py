"""The classifier attacks on MSTAR's test split and on photographs. Missing checkpoints are trained into --weights."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file

import detattack
from benchmarks.common import arguments, classify, peak_gigabytes, row, seconds, target
from detattack.classification import training
from detattack.classification.classifier import Classifier
from detattack.classification.zoo import build, load_classifier
from detattack.core import winograd
from detattack.core.pixels import to_tensor
from detattack.data.chips import load_chips

ARCHITECTURES = "alexnet,vgg16,resnet18,resnet50,inceptionv3,aconvnet,mobilenetv2,squeezenet,pvtv2,mobilevitv2"
"""The ten of the TBAA paper, in its order."""


class Zoo:
    """MSTAR, and the models that `train-cls` makes of it with its defaults."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.train, self.test = args, args.shared / "data/mstar/train", args.shared / "data/mstar/test"

    @classmethod
    def main(cls, description: str | None, parts: Sequence[str], **extra: Any) -> None:
        """Run those of the methods `parts` that the command line names."""
        zoo = cls(arguments(description, parts, weights=Path("runs/mstar-models"), archs=ARCHITECTURES, **extra))
        for part in zoo.args.parts:
            getattr(zoo, part)()

    def model(self, arch: str) -> Path:
        path = self.args.weights / f"{arch}.pt"
        if not path.exists():
            row(arch, "training, s", detattack.train_classifier(self.train, arch=arch, out=path, quiet=True)["seconds"])
        return path

    @property
    def models(self) -> list[Path]:
        return [self.model(arch) for arch in self.args.archs.split(",")]

    def run(self, model: Path | list[Path], **options: Any) -> list[dict[str, Any]]:
        return classify(**{"model": model, "data": self.test} | options)["results"]


class Suite(Zoo):
    def accuracy(self) -> None:
        for model in self.models:
            (found,) = self.run(model, attack="noise", eps=0)
            target(f"{model.stem}: test accuracy", found["clean"]["accuracy"], at_least=0.95)

    def white_box(self) -> None:
        row("model", "precision", "attack", "levels", "success", "SSIM")
        for model in self.models:
            for precision, eps in (("auto", 0.06), ("float32", 0.01), ("bfloat16", 0.01)):
                attacks = "pgd,mi-fgsm,tbaa" if precision == "auto" else "mi-fgsm,margin-pgd"
                for found in self.run(model, attack=attacks, eps=eps, precision=precision, per_class=10):
                    row(model.stem, precision, found["attack"], round(255 * found["eps"]), found["asr"], found["ssim"])

    def sparse(self) -> None:
        run = partial(self.run, self.model("aconvnet"), per_class=10)
        row("attack", "success", "Fc", "pixels", "L2", "s a chip")
        for found in run(attack="sigma-zero,jsma,de-jsma,sparsefool,deepfool,one-pixel"):
            figures = [found[key] for key in ("asr", "fc", "changed_pixels_on_success", "l2")]
            row(found["attack"], *figures, found["seconds"]["attack"] / 100)
        for attack in ("sigma-zero", "de-jsma"):
            results = run(attack=attack, target="all", per_class=1)
            figures = [fmean(found[key] for found in results) for key in ("asr", "changed_pixels_on_success")]
            row(attack, "success and pixels over the source-target pairs", *figures)

    def interference(self) -> None:
        rates, model = {}, self.model("aconvnet")
        for cap in (0.01, 0.03, 0.1, 0.25):
            results = self.run(model, per_class=10, attack="interference,interference-random", energy=cap)
            figures = [result[key] for result in results for key in ("asr", "queries")]
            row(cap, "success and queries: evolution, random search", *figures)
            rates[cap] = [result["asr"] for result in results]
        _plot(rates, model.with_name("interference.png"))

    def photographs(self) -> None:
        victims = ["timm/resnet50.a1_in1k", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"]
        options = {"model": "timm/resnet18.a1_in1k", "data": self.args.shared / "data/imagenet100"}
        row("attack", "victim", "clean accuracy", "success", "interval")
        for found in classify(victim=victims, attack="noise,mi-fgsm,dim,bsr", **options)["results"]:
            row(found["attack"], found["victim"], found["clean"]["accuracy"], found["asr"], *found["asr_interval"])
        classify(attack="one-pixel,interference", queries=100, limit=8, **options)
        row("peak memory, GB", peak_gigabytes())

    def speed(self) -> None:
        """The peer has the same threads, the faster of two batch lengths, and each precision in turn."""
        import torchattacks

        chips = load_chips(self.test, per_class=6).cropped(128)
        images = to_tensor([chips.picture(item) for item in chips.items]).contiguous()
        labels = torch.tensor([chips.classes.index(label) for label in chips.labels])
        row("model", "precision", "torchattacks' MI-FGSM, s", "ours, s", "ratio")
        for path in map(self.model, ("aconvnet", "resnet18")):
            for precision in ("float32", "bfloat16"):
                peer = torchattacks.MIFGSM(_Plain(path, precision), 15 / 255, 1.5 / 255)
                theirs = min(seconds(partial(_in_batches, peer, images, labels, batch), 1) for batch in (20, 60))
                run = partial(self.run, path, attack="mi-fgsm", per_class=6, precision=precision, device="cpu")
                ours = min(run()[0]["seconds"]["attack"] for _ in range(2))
                row(path.stem, precision, theirs, ours, theirs / ours)

    def winograd_speed(self) -> None:
        """VGG16 in float32. Winograd's convolution is switched on whatever the processor, to show where it pays."""
        chips = torch.randint(256, (35, 1, 128, 128), dtype=torch.uint8)  # one batch, and the held-out tenth
        images, labels = (chips[:16, :, :96, :96] / 255).requires_grad_(), torch.zeros(len(chips), dtype=torch.long)

        def times(used: bool) -> tuple[float, float]:
            with mock.patch.object(winograd, "pays_here", return_value=used):
                model = Classifier(build("vgg16", 10, 1))
                model.prepare(1, 96, 96, "float32")
                options: dict[str, Any] = {"epochs": 3, "batch": 32, "seed": 0, "device": images.device}
                train = partial(training.train, "vgg16", chips, labels, 10, progress=False, **options)
                return seconds(lambda: model.fast_logits(images).std().backward(), 2), seconds(train, 0)

        for name, plain, ours in zip(("an attack's gradient", "three steps of training"), times(False), times(True)):
            row(
                f"{name}: seconds with torch's convolution and with Winograd's, and their ratio",
                plain,
                ours,
                plain / ours,
            )

    def jsma_speed(self) -> None:
        """The peer gets the model's own 88 px crop: its pixel-by-pixel matrices would take many gigabytes at 128."""
        import torchattacks

        model, classes = self.model("aconvnet"), load_chips(self.test, per_class=1).classes
        chips = load_chips(self.test, limit=2).cropped(88)
        pair = to_tensor([chips.picture(item) for item in chips.items]).contiguous()
        peer, start = torchattacks.JSMA(_Plain(model, "float32"), gamma=0.01), time.perf_counter()
        peer(pair, torch.tensor([classes.index(label) for label in chips.labels]))
        theirs = time.perf_counter() - start
        (found,) = self.run(model, attack="jsma", limit=2, imgsz=88, pixels=77, target=classes[2], device="cpu")
        row("jsma: torchattacks' time over ours", theirs / found["seconds"]["attack"])


def _plot(rates: dict[float, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.5, 3.2), layout="tight")
    axes = figure.subplots()
    axes.semilogx(list(rates), list(rates.values()), "o-", label=["differential evolution", "random search"])
    axes.set(xlabel="cap, as a share of the chip's energy", ylabel="success on A-ConvNet", ylim=(0, 1.03))
    axes.set_xticks(list(rates), map(str, rates))
    axes.legend()
    figure.savefig(path)


def _in_batches(attack: Any, images: torch.Tensor, labels: torch.Tensor, batch: int) -> None:
    for part in zip(images.split(batch), labels.split(batch)):
        attack(*part)


class _Plain(torch.nn.Module):
    """A checkpoint's network as a user would hand it to another library, with bfloat16 through autocast."""

    def __init__(self, path: Path, precision: str) -> None:
        super().__init__()
        self.preprocessing, self.precision = load_classifier(path, torch.device("cpu")).preprocessing, precision
        self.network = build(path.stem, 10, 1)
        self.network.load_state_dict(load_file(path))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bfloat16"):
            return self.network(self.preprocessing(images)).float()


if __name__ == "__main__":
    speeds = ["speed", "jsma_speed", "winograd_speed"]
    Suite.main(__doc__, ["accuracy", "white_box", "sparse", "interference", "photographs", *speeds])
