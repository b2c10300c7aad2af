"""The classifier attacks on MSTAR's test split and on photographs. Missing checkpoints are trained into --weights."""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import detattack
from benchmarks.common import arguments, classify, peak_gigabytes, row, seconds, target
from detattack.analysis.classification import wilson_interval
from detattack.classification.zoo import build
from detattack.core.pixels import to_tensor
from detattack.data.chips import load_chips

ARCHITECTURES = ("aconvnet", "resnet18", "squeezenet", "densenet121")
SETTINGS: dict[str, Any] = {"densenet121": {"imgsz": 86, "epochs": 20}}
"""Where training leaves its defaults: DenseNet sees the central 64 px, to save time."""


class Suite:
    def __init__(self, shared: Path, weights: Path) -> None:
        self.shared, self.test = shared, shared / "data/mstar/test"
        self.models = [weights / f"{arch}.pt" for arch in ARCHITECTURES]
        for path in self.models:
            if not path.exists():
                trained = detattack.train_classifier(
                    shared / "data/mstar/train", arch=path.stem, out=path, quiet=True, **SETTINGS.get(path.stem, {})
                )
                row(path.stem, "training, s", trained["seconds"])

    def run(self, **options: Any) -> list[dict[str, Any]]:
        return classify(**{"model": self.models, "data": self.test, "per_class": 30} | options)["results"]

    def accuracy(self) -> None:
        for result in self.run(attack="noise", eps=0, per_class=None):
            least = 0.99 if result["victim"] == "aconvnet" else 0.95
            target(f"{result['victim']}: test accuracy", result["clean"]["accuracy"], at_least=least)

    def white_box(self) -> None:
        for model in self.models:
            for result in self.run(model=model, attack="pgd,mi-fgsm,tbaa,margin-pgd", per_class=10):
                target(f"{model.stem}, {result['attack']} (ASS {result['ssim']:.3f})", result["asr"], at_least=0.99)

    def _matrix(self, **options: Any) -> dict[tuple[str, int], float]:
        """Print the success rates, and return the accuracy left over the pairs of different models."""
        cells, left = defaultdict(list), defaultdict(list)
        for result in self.run(surrogates="each", **{"model": self.models[:3], "victim": self.models} | options):
            key = result["attack"], round(result["eps"] * 255)
            low, high = result["asr_interval"]
            cells[(*key, *result["surrogates"])].append(f"{100 * result['asr']:.0f} ({100 * low:.0f}–{100 * high:.0f})")
            if result["surrogates"] != [result["victim"]]:
                left[key].append(result["adversarial"]["accuracy"])
        for line, rates in cells.items():
            row(*line, *rates)
        for key, values in left.items():
            row(*key, "mean accuracy left on other models", fmean(values))
        return {key: fmean(values) for key, values in left.items()}

    def transfer(self) -> None:
        row("attack", "levels", "made on", *ARCHITECTURES)
        usual = self._matrix(attack="noise,mi-fgsm,tbaa", eps="0.01,0.02,0.06")["mi-fgsm", 5]
        ours = self._matrix(attack="transfer", eps=0.02)["transfer", 5]
        as_many = self._matrix(attack="mi-fgsm", eps=0.02, steps=50)["mi-fgsm", 5]
        target("chips that `transfer` leaves correct, over MI-FGSM's", ours / usual, at_most=0.5)
        target("the same over MI-FGSM with as many gradients (50)", ours / as_many, at_most=1)

    def ablation(self) -> None:
        attacks = "i-fgsm,mi-fgsm,mi-fgsm+abn,mi-fgsm+st,mi-fgsm+qhm,tbaa-no-abn,tbaa-no-st,tbaa-no-qhm,tbaa"
        self._matrix(model=self.models[:2], attack=attacks, eps=0.02, per_class=15)

    def sparse(self) -> None:
        run = partial(self.run, model=self.models[0], per_class=10)
        for result in run(attack="de-jsma,jsma,one-pixel,sparsefool,deepfool"):
            figures = [result[key] for key in ("asr", "fc", "changed_pixels_on_success", "l2", "queries")]
            row(
                result["attack"],
                "success, Fc, pixels, L2, queries, s/chip",
                *figures,
                result["seconds"]["attack"] / 100,
            )
            if result["attack"] == "de-jsma":
                target("untargeted success", result["asr"], at_least=1)
                target("untargeted pixels", result["changed_pixels_on_success"], at_most=50)
        results = run(attack="de-jsma", target="all")
        target("targeted success over the 900 pairs", fmean(result["asr"] for result in results), at_least=0.93)
        row("targeted pixels", fmean(result["changed_pixels_on_success"] for result in results))

    def interference(self) -> None:
        rates = {}
        for cap in (0.01, 0.03, 0.1, 0.25):
            results = self.run(
                model=self.models[0], per_class=10, attack="interference,interference-random", energy=cap
            )
            figures = [result[key] for result in results for key in ("asr", "queries")]
            row(cap, "success and queries: evolution, random search", *figures, wilson_interval(results[0]["asr"], 100))
            rates[cap] = [result["asr"] for result in results]
        _plot(rates, self.models[0].with_name("interference.png"))
        target("success at the default caps", results[0]["asr"], at_least=0.9)

    def photographs(self) -> None:
        victims = ["timm/resnet50.a1_in1k", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"]
        options = {"model": "timm/resnet18.a1_in1k", "data": self.shared / "data/imagenet100", "limit": 20}
        for result in classify(victim=victims, attack="noise,mi-fgsm,dim,bsr", **options)["results"]:
            row(
                result["attack"],
                result["victim"],
                "clean accuracy, success",
                result["clean"]["accuracy"],
                result["asr"],
            )
        classify(attack="one-pixel,interference", queries=100, **options | {"limit": 8})
        target("peak memory, GB", peak_gigabytes(), at_most=3)

    def speed(self) -> None:
        import torchattacks

        chips = load_chips(self.test, per_class=6).cropped(128)
        images = to_tensor([chips.picture(item) for item in chips.items]).contiguous()
        labels = torch.tensor([chips.classes.index(label) for label in chips.labels])
        for path in self.models[:2]:
            plain = _Plain(path)
            theirs = min(
                seconds(partial(_in_batches, torchattacks.MIFGSM(plain, 15 / 255, 1.5 / 255), images, labels, batch), 2)
                for batch in (20, 60)
            )
            ours = min(self.run(model=path, attack="mi-fgsm", per_class=6)[0]["seconds"]["attack"] for _ in range(3))
            target(f"{path.stem}, mi-fgsm: torchattacks' time over ours", theirs / ours, at_least=1.3)
        # The peer gets the model's own 88 px crop: its pixel-by-pixel matrices would take many gigabytes at 128.
        first = load_chips(self.test, limit=2).cropped(88)
        peer, start = torchattacks.JSMA(_Plain(self.models[0]), gamma=0.01), time.perf_counter()
        pair = to_tensor([first.picture(item) for item in first.items]).contiguous()
        peer(pair, torch.tensor([chips.classes.index(label) for label in first.labels]))
        theirs = time.perf_counter() - start
        options = {"per_class": None, "limit": 2, "imgsz": 88, "pixels": 77, "target": chips.classes[2]}
        (result,) = self.run(model=self.models[0], attack="jsma", **options)
        target("jsma: torchattacks' time over ours", theirs / result["seconds"]["attack"], at_least=20)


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
    """A checkpoint's network as a user would hand it to another library."""

    def __init__(self, path: Path) -> None:
        from safetensors.torch import load_file

        from detattack.classification.zoo import load_classifier

        super().__init__()
        self.preprocessing = load_classifier(path, torch.device("cpu")).preprocessing
        self.network = build(path.stem, 10, 1)
        self.network.load_state_dict(load_file(path))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(self.preprocessing(images))


if __name__ == "__main__":
    parts = ["accuracy", "white_box", "transfer", "ablation", "sparse", "interference", "photographs", "speed"]
    args = arguments(__doc__, parts, weights=Path("runs/mstar-models"))
    suite = Suite(args.shared, args.weights)
    for part in args.parts:
        getattr(suite, part)()
