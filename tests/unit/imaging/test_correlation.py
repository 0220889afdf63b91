import numpy as np
import pytest

from critic_core.imaging.correlation import compute_ncc, compute_ncc_map


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_ncc_matches_pearson_correlation():
    first = make_noise(8, 9, 3)
    second = 2 * first + make_noise(8, 9, 3, seed=1) + 5
    assert compute_ncc(first, second) == pytest.approx(np.corrcoef(first.ravel(), second.ravel())[0, 1])


def test_ncc_ignores_pixels_of_zero_weight():
    first, second = make_noise(8, 9, 3), make_noise(8, 9, 3, seed=1)
    weights = make_noise(8, 9, seed=2) > 0
    assert compute_ncc(first, second, weights) == pytest.approx(compute_ncc(first[weights], second[weights]))


def test_ncc_of_constant_is_zero():
    assert compute_ncc(np.ones(5), make_noise(5)) == 0


@pytest.mark.parametrize("channel_shape", [(), (3,)], ids=str)
def test_ncc_map_matches_ncc_of_each_window(channel_shape):
    image = make_noise(12, 14, *channel_shape)
    template = image[3:8, 6:12] * 3
    weights = np.abs(make_noise(5, 6, seed=1))
    expected = [
        [compute_ncc(image[y : y + 5, x : x + 6], template, weights, zero_mean=False) for x in range(9)]
        for y in range(8)
    ]
    np.testing.assert_allclose(compute_ncc_map(image, template, weights), expected, atol=1e-4)


def test_ncc_map_energy_floor_suppresses_faint_match():
    template = make_noise(5, 6)
    assert compute_ncc_map(template * 0.01, template).item() == pytest.approx(1, abs=1e-3)
    assert compute_ncc_map(template * 0.01, template, energy_floor=30).item() < 0.02
