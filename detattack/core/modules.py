"""Borrowing or copying a user's network without changing it."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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
def frozen_copy[M: nn.Module](model: M, device: torch.device) -> M:
    """A private float32 copy in evaluation mode, with frozen weights."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")  # type: ignore[assignment]
        # torch.compile's wrapper, or a parallel one
    # Outputs that a module keeps from its last forward pass cannot be deep-copied while they hang on a graph.
    kept = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    own = copy.deepcopy(model, {id(value): value.detach().clone() for value in kept if not value.is_leaf})
    own.to(device, torch.float32).requires_grad_(False)
    for module in own.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_hook(_contiguous_gradient)
    return own.eval()


def _contiguous_gradient(norm: nn.Module, inputs: tuple, output: Tensor) -> None:
    """On a CPU, torch 2.14's BatchNorm misreads a transposed gradient for a batch of one contiguous image."""
    if output.requires_grad and len(output) == 1 and inputs[0].is_contiguous():
        output.register_hook(lambda gradient: gradient.contiguous())


def weights_digest(model: nn.Module) -> str:
    """A hash of the weights. Take it before fusing, whose rounding may differ between machines."""
    total = hashlib.sha256()
    for tensor in tensors_in(model.state_dict()):
        total.update(tensor.detach().cpu().contiguous().float().numpy().tobytes())
    return total.hexdigest()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in any nest of mappings, lists and tuples."""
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


def probe_image(channels: int, height: int, width: int, device: torch.device) -> Tensor:
    """A fixed random image, made without touching the global generator."""
    return torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0)).to(device)
