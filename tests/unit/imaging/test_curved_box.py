import numpy as np

from critic_core.imaging.curved_box import CurvedBox, make_local_grid
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import make_pixel_grid

CURVED_BOX = CurvedBox((50, 40), 0.4, 80, 16, 0.003)


def test_local_coordinates_invert_image_coordinates():
    local_points = make_local_grid(Size(7, 3))
    round_trip = CURVED_BOX.to_local_coordinates(CURVED_BOX.to_image_coordinates(local_points))
    np.testing.assert_allclose(round_trip, local_points, atol=1e-5)


def test_grid_of_axis_aligned_box_is_its_pixel_grid():
    box = Box(3, 5, 43, 21)
    np.testing.assert_allclose(CurvedBox.from_box(box).make_grid(16), make_pixel_grid(box), atol=1e-4)


def test_rotate_180_reverses_grid():
    np.testing.assert_allclose(CURVED_BOX.rotate_180().make_grid(8), CURVED_BOX.make_grid(8)[::-1, ::-1], atol=1e-4)
