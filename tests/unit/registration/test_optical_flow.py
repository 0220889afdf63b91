import numpy as np

from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import make_pixel_grid, remap_image
from critic_core.registration.optical_flow import FlowField, PyramidLevel, refine_flow


def test_refine_flow_recovers_warp_of_relit_image():
    moving = apply_gaussian_blur(np.random.default_rng(0).random((128, 192, 3), np.float32), 1.5)
    points = make_pixel_grid(Box.from_image(moving))
    truth = points + np.stack([3 * np.sin(points[..., 1] / 50), 2 * np.cos(points[..., 0] / 60)], -1)
    fixed = remap_image(moving, truth) * (0.5 + points[..., :1] / 400)
    field = refine_flow(
        fixed,
        moving,
        FlowField.identity(Size.from_image(moving)),
        [PyramidLevel(2, 8, 3, 1), PyramidLevel(1, 12, 2, 1)],
    )
    inner = np.s_[16:-16, 16:-16]
    assert np.abs(field.forward(points) - truth)[inner].mean() < 0.5
    assert np.abs(field.backward(field.forward(points)) - points)[inner].max() < 0.05
