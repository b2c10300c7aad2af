"""The labels of a framework that also has numbers for things that are no class, such as the background."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from detattack.core.boxes import Detections
from detattack.errors import InputError

NO_CLASS = "N/A"
"""The name that transformers and torchvision give a label number that is not in use."""

_COCO_LABELS, _COCO_ENDS = 91, ("person", "toothbrush")
_COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
"""COCO has no objects with these numbers. Some configs name them all the same, but no model has learned them."""


class Labels:
    """A model's real classes. The other labels are never predicted, scored or chosen as an attack's target.

    Args:
        names: a name for each of the framework's label numbers, with `NO_CLASS` for those that are not in use.
        device: where the model runs.

    Attributes:
        names: the real classes.
        numbers: the framework's label number for each of `names`.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        gaps = _COCO_GAPS if len(names) == _COCO_LABELS and (names[1], names[-1]) == _COCO_ENDS else ()
        real = [number for number, name in enumerate(names) if name != NO_CLASS and number not in gaps]
        if not real:
            raise InputError("it has no class besides the background")
        self.names, self.numbers = [names[number] for number in real], torch.tensor(real, device=device)

    def detections(self, result: Mapping[str, Tensor]) -> Detections:
        """From the `boxes`, `scores` and `labels` that the framework returns for one image."""
        kept, labels = (result["labels"][:, None] == self.numbers).nonzero().T
        return Detections(result["boxes"][kept], result["scores"][kept], labels)
