"""Input defences. Each is a transform, so the same code defends a model and lets an attack see through it."""

import importlib
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core import transforms
from detattack.core.modules import frozen_copy
from detattack.core.pixels import Picture, straight_through, to_pictures, to_tensor, whole_levels
from detattack.core.randomness import Randomness, global_seed
from detattack.core.transforms import Transform, View, copies
from detattack.errors import InputError, first_line, unknown

GRADIENT_DRAWS = 8
"""How many draws of a random defence each gradient is averaged over."""


@dataclass(frozen=True)
class Defence:
    name: str
    stages: tuple[Transform, ...]
    random: bool = False
    votes: int = 1
    notes: tuple[str, ...] = ()

    def views(self, images: Tensor, rng: Randomness) -> Iterator[View]:
        """What the defended model is shown: one view for each vote, in whole grey levels."""
        for _ in range(self.votes):
            yield self.once(images, rng)

    @torch.no_grad()
    def once(self, images: Tensor, rng: Randomness) -> View:
        (view,) = copies(View(images, list(range(len(images))), rng), self.stages)
        return view.showing(whole_levels(view.images.clamp(0, 1)))

    def for_attack(self) -> tuple[Transform, ...]:
        return partial(transforms.repeat, times=GRADIENT_DRAWS if self.random else 1), *self.stages


def _opaque(function: Callable[[Tensor], Tensor]) -> Transform:
    """A stage with no useful gradient of its own (BPDA, Athalye et al. 2018)."""

    def stage(view: View) -> Iterator[View]:
        yield view.showing(straight_through(view.images, function(view.images.detach())))

    return stage


def _on_pictures(function: Callable[[Picture], np.ndarray]) -> Transform:
    return _opaque(lambda x: to_tensor([function(p).reshape(p.shape) for p in to_pictures(x)], x.device))


def _jpeg(picture: Picture) -> np.ndarray:
    _, stored = cv2.imencode(".jpg", np.ascontiguousarray(picture[..., ::-1]), [cv2.IMWRITE_JPEG_QUALITY, 75])
    return np.asarray(cv2.imdecode(stored, cv2.IMREAD_UNCHANGED)).reshape(picture.shape)[..., ::-1]


def _feature_distillation(images: Tensor) -> Tensor:
    """Liu et al. 2019: each 8x8 block's DCT, quantised by 25 in the lowest 4x4 frequencies and by 30 elsewhere."""
    height, width = images.shape[2:]
    at = torch.arange(8.0, device=images.device)
    basis = F.normalize(torch.cos((at + 0.5) * at[:, None] * torch.pi / 8))
    step = torch.where((at < 4) & (at[:, None] < 4), 25.0, 30.0)
    padded = F.pad(images * 255 - 128, (0, -width % 8, 0, -height % 8), mode="replicate")
    blocks = padded.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    blocks = basis.T @ ((basis @ blocks @ basis.T / step).round() * step) @ basis
    return ((blocks.transpose(3, 4).reshape(padded.shape)[:, :, :height, :width] + 128) / 255).clamp(0, 1)


def _lee(view: View) -> Iterator[View]:
    yield view.showing(transforms.lee_filter(view.images))


def _gaussian_noise(view: View) -> Iterator[View]:
    yield view.showing((view.images + 0.25 * view.rng.normal(view.images)).clamp(0, 1))


DEFENCES = {
    defence.name: defence
    for defence in (
        Defence("jpeg", (_on_pictures(_jpeg),)),
        Defence("bit-depth", (_opaque(lambda images: (images.clamp(0, 1) * 15).round() / 15),)),
        Defence("feature-distillation", (_opaque(_feature_distillation),)),
        Defence("resize-pad", (partial(transforms.resize_and_pad, chance=1),), random=True),
        Defence("median", (_on_pictures(lambda picture: cv2.medianBlur(picture, 3)),)),
        Defence("lee", (_lee,)),
        Defence("smoothing", (_gaussian_noise,), random=True, votes=100),
    )
}


def _own(name: str, given: Any, sample: Tensor) -> Defence:
    device = sample.device
    function = frozen_copy(given, device) if isinstance(given, nn.Module) else given

    @torch.no_grad()
    def apply(images: Tensor, rng: Randomness) -> Tensor:
        results = []
        for image, seed in zip(images.detach().split(1), rng.seeds()):
            with global_seed(seed, device):
                results.append(function(image.clone(memory_format=torch.contiguous_format)))
            if getattr(results[-1], "shape", None) != image.shape:
                raise InputError(f"defence {name} must return a tensor of the shape that it was given")
        return torch.cat(results)

    def stage(view: View) -> Iterator[View]:
        yield view.showing(straight_through(view.images, apply(view.images, view.rng)))

    first, *others = (apply(sample, Randomness.seeded(0, [draw])) for draw in range(GRADIENT_DRAWS))
    return Defence(name, (stage,), random=any(not torch.equal(first, other) for other in others))


def _imported(spec: str) -> Any:
    """`file.py:name` or `package.module:name`. A class is called with no arguments."""
    source, _, name = spec.rpartition(":")
    try:
        scope = runpy.run_path(str(Path(source))) if source.endswith(".py") else vars(importlib.import_module(source))
    except (OSError, ImportError, SyntaxError) as error:
        raise InputError(f"defence {spec}: cannot be imported ({first_line(error)})") from error
    if not callable(scope.get(name)):
        raise InputError(f"defence {spec}: {source} has no module or function called {name}")
    return scope[name]() if isinstance(scope[name], type) else scope[name]


def load_defence(spec: Any, sample: Tensor) -> Defence | None:
    """From names joined by `+`, or a module or function on batches in [0, 1]. `none` stands for no defence.

    A user's own defence is tried on the image `sample`, to learn whether it is random.
    """
    if spec == "none":
        return None
    if callable(spec):
        return _own(getattr(spec, "__name__", type(spec).__name__), spec, sample)
    chain = []
    for name in (part.strip() for part in str(spec).split("+")):
        if ":" not in name and name not in DEFENCES:
            raise unknown("defence", name, DEFENCES)
        chain.append(DEFENCES.get(name) or _own(name, _imported(name), sample))
    return Defence(
        "+".join(link.name for link in chain),
        tuple(stage for link in chain for stage in link.stages),
        any(link.random for link in chain),
        max(link.votes for link in chain),
        tuple(note for link in chain for note in link.notes),
    )
