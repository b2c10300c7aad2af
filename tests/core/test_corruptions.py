"""The common corruptions."""

import numpy as np
import pytest

from detattack.core.corruptions import CORRUPTIONS, corrupt


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_seed_decides_the_result_on_a_small_grey_picture(name):
    picture = np.random.default_rng(0).integers(0, 256, (20, 40, 1), np.uint8)
    first, second = (corrupt(picture, name, 3, np.random.default_rng(1)) for _ in range(2))
    assert first.shape == picture.shape and (first == second).all() and (first != picture).any()
