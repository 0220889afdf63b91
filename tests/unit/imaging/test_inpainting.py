import cv2
import numpy as np
import pytest

from critic_core.imaging.inpainting import inpaint_push_pull

GRADIENT = np.broadcast_to(np.linspace(0.3, 0.8, 61, dtype=np.float32)[:, None], (45, 61, 3))
KNOWN = np.ones((45, 61), bool)
KNOWN[15:27, 20:36] = False


def test_inpaint_continues_gradient_and_keeps_known_pixels():
    result = inpaint_push_pull(GRADIENT * KNOWN[..., None], KNOWN)
    np.testing.assert_array_equal(result[KNOWN], GRADIENT[KNOWN])
    np.testing.assert_allclose(result, GRADIENT, atol=0.015)


@pytest.mark.parametrize("method", [cv2.INPAINT_NS, cv2.INPAINT_TELEA])
def test_inpaint_has_lower_error_on_gradient_than_opencv(method):
    masked = GRADIENT * KNOWN[..., None]
    opencv_result = cv2.inpaint(np.round(masked * 255).astype(np.uint8), (~KNOWN).astype(np.uint8), 3, method) / 255
    assert np.abs(inpaint_push_pull(masked, KNOWN) - GRADIENT).max() < np.abs(opencv_result - GRADIENT).max() / 4
