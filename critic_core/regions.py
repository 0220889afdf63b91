"""The immutable values that pass from stage to stage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from . import defaults
from .imaging.affine import get_box_transform
from .imaging.geometry import Box, Size
from .imaging.resampling import make_pixel_grid, remap_image
from .imaging.types import BinaryMask, ImageArray, Mask
from .model_store import ModelStore, get_default_store

Kind = Literal["text", "appearance", "invented", "missing", "given"]
Status = Literal["clean", "defects", "fixed", "needs_review", "no_match", "error"]
ElementState = Literal["matches", "defective", "not_visible", "unverified"]
Decision = Literal["added", "accepted", "pinned"]


@dataclass(frozen=True, eq=False)
class Correspondence:
    """The reference view and box that a finding corresponds to, and the map from the generated image to that view."""

    view: int
    box: Box
    # The 2x3 transform from generated to reference coordinates. It is valid only near the finding.
    to_reference: NDArray[np.float64]
    # Measured rows of (generated x, generated y, reference x, reference y), which follow the curved surface.
    control_points: NDArray[np.float32] | None = None

    @classmethod
    def from_boxes(cls, generated_box: Box, view: int, box: Box) -> Correspondence:
        """For a reference box that a person or a VLM chose."""
        return cls(view, box, get_box_transform(generated_box, box))


@dataclass(frozen=True, eq=False)
class Finding:
    """One wrong line, word mark or emblem."""

    box: Box
    kind: Kind
    score: float
    reason: str
    # The size of `box`; None means all of it.
    outline: Mask | None = None
    read: str | None = None
    expected: str | None = None
    source: Correspondence | None = None
    # A doubtful finding is reported for review and never painted.
    doubtful: bool = False
    # The user's first decision on this finding.
    decision: Decision | None = None
    # An optional finding is not a defect. It is reported only if it is repainted, and cannot cause `needs_review`.
    optional: bool = False

    @property
    def mask(self) -> Mask:
        return np.ones((self.box.height, self.box.width), np.float32) if self.outline is None else self.outline


@dataclass(frozen=True, eq=False)
class Element:
    """The result of checking one text line or graphic of the reference on one instance of the product."""

    # Where the element is expected in the generated image. Empty where that is outside the image.
    box: Box
    reference_view: int
    reference_box: Box
    kind: Literal["text", "graphic"]
    state: ElementState
    # Why it is not `matches`, and what the user can do about it.
    reason: str = ""
    expected: str | None = None
    # None where it was not compared.
    defect_probability: float | None = None
    # None where it was not registered.
    source: Correspondence | None = None


@dataclass(frozen=True, eq=False)
class Surface:
    """The visible surface of one product instance in the generated image."""

    box: Box
    # Covers `box`, at any resolution.
    mask: Mask

    def get_mask(self, box: Box) -> BinaryMask:
        """Return the mask for the pixels of `box`."""
        scale = Size.from_image(self.mask).xy / self.box.size.xy
        return remap_image(np.pad(self.mask, 1), (make_pixel_grid(box) - self.box[:2]) * scale + 1) > 0.5


@dataclass(frozen=True)
class CornerPin:
    """Four corresponding (x, y) points in the generated image and in one reference view."""

    generated: tuple[tuple[float, float], ...]
    reference: tuple[tuple[float, float], ...]
    view: int = 0


@dataclass(frozen=True)
class Decisions:
    """The user's overrides, in pixels of the generated image."""

    add_boxes: tuple[Box, ...] = ()
    reject_boxes: tuple[Box, ...] = ()
    accept_boxes: tuple[Box, ...] = ()
    corner_pins: tuple[CornerPin, ...] = ()
    # The findings of `add_boxes`, then those of a painted mask.
    added: tuple[Finding, ...] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True, eq=False)
class Inspection:
    """A generated image, its reference views at full resolution, and its findings."""

    generated: ImageArray
    references: tuple[ImageArray, ...]
    status: Status
    findings: tuple[Finding, ...] = ()
    # Why the status is what it is, where the findings do not say.
    reason: str = ""
    # The box of the product in the generated image, if registration found it.
    subject: Box | None = None
    # The state of every element of the reference. Empty where given regions replaced detection.
    elements: tuple[Element, ...] = ()
    # The verified fraction of the visible detail, and the probability that the image has no defect. Both in [0, 1].
    coverage: float | None = None
    fidelity: float | None = None
    # One for each registered instance of the product. Empty where registration was not needed.
    surfaces: tuple[Surface, ...] = ()
    models: ModelStore = field(default_factory=get_default_store)
    # The detector's setting, which also applies to the inspection of a repaired image.
    sensitivity: float = defaults.SENSITIVITY
    # The size of `generated` relative to the input image.
    scale: float = 1.0
    decisions: Decisions = Decisions()
    # Opaque to all but the detector, which reuses its measurements when it inspects a repaired image.
    detector_state: object = field(default=None, repr=False)

    def get_surface_mask(self, box: Box) -> BinaryMask:
        """Return which pixels of `box` show the product, unoccluded. Without registration, all of them."""
        masks = [surface.get_mask(box) for surface in self.surfaces]
        return np.any(masks, 0) if masks else np.ones((box.height, box.width), bool)


@dataclass(frozen=True, eq=False)
class CropPair:
    """What a corrector sees: findings with their context, and the same area of one reference view."""

    findings: tuple[Finding, ...]
    box: Box
    view: int
    reference_box: Box
    # The size at which a model gets both crops.
    size: Size


@dataclass(frozen=True, eq=False)
class Patch:
    """A corrector's proposal for `box` of the generated image, before alignment."""

    findings: tuple[Finding, ...]
    box: Box
    # RGB or RGBA, at any resolution.
    pixels: ImageArray
    engine: str = "external"


@dataclass(frozen=True, eq=False)
class AlignedPatch:
    """A patch that is blended as it is. `pixels` and `opacity` have the size of `box`."""

    findings: tuple[Finding, ...]
    box: Box
    pixels: ImageArray
    opacity: Mask
    engine: str = "external"


@dataclass(frozen=True, eq=False)
class RejectedPatch:
    """The reason why a corrector or the alignment produced no patch for `findings`."""

    findings: tuple[Finding, ...]
    box: Box
    reason: str
    engine: str = "external"


AnyPatch = Patch | AlignedPatch | RejectedPatch


def rasterize_findings(findings: Iterable[Finding], box: Box) -> NDArray[np.bool_]:
    """The findings' outlines within `box`."""
    inside = np.zeros((box.height, box.width), bool)
    for finding in findings:
        part = finding.box.intersect(box)
        if part.area:
            inside[part.relative_to(box).slices] |= finding.mask[part.relative_to(finding.box).slices] > 0
    return inside
