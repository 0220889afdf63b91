import numpy as np
import pytest
from support.drawing import draw_bottle, render_reference

from critic_core.imaging.affine import transform_points
from critic_core.imaging.conversion import from_pil
from critic_core.imaging.geometry import Box
from critic_core.imaging.opencv import cv2
from critic_core.registration.keypoints import detect_keypoints, propose_keypoint_poses


@pytest.mark.parametrize(
    "matrix", [[[-0.3, 0.4, 350], [-0.4, -0.3, 700]], [[-0.6, 0, 600], [0, 0.6, 50]]], ids=["rotated", "mirrored"]
)
def test_best_keypoint_pose_recovers_the_transform(matrix):
    reference, matrix = from_pil(render_reference(draw_bottle())), np.array(matrix)
    generated = cv2.warpAffine(reference, matrix, (800, 800), borderValue=(1, 1, 1))
    best, *_ = propose_keypoint_poses(*(detect_keypoints(image, 600**2) for image in (reference, generated)), 650)
    corners = Box(200, 400, 600, 900).corners
    assert np.abs(transform_points(best.matrix, corners) - transform_points(matrix, corners)).max() < 5
