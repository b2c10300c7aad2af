"""Two CUDA cards, imitated on the CPU. They refuse what real ones refuse, and note each time the host would wait."""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from detattack import Attacker
from detattack.core import devices
from detattack.core.modules import tensors_in

CPU = torch.device("cpu")
CARDS = 2

READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount", "nms", "argwhere", "inverse", "unique_consecutive"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
MOVING = {"to", "cuda", "cpu", "type_as"}
INDEXING = {"__getitem__", "__setitem__"}
MIXING_ALLOWED = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as", "new_tensor"}


class Current:
    """The card that `cuda` alone names."""

    index = 0


def card_of(tensor):
    """The mark is on the storage, so that views and parameters share it."""
    stored = tensor._values() if tensor.is_sparse else tensor
    return getattr(stored.untyped_storage(), "card", CPU)


def put(result, card):
    for tensor in tensors_in(result):
        (tensor._values() if tensor.is_sparse else tensor).untyped_storage().card = card
    return result


def named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", Current.index) if device == torch.device("cuda") else device


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.card = named(device)
        return made

    def __init__(self, device="cpu"):
        pass


class Cards(TorchFunctionMode):
    """`waits` has the place in the code of each wait, and `used` every card that a tensor was put on."""

    def __init__(self):
        super().__init__()
        self.waits, self.used = [], set()

    def wait(self, name):
        frame = next(f for f in reversed(traceback.extract_stack()) if "/torch/" not in f.filename != __file__)
        self.waits.append(f"{name} at {frame.filename}:{frame.lineno}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and (field := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            card = card_of(args[0])
            return {"device": card, "is_cuda": card != CPU, "is_cpu": card == CPU}[field]
        if name in MOVING:
            return self.moved(name, args, kwargs)
        if name == "__deepcopy__":
            return put(function(*args, **kwargs), card_of(args[0]))
        if name == "_parse_to":
            return function(*args, **kwargs)
        card = self.operands_card(name, args, kwargs)
        if kwargs.get("device") is not None and named(kwargs["device"]).type != "meta":
            card, kwargs["device"] = named(kwargs["device"]), CPU
            self.used.add(card)
        if card != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {card} device type tensor to numpy")
        if kwargs.get("generator") is not None and kwargs["generator"].card.type != card.type:
            raise RuntimeError(f"{name} on {card} was given a generator on {kwargs['generator'].card}")
        if card != CPU and self.would_wait(name, args):
            self.wait(name)
        result = function(*args, **kwargs)
        if name == "backward":
            self.mark_gradients(args[0], card)
        if card == CPU or name in ("__get__", "copy_"):
            return result
        return put(result.clone() if name == "as_tensor" and card_of(result) != card else result, card)

    def operands_card(self, name, args, kwargs):
        tensors = list(tensors_in([args, kwargs]))
        cards = [card_of(tensor) for tensor in tensors]
        if name in MIXING_ALLOWED:
            return cards[0]
        operands = zip(tensors, cards)
        if name in INDEXING:  # an index may be on the host, and a value that is assigned may be anywhere
            operands = [(t, card) for t, card in operands if t is args[0] or (card != CPU and t is not args[-1])]
            operands += [(t, card_of(t)) for t in tensors_in(args[1]) if card_of(t) != CPU]
        present = {card for tensor, card in operands if tensor.ndim or card != CPU}
        if len(present) > 1:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {present}")
        return next(iter(present), CPU)

    def would_wait(self, name, args):
        if name in INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            masked = any(index.dtype == torch.bool or card_of(index) == CPU for index in tensors_in(parts))
            return masked or any(isinstance(part, list) for part in parts)
        return name in READING | SIZED_BY_VALUES | FROM_HOST or (name == "where" and len(args) == 1)

    def moved(self, name, args, kwargs):
        tensor, *given = *args, *kwargs.values()
        source = card_of(tensor)
        target, dtype = {"cpu": CPU, "cuda": named("cuda")}.get(name, source), tensor.dtype
        for value in given:
            if isinstance(value, torch.Tensor):
                target, dtype = card_of(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device) or type(value) is int:
                target = named(value)
        if target != source and not (kwargs.get("non_blocking") and source == CPU):
            self.wait(name)
        self.used.add(target)
        layout = kwargs.get("memory_format", torch.preserve_format)
        return put(tensor.to(dtype, copy=target != source or bool(kwargs.get("copy")), memory_format=layout), target)

    def mark_gradients(self, loss, card):
        nodes, seen = [loss.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                put(getattr(getattr(node, "variable", None), "grad", None), card)


@contextmanager
def imitated_cards():
    @contextmanager
    def made_current(device):
        before, Current.index = Current.index, named(device).index or 0
        try:
            yield
        finally:
            Current.index = before

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: CARDS,
        "get_device_capability": lambda device=None: (7, 5),
        "is_bf16_supported": lambda *args, **kwargs: True,
        "current_device": lambda: Current.index,
        "device": made_current,
        "device_of": lambda tensor: made_current(tensor.device),
        "set_device": lambda device: None,
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device="cuda": None,
        "set_rng_state": lambda state, device="cuda": None,
        "synchronize": lambda device=None: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        stack.enter_context(mock.patch.object(torch, "Generator", Generator))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", lambda **options: None))
        stack.callback(devices._constant.cache_clear)
        yield stack.enter_context(Cards())


def waits_of_a_step(cards, model, picture, **options):
    """Where the host waits in one more step of an attack on the second card, which must change the pictures."""
    attacker, counts = Attacker(model, device="1", **options), []
    for steps in (1, 2, 3):  # the first call fills the caches
        attacker._plan = replace(attacker._plan, settings=replace(attacker._plan.settings, steps=steps))
        cards.waits.clear()
        attacked = attacker([picture, picture[::-1].copy()])
        counts.append(Counter(cards.waits))
    assert (attacked[0] != picture).any()
    return list((counts[2] - counts[1]).elements())
