"""A batch of chips to attack, and what counts as success."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from detattack.core.attack import Job
from detattack.core.devices import constant
from detattack.core.transforms import Transform, View, copies


@dataclass(kw_only=True)
class ChipJob(Job):
    """A `Job` on a classifier: its `model`, each chip's true class (`labels`), and the `target` class if any."""

    model: Callable[[Tensor], Tensor]
    """The ensemble's mean logits, in float32. Every decision on success rests on these."""
    fast_model: Callable[[Tensor], Tensor]
    """The same for gradients alone, which may be computed in bfloat16."""
    labels: Tensor
    target: int | None = None
    defence: Sequence[Transform] = ()
    """Known to the attack. The recipe already holds it; attacks outside the loop meet it in `query`."""
    phases: Callable[[], Tensor] | None = None

    @property
    def everyone(self) -> list[int]:
        """The positions of all chips in the batch."""
        return list(range(len(self.clean)))

    @property
    def pixel_budget(self) -> int:
        """The most pixels that a sparse attack may change: 2% unless the user says otherwise."""
        return self.settings.pixels or max(self.clean[0, 0].numel() // 50, 1)

    def query(self, images: Tensor, owners: list[int]) -> Tensor:
        """The logits of images that derive from the chips at `owners`."""
        (view,) = copies(View(images, owners, self.rng[owners]), self.defence)
        return self.model(view.images)

    def pivots(self, owners: list[int]) -> Tensor:
        """The class to leave, or with a target the class to reach."""
        labels = self.labels[constant(tuple(owners), self.labels)]
        return labels if self.target is None else torch.full_like(labels, self.target)

    def resistance(self, logits: Tensor, owners: list[int], *, hard: bool = False) -> Tensor:
        """The log-odds of the true class, or against the target. They keep their gradient where softmax saturates.

        `hard` compares with the best other class alone (the C&W margin), and is negative exactly on success.
        """
        pivots = self.pivots(owners)[:, None]
        others = logits.scatter(1, pivots, -torch.inf)
        lead = logits.gather(1, pivots)[:, 0] - (others.amax(1) if hard else others.logsumexp(1))
        return lead if self.target is None else -lead

    def fooled(self, logits: Tensor, owners: list[int]) -> Tensor:
        """Whether the attack has succeeded, for the `logits` of images that derive from the chips at `owners`."""
        # The slack keeps a success from being undone by rounding in another batch.
        return self.resistance(logits, owners, hard=True) < -1e-3

    @torch.no_grad()
    def judge(self, candidates: Tensor, owners: list[int]) -> tuple[Tensor, Tensor]:
        """For (chip, member, ...) images: each member's resistance, and whether it succeeds."""
        repeated = [i for i in owners for _ in range(candidates.shape[1])]
        logits = self.query(candidates.flatten(0, 1), repeated)
        return self.resistance(logits, repeated).view(len(owners), -1), self.fooled(logits, repeated).view(
            len(owners), -1
        )
