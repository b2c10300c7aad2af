"""Running a YOLO's list of layers, in which each layer's `f` names the layers that feed it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from torch import nn


class Layers(nn.Module):
    """A network made of a layer list.

    Args:
        layers: in the order in which they run.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)

    def forward(self, x: Any) -> Any:
        outputs: list[Any] = []
        layer: Any
        for layer in self.model:
            if outputs:
                x = outputs[layer.f] if isinstance(layer.f, int) else [outputs[source] for source in layer.f]
            outputs.append(layer(x))
        return outputs[-1]


def without_head(layers: Sequence[Any]) -> Layers:
    """The network that returns the feature maps which the last of `layers` would be given.

    Args:
        layers: a model's whole list, with its head last.
    """
    *body, head = layers
    collect: Any = nn.Identity()
    collect.f = head.f
    return Layers([*body, collect])


def backbone(network: nn.Module) -> list[nn.Module]:
    """The layers of a `network`'s list that come before its neck. It is empty for a network without such a list."""
    lists = (module for module in network.modules() if isinstance(module, nn.Sequential) and len(module))
    layers: Any = next((each for each in lists if hasattr(each[0], "f")), [])
    chain = list(takewhile(lambda layer: layer.f == -1 and not isinstance(layer, nn.Upsample), layers))
    return chain[:-1] if chain and type(chain[-1]).__name__ == "Conv" else chain  # YOLOv5's neck begins with one


@contextmanager
def as_in_training(*parts: nn.Module) -> Iterator[None]:
    """For a while, `parts` of a frozen network answer with raw logits. Their submodules stay in evaluation mode.

    Args:
        parts: a head, or modules inside it.
    """
    for part in parts:
        part.training = True
    try:
        yield
    finally:
        for part in parts:
            part.training = False
