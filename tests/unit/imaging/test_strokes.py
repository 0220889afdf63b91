import numpy as np

from critic_core.imaging.strokes import compute_stroke_response, select_components


def make_gradient():
    return np.broadcast_to(np.linspace(0.5, 0.9, 61, dtype=np.float32)[:, None], (45, 61, 3)).copy()


def test_stroke_response_marks_stroke_and_ignores_shading():
    image = make_gradient()
    stroke = np.zeros((45, 61), bool)
    stroke[15:30, 29:32] = True
    image[stroke] = 0.1
    region = np.pad(np.ones((25, 41), bool), 10)
    np.testing.assert_array_equal(compute_stroke_response(image, region, 8) > 0.2, stroke)


def test_select_components_drops_component_mostly_outside_region():
    strokes = np.array([[1, 1, 0, 1, 1, 1, 1]], bool)
    region = np.array([[1, 1, 1, 1, 0, 0, 0]], bool)
    assert select_components(strokes, region).tolist() == [[1, 1, 0, 0, 0, 0, 0]]
