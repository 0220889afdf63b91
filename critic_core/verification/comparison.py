"""Registers the reference to one region afresh, so that a misplaced patch cannot agree with itself."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..crops import crop_opaque
from ..imaging.affine import transform_points
from ..imaging.correlation import compute_ncc
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.morphology import compute_distance_transform, get_bounding_box
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid, remap_image, resize_image
from ..imaging.types import BinaryMask, ImageArray
from ..regions import Finding, Inspection, rasterize_findings
from ..registration.template_matching import (
    apply_band_pass,
    estimate_smooth_flow,
    generate_tilts,
    match_template,
    refine_affine,
)
from ..transfer.reference_warp import (
    WorkingFrame,
    create_curved_map,
    estimate_background_color,
    estimate_line_height,
    get_source_mask,
    sample_reference,
)

# A weaker band-passed signal is noise.
MIN_CONTRAST = 0.012
# A generative corrector draws the right word across the width of the wrong one.
WIDTH_RATIOS = (0.66, 0.8, 1.25, 1.5)
STROKE_SIGMA = 1.3


@dataclass(frozen=True, eq=False)
class RegisteredImage:
    """The region before or after a repair, with the reference aligned to it. All arrays cover the working frame."""

    image: ImageArray
    reference: ImageArray
    # The band-passed `image` and `reference`.
    strokes: ImageArray
    reference_strokes: ImageArray
    # Where the finding's reference box lands.
    content_mask: BinaryMask
    # The position of the print relative to the finding's correspondence.
    offset: NDArray[np.float64]
    # The point of the reference view that each pixel shows.
    reference_points: NDArray[np.float32]


class RegionComparison:
    """One located finding in its working frame."""

    def __init__(self, inspection: Inspection, finding: Finding, painted_box: Box | None = None) -> None:
        assert finding.source
        self.inspection = inspection
        self.finding = finding
        self.source = finding.source
        box = finding.box.pad(max(12, round(1.2 * estimate_line_height(finding))))
        box = Box.union([box, painted_box.pad(4) if painted_box else box])
        self.frame = WorkingFrame.from_finding(finding, box.intersect(Box.from_image(inspection.generated)))
        self.line_height = self.frame.line_height
        self.finding_mask = self.frame.resize_mask(rasterize_findings([finding], self.frame.box))
        self.visible_mask = ~self.frame.resize_mask(~inspection.get_surface_mask(self.frame.box))
        self.background_color = estimate_background_color(inspection.generated, finding)
        self._points = create_curved_map(self.source)(self.frame.make_grid())
        layout = sample_reference(inspection.references[self.source.view], self._points, self.background_color)
        # In an enlarged frame, the reference has detail that the image's pixels cannot hold.
        self.layout = apply_gaussian_blur(layout, 0.35 * max(self.frame.scale**2 - 1, 0) ** 0.5)
        self._layout_strokes = apply_band_pass(self.layout, STROKE_SIGMA)
        self._content_mask = get_source_mask(self.source, self._points)
        self.finding_distance = compute_distance_transform(self.finding_mask)
        self.stroke_mask = self.finding_distance <= 0.15 * self.line_height

    @cached_property
    def before(self) -> RegisteredImage:
        return self.register_image(crop_opaque(self.inspection.generated, self.frame.box))

    def register_image(self, crop: ImageArray) -> RegisteredImage:
        """Align the reference to `crop`, which covers `frame.box`."""
        image = resize_image(crop, self.frame.size)
        strokes = apply_band_pass(image, STROKE_SIGMA)
        mask = self.stroke_mask
        # A plain surface would match any plain part of the reference.
        if min(self.measure_strength(strokes), self.measure_strength(self._layout_strokes)) < MIN_CONTRAST:
            return RegisteredImage(
                image, self.layout, strokes, self._layout_strokes, self._content_mask, np.zeros(2), self._points
            )
        box = get_bounding_box(mask)
        radius = Size(*(round(max(0.6 * self.line_height, 0.15 * length)) for length in box.size))
        linears = [np.diag([ratio, 1]) for ratio in WIDTH_RATIOS]
        if self.source.control_points is None:
            linears += generate_tilts(self.finding.box.size)
        transform = match_template(strokes, self._layout_strokes, mask, radius, linears)
        transform = refine_affine(strokes, self._layout_strokes, mask, transform, 0.3 * self.line_height)
        grid = make_pixel_grid(Box.from_image(image))
        points = transform_points(transform, grid)
        warped = remap_image(self._layout_strokes, points)
        for sigma in (0.8 * self.line_height, 0.4 * self.line_height):
            bent_points = remap_image(points, grid + estimate_smooth_flow(strokes, warped, mask, sigma)[0])
            bent = remap_image(self._layout_strokes, bent_points)
            before, after = (compute_ncc(strokes[mask], each[mask], zero_mean=False) for each in (warped, bent))
            if after > before:
                points, warped = bent_points, bent
            if after > 0.97:
                break
        reference = remap_image(self.layout, points, "bicubic")
        content_mask = remap_image(self._content_mask, points) > 0.5
        center = np.array([box.center])
        offset = (center - transform_points(transform, center))[0]
        reference_strokes = apply_band_pass(reference, STROKE_SIGMA)
        reference_points = remap_image(self._points, points)
        return RegisteredImage(image, reference, strokes, reference_strokes, content_mask, offset, reference_points)

    def measure_strength(self, strokes: ImageArray) -> float:
        """Return the root mean square of band-passed `strokes` around the finding."""
        return float(cv2.norm(strokes, cv2.NORM_L2, self.stroke_mask.view(np.uint8)) / self.stroke_mask.sum() ** 0.5)
