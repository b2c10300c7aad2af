"""Defences as the user names them: built-in ones, chains, and the user's own modules and functions."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core.defences import DEFENCES, GRADIENT_DRAWS, Defence, with_setting
from detattack.core.loop import gradients_on
from detattack.core.modules import frozen_copy
from detattack.core.pixels import straight_through, whole_levels
from detattack.core.randomness import Randomness, global_seed
from detattack.core.transforms import View
from detattack.core.user_code import blaming, imported, short_name
from detattack.errors import InputError, unknown

_NUDGE = 8 / 255
"""The size of the random change with which a defence's response is measured."""
_LEAST_EXPLAINED = 0.1
"""The share of that response which a gradient must predict to be followed. That of a rounding predicts none."""
_RESPONSE_RADIUS = 8
"""In pixels. It covers a JPEG block, and the usual filters and shifts."""
_SIGNIFICANCE = 5
"""In standard errors. A smaller entry of the measured response is taken for noise."""
_LEAST_MEASURED_PIXELS = 250_000
"""A small image is nudged several times, until this many pixels have been."""

type Apply = Callable[[Tensor, Randomness], Tensor]


def load_defence(spec: Any, sample: Tensor) -> Defence | None:
    """The defence that the user named, or None for `none`.

    Args:
        spec: names joined by `+`, each built in, such as `jpeg` or `jpeg:50`, or `FILE.py:NAME`;
            or a module or function on batches in [0, 1].
        sample: one image, on which a user's own defence is tried to learn whether it is random and has a gradient.
    """
    if spec is None or spec == "none":
        return None
    if isinstance(spec, Defence):
        return spec
    if callable(spec):
        return _own(getattr(spec, "__name__", type(spec).__name__), spec, sample)
    chain = []
    for name in (part.strip() for part in str(spec).split("+")):
        first, colon, setting = name.partition(":")
        if first in DEFENCES:
            chain.append(with_setting(first, setting) if colon else DEFENCES[first])
        elif not colon or re.fullmatch(r"[\d.]+", setting):
            raise unknown("defence", first, DEFENCES)
        else:
            chain.append(_own(short_name(name), imported(name, "defence"), sample))
    return Defence(
        "+".join(link.name for link in chain),
        tuple(stage for link in chain for stage in link.stages),
        any(link.random for link in chain),
        max(link.votes for link in chain),
        tuple(note for link in chain for note in link.notes),
    )


@gradients_on()
def _own(name: str, given: Any, sample: Tensor) -> Defence:
    with blaming(f"defence {name}: cannot be built"):
        given = given() if isinstance(given, type) else given
    function = frozen_copy(given, sample.device) if isinstance(given, nn.Module) else given

    def apply(images: Tensor, rng: Randomness) -> Tensor:
        results = []
        for image, seed in zip(images.split(1), rng.seeds()):
            with global_seed(seed, image.device), blaming(f"defence {name}: failed"):
                result = function(image.clone(memory_format=torch.contiguous_format))
            if not isinstance(result, Tensor) or result.shape != image.shape or not result.is_floating_point():
                raise InputError(f"defence {name} must return a float tensor of the shape that it was given")
            results.append(result.to(image))
        return torch.cat(results)

    sample = sample.clone()
    with torch.no_grad():
        first = apply(sample, _draw(0))
        random = any(not torch.equal(first, apply(sample, _draw(draw))) for draw in range(1, GRADIENT_DRAWS))
    if not (-0.5 < first.mean() < 1.5):
        raise InputError(f"defence {name} must return finite values in [0, 1], as it was given")
    response = None if _has_true_gradient(apply, sample) else _measured_response(name, apply, sample)

    def stage(view: View) -> Iterator[View]:
        if response is None or not view.images.requires_grad:
            shown = apply(view.images, view.rng)
        else:
            with torch.no_grad():
                exact = apply(view.images.detach(), view.rng)
            shown = straight_through(F.conv2d(view.images, response, padding="same"), exact)
        yield view.showing(shown)

    note = f"The defence {name} has no gradient of its own, so the attack follows its measured linear response."
    return Defence(name, (stage,), random=random, notes=() if response is None else (note,))


def _draw(number: int) -> Randomness:
    return Randomness.seeded(0, [number])


def _nudged(apply: Apply, sample: Tensor, draw: int) -> tuple[Tensor, Tensor]:
    """A random change of the sample, and the change that it causes behind one draw of the defence."""
    nudge = whole_levels((sample + _NUDGE * (_draw(draw).uniform(sample) - 0.5).sign()).clamp(0, 1)) - sample
    with torch.no_grad():
        return nudge, apply(sample + nudge, _draw(draw)) - apply(sample, _draw(draw))


def _has_true_gradient(apply: Apply, sample: Tensor) -> bool:
    """Whether the defence's own gradient predicts a fair share of what a nudge really does."""
    nudge, effect = _nudged(apply, sample, 0)
    leaf = (sample + nudge / 2).requires_grad_()
    try:
        (gradient,) = torch.autograd.grad(apply(leaf, _draw(0)), leaf, effect)
    except InputError, RuntimeError:  # it goes through NumPy, or its result hangs on no graph
        return False
    return bool(gradient.isfinite().all() and (gradient * nudge).sum() > _LEAST_EXPLAINED * effect.square().sum())


def _measured_response(name: str, apply: Apply, sample: Tensor) -> Tensor:
    """The convolution that best predicts what the defence does to a small change, as (out, in, row, column).

    The nudges are white noise, so the least-squares kernel is their cross-correlation with their effects.
    """
    size, rounds = sample.shape[2:], -(-_LEAST_MEASURED_PIXELS // sample[0, 0].numel())
    spectrum, nudged, caused = torch.zeros(()), 0.0, 0.0
    for nudge, effect in (_nudged(apply, sample, draw) for draw in range(rounds)):
        inputs, outputs = (torch.fft.rfft2(each[0] - each.mean()) for each in (nudge, effect))
        spectrum = spectrum + inputs * outputs[:, None].conj()
        nudged, caused = nudged + float(nudge.square().mean()), caused + float(effect.square().mean())
    radius = min(_RESPONSE_RADIUS, (min(size) - 1) // 2)
    correlation = torch.fft.irfft2(spectrum, size).roll((radius, radius), (2, 3))[
        ..., : 2 * radius + 1, : 2 * radius + 1
    ]
    kernel = correlation / (nudged * size.numel())
    kernel = kernel * (kernel.abs() > _SIGNIFICANCE * (caused / nudged / (rounds * size.numel())) ** 0.5)
    if not kernel.square().sum() / len(kernel) * nudged > _LEAST_EXPLAINED / 2 * caused:
        raise InputError(
            f"defence {name} has no gradient, and does not act like a local filter, so no attack could see through it; "
            "write it with torch operations, or give it a backward pass"
        )
    margin = radius - int((kernel.abs().sum((0, 1)).nonzero() - radius).abs().max())
    return kernel[..., margin : 2 * radius + 1 - margin, margin : 2 * radius + 1 - margin].contiguous()
