"""Detection of text lines as curved boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..imaging.conversion import to_gray
from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box
from ..imaging.morphology import find_components
from ..imaging.resampling import make_pixel_grid
from ..imaging.types import ImageArray, Mask
from ..model_store import ModelStore
from ..models.loaders import load_text_detector
from ..utils.progress import check_cancelled
from .preprocessing import to_network_input
from .recognition import TextLine

# Returns the RGB pixels at a (height, width, 2) grid of points.
ImageSampler = Callable[[NDArray], ImageArray]

MAX_LINES = 120
_MAX_SMALL_TEXT_HEIGHT = 16
_PIXEL_THRESHOLD = 0.3
_MIN_MEAN_PROBABILITY = 0.55
_MIN_CORE_AREA = 12
_UNCLIP_RATIO = 1.6


def detect_text_boxes(models: ModelStore, image: ImageArray, scale: NDArray | float = 1.0) -> list[CurvedBox]:
    """Return the `MAX_LINES` largest text lines, top to bottom, with coordinates multiplied by `scale`.

    `image` is RGB, and its sides are multiples of 32.
    """
    check_cancelled()
    probabilities = models.get(load_text_detector)(to_network_input(image))[0].cpu().numpy()
    curved_boxes = []
    for box, core in find_components(probabilities > _PIXEL_THRESHOLD):
        if core.sum() >= _MIN_CORE_AREA and probabilities[box.slices][core].mean() > _MIN_MEAN_PROBABILITY:
            curved_boxes.append(_fit_curved_box((np.argwhere(core)[:, ::-1] + box[:2] + 0.5) * scale))
    largest = sorted(curved_boxes, key=lambda curved_box: -curved_box.length * curved_box.height)[:MAX_LINES]
    return sorted(largest, key=lambda curved_box: curved_box.center[::-1])


def detect_small_text(
    models: ModelStore, frame: Box, known_lines: Sequence[TextLine], sample_image: ImageSampler
) -> list[CurvedBox]:
    """Detect at twice the resolution of `frame`, and return the small lines that no confident known line covers."""
    enlarged = sample_image(make_pixel_grid(Box(0, 0, 2 * frame.width, 2 * frame.height)) / 2)
    confident_boxes = [line.curved_box for line in known_lines if line.confidence > 0.9]
    return [
        curved_box
        for curved_box in detect_text_boxes(models, enlarged, 0.5)
        if curved_box.height < _MAX_SMALL_TEXT_HEIGHT
        and not any(other.contains_points(np.array(curved_box.center)) for other in confident_boxes)
    ]


def lift_shadows(mask: Mask, image: ImageArray) -> ImageArray:
    """Apply a gamma in [0.6, 1] that moves the median luma within `mask` towards 0.35.

    Without it, the detector misses dim text on a dark product beside a bright background.
    """
    median_luma = np.median(to_gray(image[::4, ::4])[mask[::4, ::4] >= mask.max() / 2]).clip(0.01, 0.99)
    return np.power(image.clip(0, 1), np.clip(np.log(0.35) / np.log(median_luma), 0.6, 1), dtype=np.float32)


def _fit_curved_box(core_points: NDArray) -> CurvedBox:
    """Fit a curved box to the shrunken core that the network marks, and expand it to the whole line."""
    centroid = core_points.mean(0)
    variances, axes = np.linalg.eigh(np.cov(core_points.T))
    angle = float(np.arctan(axes[1, 1] / (axes[0, 1] or 1e-9)))
    # A single upright character is taller than wide, so a vertical line needs a larger elongation.
    if variances[1] < variances[0] * (9 if abs(angle) > 1 else 2.5):
        angle = 0.0
    # Its local coordinates are in pixels.
    principal_frame = CurvedBox(tuple(centroid), angle, 2, 2)
    along, across = principal_frame.to_local_coordinates(core_points).T
    bend = float(np.polyfit(along, across, 2)[0]) if variances[1] > 25 * variances[0] else 0.0
    top, bottom = np.percentile(across - bend * along**2, [1, 99]).tolist()
    left, right = float(along.min()), float(along.max())
    length, height = right - left + 1, bottom - top + 1
    expansion = _UNCLIP_RATIO * length * height / (length + height)
    x, y = principal_frame.to_image_coordinates(np.array([left + right, top + bottom]) / 2).tolist()
    return CurvedBox((x, y), angle, length + expansion, height + expansion, bend)
