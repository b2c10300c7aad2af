"""The grid on which a perturbation is searched, and the way back to the original picture."""

from collections.abc import Sequence

import cv2
from torch import Tensor

from detattack.core.budgets import Budget, Linf
from detattack.core.pixels import Picture, Size, resize, to_pictures, to_tensor
from detattack.detection.adapters.base import Detector


class Canvas:
    """The network's size where that is exact, and the picture's own size otherwise.

    A bilinear reduction by two or more reads a separate 2x2 block for each of its pixels. A change made at the
    network's size, and copied to every pixel it stands for, therefore survives the reduction, but for its
    rounding. In other cases the loop works on the picture itself and resizes it in each step.
    """

    def __init__(
        self, pictures: Sequence[Picture], detectors: Sequence[Detector], budget: Budget, *, native: bool = False
    ) -> None:
        self._pictures = pictures
        self.original: Size = pictures[0].shape[0], pictures[0].shape[1]
        reduced, *others = {detector.layout(self.original).size for detector in detectors}
        exact = not others and all(full >= 2 * small for full, small in zip(self.original, reduced))
        # Copying a change to more pixels keeps its L∞ norm, but no other.
        self.size = reduced if exact and isinstance(budget, Linf) and not native else self.original
        self._small = [resize(picture, self.size) for picture in pictures]
        self.clean = to_tensor(self._small, detectors[0].device)

    def restored(self, images: Tensor) -> list[Picture]:
        """The original pictures with the change that turned `clean` into `images`."""
        attacked = to_pictures(images)
        if self.size == self.original:
            return attacked
        restored = []
        for picture, before, after in zip(self._pictures, self._small, attacked):
            change = cv2.subtract(after, before, dtype=cv2.CV_16S)
            change = cv2.resize(change, self.original[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            restored.append(cv2.add(picture, change, dtype=cv2.CV_8U))
        return restored
