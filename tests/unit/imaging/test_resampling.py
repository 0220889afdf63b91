import numpy as np
import pytest
from scipy import ndimage

from critic_core.imaging.affine import get_box_transform, transform_points
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import (
    letterbox_image,
    make_pixel_grid,
    remap_antialiased,
    remap_image,
    resize_image,
)


@pytest.mark.parametrize("channel_shape", [(), (1,), (2,), (3,), (4,), (5,), (768,)], ids=str)
def test_remap_matches_scipy(channel_shape):
    rng = np.random.default_rng(0)
    values = rng.random((9, 12, *channel_shape), np.float32)
    # OpenCV 4 rounds coordinates to 1/32 pixel.
    points = rng.integers(-3 * 32, 15 * 32, (6, 7, 2)) / 32
    indices = np.moveaxis(points[..., ::-1] - 0.5, -1, 0)
    channels = np.moveaxis(np.atleast_3d(values), -1, 0)
    expected = np.stack([ndimage.map_coordinates(plane, indices, order=1, mode="nearest") for plane in channels], -1)
    np.testing.assert_allclose(remap_image(values, points), expected.reshape(6, 7, *channel_shape), atol=1e-5)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [Size(70_000, 2), Size(2, 70_000), Size(9, 7)], ids=str)
def test_remap_at_pixel_centers_is_identity(size, mode):
    image = np.random.default_rng(0).random((size.height, size.width, 3), np.float32)
    np.testing.assert_allclose(remap_image(image, make_pixel_grid(Box(0, 0, *size)), mode), image, atol=1e-5)


@pytest.mark.parametrize("factor", [2, 5, 16])
def test_remap_antialiased_keeps_positions_and_removes_aliasing(factor):
    source, target = Box(0, 0, 640, 640), Box(0, 0, 640 // factor, 640 // factor)
    grid = make_pixel_grid(source)
    # Two channels hold the coordinates, and the third has stripes at the Nyquist frequency.
    image = np.dstack([grid / 640, grid[..., 0].astype(int) % 2]).astype(np.float32)
    points = transform_points(get_box_transform(target, source), make_pixel_grid(target))
    result = remap_antialiased(image, points)[2:-2, 2:-2]
    assert np.abs(result[..., :2] * 640 - points[2:-2, 2:-2]).max() < 0.1 * factor
    assert np.abs(result[..., 2] - 0.5).max() < 0.05


@pytest.mark.parametrize("channel_shape", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("size", [Size(100, 60), Size(25, 20), Size(80, 20)], ids=str)
def test_resize_keeps_pixel_centers_aligned(size, channel_shape):
    image = apply_gaussian_blur(np.random.default_rng(0).random((30, 40, *channel_shape)), 3)
    points = make_pixel_grid(Box(0, 0, *size)) * Size(40, 30).xy / size.xy
    np.testing.assert_allclose(resize_image(image, size)[3:-3, 3:-3], remap_image(image, points)[3:-3, 3:-3], atol=4e-3)


@pytest.mark.parametrize(("centered", "expected_rows"), [(True, [3, 4]), (False, [0, 1])])
def test_letterbox_pads_with_fill(centered, expected_rows):
    expected = np.full((8, 8, 3), 0.5)
    expected[expected_rows] = 1
    result = letterbox_image(np.ones((4, 16, 3), np.float32), Size(8, 8), 0.5, centered=centered)
    np.testing.assert_allclose(result, expected, atol=1e-6)
