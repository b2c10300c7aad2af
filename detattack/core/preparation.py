"""Fast copies of a frozen network. Each is compared with the plain one on a probe, and dropped if it differs."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from detattack.core import stem, winograd
from detattack.core.devices import exact_float32
from detattack.core.modules import tensors_in, watching
from detattack.errors import out_of_memory

_OUTPUT_TOLERANCE = 2e-3
"""Of an output's largest value. Folding BatchNorm changes a deep network's outputs by up to a tenth of this."""
_LEAST_AGREEMENT = 0.99
"""The cosine between two float32 copies' gradients, which differ only where rounding flips a ReLU."""
_LEAST_BFLOAT16_AGREEMENT = 0.7
"""Trained detectors reach 0.9 or more. Below this, the cheaper step would make the attack weaker."""
_VECTORISED_CHANNELS = 64
"""torch vectorises bfloat16 arithmetic only over runs of this many values."""
_FIRST_BFLOAT16_GPU = 8, 0
"""The compute capability of NVIDIA's Ampere cards."""


@dataclass(frozen=True)
class Prepared[M: nn.Module]:
    """The copies of a network that an adapter runs.

    Args:
        model: float32, for predictions.
        fast: for gradients. It may be bfloat16, and then takes float32 images and returns bfloat16 outputs.
        memory_format: the layout in which both copies were checked, and in which they should be given their input.
    """

    model: M
    fast: M
    memory_format: torch.memory_format = torch.contiguous_format


@dataclass(frozen=True)
class _Response:
    outputs: list[Tensor]
    gradient: Tensor

    def equals(self, other: _Response) -> bool:
        close = (
            ours.shape == theirs.shape and (ours - theirs).abs().max() <= _OUTPUT_TOLERANCE * theirs.abs().max() + 1e-6
            for ours, theirs in zip(self.outputs, other.outputs)
        )
        return len(self.outputs) == len(other.outputs) and all(close) and self.agrees(other, _LEAST_AGREEMENT)

    def agrees(self, other: _Response, least: float) -> bool:
        """Whether the two gradients point the same way, or are both zero."""
        if not other.gradient.any():
            return not self.gradient.any()
        return bool(F.cosine_similarity(self.gradient, other.gradient, 0, eps=1e-300) >= least)


def _response[M: nn.Module](
    model: M, run: Callable[[M, Tensor], Any], probe: Tensor, layout: torch.memory_format, differentiable: bool
) -> _Response:
    """The outputs on the probe, and the gradient of a fixed random mixture of them."""
    leaf = probe.clone(memory_format=layout).requires_grad_(differentiable)
    with torch.enable_grad(), exact_float32(probe.device):
        # The network gets a copy, since it may normalise its input in place.
        outputs = [output.float() for output in tensors_in(run(model, leaf.clone())) if output.numel()]
        generator = torch.Generator().manual_seed(0)
        mixed = [output * torch.rand(output.shape, generator=generator).to(output) for output in outputs]
        sums = [each.sum() for each in mixed if each.requires_grad]
        gradient = torch.autograd.grad(sums, leaf, allow_unused=True)[0] if sums and differentiable else None
    gradient = torch.zeros_like(leaf) if gradient is None else gradient.nan_to_num(0, 0, 0)
    return _Response([output.detach() for output in outputs], gradient.flatten().double())


@torch.inference_mode(False)
@torch.no_grad()
def prepare[M: nn.Module](
    model: M, run: Callable[[M, Tensor], Any], probe: Tensor, precision: str | None = "float32"
) -> Prepared[M]:
    """The fastest copies of `model` that give its outputs and its gradient.

    Args:
        model: a frozen copy in evaluation mode. It is returned as it is if no faster copy agrees with it.
        run: gives a network a batch, and returns tensors in any nest. Leave out steps that pick or sort, such as NMS.
        probe: a small batch for `run`.
        precision: of the gradients: `float32`, `bfloat16`, or `auto` for bfloat16 where the device has it.
    """
    try:
        expected, differentiable = _response(model, run, probe, torch.contiguous_format, True), True
    except RuntimeError:  # a network without gradients can still be a victim
        expected, differentiable = _response(model, run, probe, torch.contiguous_format, False), False

    def attempt(make: Callable[[], M], layout: torch.memory_format, accept: Callable[[_Response], bool]) -> M | None:
        try:
            return made if accept(_response(made := make(), run, probe, layout, differentiable)) else None
        except Exception as error:  # a custom layer may refuse another layout or precision in any way
            if out_of_memory(error):
                raise
            return None

    def equal(response: _Response) -> bool:
        return response.equals(expected)

    chosen, layout = model, torch.contiguous_format
    if (
        made := attempt(lambda: _folded(_channels_last(model), run, probe), torch.channels_last, equal)
    ) is not None or (made := attempt(lambda: _channels_last(model), torch.channels_last, equal)) is not None:
        chosen, layout = made, torch.channels_last
    elif (made := attempt(lambda: _folded(copy.deepcopy(model), run, probe), layout, equal)) is not None:
        chosen = made
    fast = None
    if precision == "bfloat16" or (precision != "float32" and has_fast_bfloat16(probe.device)):
        fast = attempt(
            lambda: _in_bfloat16(chosen, run, probe, layout),
            layout,
            lambda response: response.agrees(expected, _LEAST_BFLOAT16_AGREEMENT),
        )
    return Prepared(chosen, chosen if fast is None else fast, layout)


def _channels_last[M: nn.Module](model: M) -> M:
    own = copy.deepcopy(model)
    for module in own.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
            stem.speed_up(module)
            winograd.speed_up(module)
        elif isinstance(module, nn.SiLU):
            module.inplace = False  # in place, autograd has to copy the input first
    return own


def _folded[M: nn.Module](model: M, run: Callable[[M, Tensor], Any], probe: Tensor) -> M:
    """Fold each BatchNorm into the convolution that feeds it, in place. A pass shows the pairs, in any architecture."""
    makers: dict[int, tuple[nn.Conv2d, Tensor]] = {}
    pairs: Counter[tuple[nn.Conv2d, Any]] = Counter()
    calls: Counter[nn.Module] = Counter()

    def note(module: nn.Module, inputs: tuple, output: Any) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            makers[id(output)] = module, output  # holding the output keeps its id unique
        elif _is_batch_norm(module) and id(inputs[0]) in makers:
            pairs[makers[id(inputs[0])][0], module] += 1

    with watching(model, note):
        run(model, probe.clone())
    folded = set()
    for (conv, norm), together in pairs.items():
        if calls[conv] == calls[norm] == together and norm.running_mean is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, _epsilon(norm), norm.weight, norm.bias
            )
            folded.add(norm)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in folded:
                parent._modules[name] = nn.Identity()
    return model.requires_grad_(False)


def _is_batch_norm(module: nn.Module) -> bool:
    """torchvision and transformers each have frozen BatchNorm classes of their own."""
    return type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) or type(module).__name__.endswith("FrozenBatchNorm2d")


def _epsilon(norm: nn.Module) -> float:
    return getattr(norm, "eps", 1e-5)  # transformers' classes have this value in their code


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` has bfloat16 instructions. Without them bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _FIRST_BFLOAT16_GPU
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _in_bfloat16[M: nn.Module](
    model: M, run: Callable[[M, Tensor], Any], probe: Tensor, layout: torch.memory_format
) -> M:
    """A bfloat16 copy, or `model` itself where its first layer does not allow one.

    bfloat16 has float32's range, so no gradient underflows.
    """
    own, order = copy.deepcopy(model), []
    with watching(own, lambda module, inputs, output: order.append(module)):
        run(own, probe.clone(memory_format=layout))
    first = next((module for module in order if isinstance(module, nn.Conv2d)), None)
    if first is None or order.count(first) > 1:
        return model
    stem.to_bfloat16(own, first)
    if probe.device.type == "cpu" and layout == torch.channels_last:
        for module in {module for module in order if isinstance(module, nn.SiLU)}:
            module.register_forward_hook(_with_dense_gradient)
    return own


def _with_dense_gradient(activation: nn.Module, inputs: tuple, output: Tensor) -> None:
    """Copy a gradient that is a few channels of a concatenation: SiLU's kernel is five times slower on that."""
    if output.requires_grad and output.ndim == 4 and output.shape[1] < _VECTORISED_CHANNELS:
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
