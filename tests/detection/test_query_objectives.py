"""The objectives for set-prediction heads, on one query whose logits are linear in the picture's colours."""

import numpy as np
import torch

from detattack import Attacker, Candidates, Detections, Detector
from detattack.core.pixels import to_tensor
from detattack.detection.adapters.base import one_against_rest

GREY = np.full((8, 8, 3), 128, np.uint8)


class OneQuery(Detector):
    """The logits of `a`, `b` and "no object" are `start`, plus `slope` for each level of red, green and blue."""

    softmax_queries = True

    def __init__(self, start, slope, shortfall=0):
        self.names, self.start, self.slope, self.shortfall = ["a", "b"], torch.tensor(start), slope, shortfall
        self.passes = 0

    def raw(self, inputs):
        return (self.start + self.slope * (inputs.mean((2, 3)) * 255 - 128))[:, None]

    def candidates(self, inputs, layout):
        """They fall short of the prediction by `shortfall`, as a pass in bfloat16 may."""
        self.passes += 1
        raw, boxes = self.raw(inputs), torch.tensor([1.0, 1, 7, 7]).repeat(len(inputs), 1, 1)
        objectness = raw[..., :2].logsumexp(2) - raw[..., 2]
        return [
            Candidates(one_against_rest(raw) - self.shortfall, lambda: boxes, objectness, fixed=False, queries=True)
        ]

    def predict(self, pictures):
        best = self.raw(to_tensor(pictures)).softmax(2)[..., :2].max(2)
        return [Detections([[1, 1, 7, 7]], scores, labels) for scores, labels in zip(*best)]


def attacked(detector, **options):
    picture = Attacker(detector, **options)([GREY])[0]
    return (picture[0, 0].astype(int) - 128).tolist(), detector.predict([picture])[0]


def test_vanishing_lowers_every_class_and_stops_when_nothing_is_left():
    detector = OneQuery([2.0, 0, 0], 0.5)
    change, found = attacked(detector, attack="vanishing")
    assert change == [-6, -6, 6]  # one step of 0.8 times the budget
    assert detector.passes == 2
    assert found.scores[0] < 0.25


def test_vanishing_stops_only_when_the_prediction_agrees():
    detector = OneQuery([4.5, -9, 0], 0.4, shortfall=2)  # after one step the score is 0.43, and the candidate's 0.09
    assert attacked(detector, attack="vanishing")[1].scores[0] < 0.25
    assert detector.passes == 3


def test_vanishing_takes_every_step_where_it_cannot_finish_or_nothing_was_confident():
    for start, options, passes in (
        ([30.0, 0, 0], {}, 20),
        ([30.0, 0, 0], {"steps": 4}, 4),
        ([-2.0, -2, 0], {}, 20),
        ([2.0, 0, 0], {"attack": "vanishing+jitter", "steps": 4}, 4),
    ):
        detector = OneQuery(start, 0.5)
        assert attacked(detector, **{"attack": "vanishing"} | options)[0][2] > 0
        assert detector.passes == passes


def test_untargeted_lets_a_query_change_its_class():
    """The object cannot be removed within the budget, but its class can be turned."""
    change, found = attacked(OneQuery([12.0, 9, 0], 0.5), attack="untargeted")
    assert change[:2] == [-8, 8]
    assert (found.labels[0], found.scores[0] > 0.99) == (1, True)
