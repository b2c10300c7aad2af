"""A `Normalize` step in an mmdet pipeline, which acts before the model's data preprocessor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmcv.transforms import Normalize
from torch import Tensor

from detattack.core.devices import constant


@dataclass(frozen=True)
class PipelineScale:
    """How a pipeline's output relates to grey levels. Without a `Normalize` step it is the levels, in BGR order.

    Args:
        mean: what is subtracted from each channel, in the output's order.
        std: what each channel is then divided by.
        rgb: whether the output's order is RGB.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    rgb: bool = False

    @classmethod
    def of(cls, transforms: Sequence[Any]) -> PipelineScale:
        """The scale after some steps of a pipeline.

        Args:
            transforms: the steps, built.
        """
        steps = [step for step in transforms if isinstance(step, Normalize)]
        return cls(tuple(steps[0].mean.tolist()), tuple(steps[0].std.tolist()), steps[0].to_rgb) if steps else cls()

    def to_levels(self, outputs: Tensor) -> Tensor:
        """RGB grey levels.

        Args:
            outputs: the pipeline's, as (..., channel, height, width).
        """
        outputs = outputs.float()
        levels = (
            outputs * constant(tuple(self.std), outputs)[:, None, None]
            + constant(tuple(self.mean), outputs)[:, None, None]
        )
        return levels if self.rgb else levels.flip(-3)

    def from_levels(self, levels: Tensor) -> Tensor:
        """The reverse of `to_levels`.

        Args:
            levels: (..., channel, height, width) RGB grey levels.
        """
        ordered = levels if self.rgb else levels.flip(-3)
        if self == PipelineScale():
            return ordered
        return (ordered - constant(tuple(self.mean), ordered)[:, None, None]) / constant(tuple(self.std), ordered)[
            :, None, None
        ]
