"""95% intervals by the percentile bootstrap over images. All figures of a run share the resamples, and so pair."""

import re
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 1000
_Z_95 = NormalDist().inv_cdf(0.975)
_VISDRONE_NAME = re.compile(r"(.*\d{7})_\d{5}_d_\d{7}")
"""Its first field names the video that the frame is from."""
_FEWEST_SEQUENCES = 5
"""With fewer, resampling whole sequences says next to nothing."""


class Bootstrap:
    """Resamples of the images with these `names`. Frames of one video are not independent, and are drawn together.

    Attributes:
        weights: (resample, image), how many times each image is drawn.
        notes: what the reader of the intervals should know.
    """

    def __init__(self, names: Sequence[str], seed: int = 0) -> None:
        sequences = [found[1] if (found := _VISDRONE_NAME.fullmatch(name)) else name for name in names]
        groups, self.notes = np.unique(sequences, return_inverse=True)[1], []
        if groups.max() + 1 < min(_FEWEST_SEQUENCES, len(names)):
            self.notes = [
                f"The images come from only {groups.max() + 1} video sequences. The intervals take them for "
                "independent, and so are too narrow for other scenes; --sample draws from all sequences."
            ]
            groups = np.arange(len(names))
        self._units = int(groups.max()) + 1
        draws = np.random.default_rng(seed).multinomial(self._units, np.full(self._units, 1 / self._units), RESAMPLES)
        self.weights = draws[:, groups].astype(np.int32)

    def interval(self, values: np.ndarray, estimate: float | None) -> list[float] | None:
        """The interval of a figure, from its `values` on the resamples, which may be NaN. It holds the `estimate`.

        The plain 2.5th and 97.5th percentiles are too close on few images, so they are moved out as Student's t moves
        a normal interval (Hesterberg 2015). There is no interval from one image.
        """
        values = values[~np.isnan(values)]
        if estimate is None or self._units < 2 or not len(values):
            return None
        freedom = self._units - 1
        student = (
            _Z_95 + (_Z_95**3 + _Z_95) / (4 * freedom) + (5 * _Z_95**5 + 16 * _Z_95**3 + 3 * _Z_95) / (96 * freedom**2)
        )
        tail = NormalDist().cdf(-student * (self._units / freedom) ** 0.5)
        low, high = np.quantile(values, [tail, 1 - tail])
        return [min(float(low), estimate), max(float(high), estimate)]
