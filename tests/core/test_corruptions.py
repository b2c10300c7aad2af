"""The common corruptions, held to the `imagecorruptions` library that defines them."""

import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecorruptions
import numpy as np
import pytest
from imagecorruptions import corruptions as library
from scipy import stats

from detattack.core.corruptions import CORRUPTIONS, SEVERITIES, corrupt, operations
from detattack.errors import InputError

NOISES = [name for name in CORRUPTIONS if name.endswith("-noise")]
OTHERS = [name for name in CORRUPTIONS if name not in NOISES]
WARPED = {"zoom-blur", "snow", "frost", "fog", "elastic-transform"}
COARSE_WARPS = cv2.__version__.startswith("4.")  # by steps of 1/32 pixel, which shows at sharp edges
SHUFFLE = library._shuffle_pixels_njit_glass_blur.py_func  # as plain Python, whose draws can be replaced


def scene(height, width, channels=3):
    """Coloured blocks with sharp edges and some grain, so that any misplaced pixel shows."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(-30, 270, (height // 6 + 1, width // 6 + 1, channels)).repeat(6, 0).repeat(6, 1)
    return (blocks[:height, :width] + rng.integers(-12, 13, (height, width, channels))).clip(0, 255).astype(np.uint8)


def ours(picture, name, severity, seed=0):
    return corrupt(picture, name, severity, np.random.default_rng(seed))


def theirs(picture, name, severity, seed=0):
    """The library's result when it is given the draws that ours makes from `seed`."""
    rng = np.random.default_rng(seed)

    def uniform(low, high, size=None):
        return low + (high - low) * (rng.random(size, np.float32).astype(float) if size else rng.random())

    def normal(size, loc, scale):
        return loc + scale * rng.standard_normal(size, np.float32).astype(float)

    def shuffle(height, width, pixels, settings, seed):
        _, reach, passes = settings
        side = 2 * reach
        draws = [rng.integers(0, side**2, (height - side, width - side), np.uint16) for _ in range(passes)]
        moves = (move for draw in draws for move in draw.ravel()[::-1].tolist())
        patch.setattr(np.random, "seed", lambda seed: None)
        patch.setattr(np.random, "randint", lambda low, _, size: [low + n for n in divmod(next(moves), side)[::-1]])
        return SHUFFLE(height, width, pixels, settings)

    with pytest.MonkeyPatch.context() as patch:
        for function, replacement in {"uniform": uniform, "normal": normal, "randint": rng.integers}.items():
            patch.setattr(np.random, function, replacement)
        patch.setattr(library, "_shuffle_pixels_njit_glass_blur", shuffle)
        return imagecorruptions.corrupt(picture, severity, name.replace("-", "_"))


def assert_same(actual, expected, name):
    """Within one grey level, and without bias. Only the elastic transform rounds where the library rounds down."""
    difference = actual.astype(int) - expected
    assert_within_rounding(difference)
    if name not in WARPED:
        assert np.abs(difference).mean() < 0.1
    elif not COARSE_WARPS:
        assert abs(difference.mean()) < (0.55 if name == "elastic-transform" else 0.2)


def assert_within_rounding(difference):
    assert np.abs(difference).mean() < 1.5 if COARSE_WARPS else np.abs(difference).max() <= 1


def test_the_names_are_the_librarys_in_its_order():
    assert [name.replace("-", "_") for name in CORRUPTIONS] == imagecorruptions.get_corruption_names()


@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("name", OTHERS)
def test_with_the_same_draws_a_corruption_is_the_librarys(name, severity, monkeypatch):
    monkeypatch.setattr(operations, "_STRIP_VALUES", 500)  # so that even these pictures have several strips
    for seed, picture in enumerate([scene(57, 110), scene(100, 32) // 2]):
        expected = theirs(picture, name, severity, seed)
        assert np.abs(expected.astype(int) - picture).mean() > 1
        assert_same(ours(picture, name, severity, seed), expected, name)


@pytest.mark.parametrize("name", OTHERS)
def test_a_grey_picture_gets_the_grey_of_the_librarys_result(name):
    picture = scene(40, 52, 1) // 2  # dark enough that no channel of the frost is clipped
    expected = cv2.cvtColor(theirs(picture, name, 4), cv2.COLOR_RGB2GRAY)
    assert_same(ours(picture, name, 4)[..., 0], expected, name)


@pytest.mark.parametrize(("name", "severity"), [("fog", 5), ("frost", 3), ("elastic-transform", 3)])
@pytest.mark.parametrize("size", [(36, 2048), (1100, 36)])
def test_the_corruptions_that_grow_with_the_picture_match_on_a_long_one(name, severity, size):
    picture = scene(*size)
    assert_same(ours(picture, name, severity), theirs(picture, name, severity), name)


def test_every_frost_photograph_matches():
    seeds = {np.random.default_rng(seed).integers(6): seed for seed in range(40)}
    assert len(seeds) == 6
    for seed in seeds.values():
        assert_same(ours(scene(40, 50), "frost", 5, seed), theirs(scene(40, 50), "frost", 5, seed), "frost")


@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("name", NOISES)
def test_a_noise_has_the_librarys_distribution_at_each_grey_level(name, severity):
    """The library is given evenly spaced quantiles in place of draws, so only our side has sampling error."""
    levels = np.uint8([0, 20, 128, 255])
    picture = np.broadcast_to(levels[:, None, None], (4, 300, 1)).repeat(300, 0).repeat(3, 2)
    actual = ours(picture, name, severity).reshape(4, -1)

    quantiles = (np.arange(2000) + 0.5) / 2000
    function = getattr(library, name.replace("-", "_"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "normal", lambda size, scale: stats.norm.ppf(quantiles, scale=scale))
        patch.setattr(np.random, "poisson", lambda expected: stats.poisson.ppf(quantiles, expected))
        if name == "impulse-noise":  # which draws inside scikit-image, and is quick enough to sample
            expected = function(picture[..., 0].reshape(4, -1).repeat(2, 1), severity, seed=0)
        else:
            expected = function(levels[:, None], severity)

    expected = expected.astype(np.uint8)
    changes = [np.abs(result - levels[:, None].astype(int)).mean() for result in (actual, expected)]
    assert changes[0] == pytest.approx(changes[1], rel=0.03)
    for pair in zip(actual, expected):
        first, second = (np.bincount(values, minlength=256).cumsum() / values.size for values in pair)
        assert np.abs(first - second).max() < 0.004  # Kolmogorov's statistic; sampling alone gives about 0.002


@pytest.mark.parametrize("name", NOISES)
def test_a_noise_is_independent_across_channels_pixels_and_strips(name):
    change = ours(np.full((400, 400, 3), 128, np.uint8), name, 3).astype(float)
    change -= change.mean()
    correlation = np.fft.irfft(np.abs(np.fft.rfft(change.ravel())) ** 2)
    assert np.abs(correlation[1:]).max() < 0.01 * correlation[0]


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_small_picture_is_corrupted_as_the_middle_of_its_mirrored_self(name):
    for height, width, channels in [(1, 1, 1), (1, 1, 3), (2, 45, 3), (40, 3, 1), (20, 31, 1)]:
        picture = scene(height, width, channels)
        rows, columns = max(0, 32 - height), max(0, 32 - width)
        top, left = rows // 2, columns // 2
        mirrored = cv2.copyMakeBorder(picture, top, rows - top, left, columns - left, cv2.BORDER_REFLECT)
        expected = ours(np.atleast_3d(mirrored), name, 5)[top : top + height, left : left + width]
        actual = ours(picture, name, 5)
        assert actual.shape == picture.shape and actual.dtype == np.uint8
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("level", [0, 255])
def test_a_blank_picture_matches(name, level):
    picture = np.full((32, 32, 3), level, np.uint8)
    assert_within_rounding(ours(picture, name, 3).astype(int) - theirs(picture, name, 3))


def test_a_result_depends_only_on_the_arguments_even_in_threads():
    picture = scene(90, 70)[::-1, :, ::-1]
    picture.flags.writeable = False
    copy = picture.copy()
    states = np.random.get_state(), random.getstate()
    alone = {name: ours(copy, name, 3) for name in CORRUPTIONS}
    names = [name for name in CORRUPTIONS for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for name, result in zip(names, pool.map(lambda name: ours(picture, name, 3), names)):
            assert np.array_equal(result, alone[name]), name
            assert result.flags.writeable and result.flags.c_contiguous, name
    assert np.array_equal(copy, picture)
    np.testing.assert_equal((np.random.get_state(), random.getstate()), states)
    fixed = {name for name in CORRUPTIONS if np.array_equal(ours(picture, name, 3, seed=1), alone[name])}
    assert fixed == {"defocus-blur", "zoom-blur", "brightness", "contrast", "pixelate", "jpeg-compression"}


@pytest.mark.parametrize("name", ["fog", "frost"])
def test_a_panorama_needs_no_layer_as_tall_as_it_is_wide(name):
    picture = np.full((32, 20_000, 3), 100, np.uint8)
    tracemalloc.start()
    try:
        assert ours(picture, name, 3).std() > 1
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("picture", "name", "severity", "message"),
    [
        (scene(8, 8), "gaussian_noise", 3, "did you mean 'gaussian-noise'"),
        (scene(8, 8), "fog", 0, "from 1 to 5, not 0"),
        (scene(8, 8), "fog", 2.5, "from 1 to 5, not 2.5"),
        (scene(8, 8) / 255, "fog", 3, "uint8 picture, not .* float64"),
        (scene(8, 8, 4), "fog", 3, r"not \(8, 8, 4\)"),
        (scene(8, 8)[..., 0], "fog", 3, r"not \(8, 8\)"),
        (scene(0, 8), "fog", 3, "not 8x0"),
        (np.zeros((1, 32767, 1), np.uint8), "fog", 3, "1 to 32766 pixels, not 32767x1"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(picture, name, severity, message):
    with pytest.raises(InputError, match=message):
        ours(picture, name, severity)


def test_listing_the_corruptions_does_not_import_the_library():
    script = "import sys, detattack.core.corruptions; assert not {'imagecorruptions', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
