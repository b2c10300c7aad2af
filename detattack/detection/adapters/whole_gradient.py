"""The gradient of a detector whose own code cuts it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class WholeGradient(TorchFunctionMode):
    """A context in which `Tensor.detach` does nothing.

    To steady their training, RT-DETR and its like detach the queries and boxes that one stage hands to the next.
    An attack on what is left of the gradient would make them look safer than they are.
    """

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.detach else function(*args, **kwargs or {})
