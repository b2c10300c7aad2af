"""Borrowing a user's network without changing it, and making a fast copy of it."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

M = TypeVar("M", bound=nn.Module)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Evaluation mode and frozen weights for a while, for a model in training that is too costly to copy."""
    modes = [(module, module.training) for module in model.modules()]
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for module, _ in modes:
            module.training = False
        for weight in learning:
            weight.requires_grad = False
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for weight in learning:
            weight.requires_grad = True


@torch.inference_mode(False)
def frozen_copy(model: M, device: torch.device) -> M:
    """A private float32 copy in evaluation mode, with frozen, channels-last weights."""
    # Outputs that a module keeps from its last forward pass cannot be deep-copied while they hang on a graph.
    kept = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    own = copy.deepcopy(model, {id(value): value.detach().clone() for value in kept if not value.is_leaf})
    own.to(device, torch.float32).requires_grad_(False).eval()
    for module in own.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, nn.SiLU):
            module.inplace = False  # in place, autograd has to copy the input first
    return own


def weights_digest(model: nn.Module) -> str:
    """Take it before fusing, whose rounding may differ between machines."""
    total = hashlib.sha256()
    for tensor in tensors_in(model.state_dict()):
        total.update(tensor.detach().cpu().contiguous().float().numpy().tobytes())
    return total.hexdigest()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


@contextmanager
def watching(model: nn.Module, watcher: Callable[[nn.Module, tuple, Any], None]) -> Iterator[None]:
    """Call `watcher(module, inputs, output)` after each submodule's forward pass."""
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.callback(module.register_forward_hook(watcher).remove)
        yield


@torch.inference_mode(False)
@torch.no_grad()
def fused(model: M, probe: Callable[[M], Any]) -> M:
    """A frozen model with each BatchNorm folded into the convolution that feeds it.

    `probe` runs the model on a fixed input. The pairs are read from that run, so any architecture works, and
    the unfused model comes back if folding changes the outputs.
    """
    own = copy.deepcopy(model)
    makers: dict[int, tuple[nn.Conv2d, Tensor]] = {}
    pairs: Counter[tuple[nn.Conv2d, Any]] = Counter()
    calls: Counter[nn.Module] = Counter()

    def note(module: nn.Module, inputs: tuple, output: Any) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            makers[id(output)] = module, output  # holding the output keeps its id unique
        elif type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) and id(inputs[0]) in makers:
            pairs[makers[id(inputs[0])][0], module] += 1

    with watching(own, note):
        expected = list(tensors_in(probe(own)))
    folded = set()
    for (conv, norm), together in pairs.items():
        if calls[conv] == calls[norm] == together and norm.running_mean is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            folded.add(norm)
    for parent in list(own.modules()):
        for name, child in parent._modules.items():
            if child in folded:
                parent._modules[name] = nn.Identity()
    own.requires_grad_(False)
    errors = (((a - b).abs().max(), b.abs().max()) for a, b in zip(tensors_in(probe(own)), expected))
    return own if all(error <= 2e-3 * size + 1e-6 for error, size in errors) else model


def probe_image(channels: int, height: int, width: int, device: torch.device) -> Tensor:
    """A fixed random image, made without touching the global generator."""
    return torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0)).to(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether this is a processor with bfloat16 instructions. Without them bfloat16 is slower than float32."""
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def _in_two_halves(conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    coarse = inputs[0].bfloat16()
    return torch.cat([coarse, (inputs[0].detach() - coarse.detach()).bfloat16()], 1)


@torch.inference_mode(False)
@torch.no_grad()
def for_gradients(model: M, probe: Callable[[M], Any], precision: str) -> M:
    """The frozen model to take gradients through: a bfloat16 copy where that is asked for, or faster and works.

    bfloat16 has float32's range, so no gradient underflows. It cannot tell neighbouring grey levels apart, so
    the first convolution is given the image and, in further channels, what rounding took from it.
    """
    if precision == "float32" or (precision == "auto" and not has_fast_bfloat16(next(model.parameters()).device)):
        return model
    own, order = copy.deepcopy(model), []
    with watching(own, lambda module, inputs, output: order.append(module)):
        probe(own)
    first = next(module for module in order if isinstance(module, nn.Conv2d))
    if first.groups > 1 or order.count(first) > 1:
        return model
    own.bfloat16()
    first.weight.data = first.weight.data.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)
    first.register_forward_pre_hook(_in_two_halves)
    try:
        probe(own)
    except RuntimeError:  # a custom layer that mixes in float32 tensors of its own
        return model
    return own
