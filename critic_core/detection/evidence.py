"""The measurements of one element, from which its state is decided."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Evidence:
    """The defaults describe a sharp, correct, fully visible line."""

    # Whether the reference's text is legible, and whether the text detector found the element at all.
    is_line: bool = True
    is_text: bool = True
    # Whether it was found in the generated image, at a position that no element of the reference explains.
    is_extra: bool = False
    expected: str | None = None
    read: str | None = None
    # In pixels of the generated image: a line's height or a graphic's mean side, and the area of its visible strokes.
    size: float = 24.0
    visible_detail: float = 1000.0
    # The same size in pixels of the reference.
    reference_size: float = 48.0
    # The fractions of the reference's strokes that face the camera inside both images, and that are also unoccluded.
    in_view_fraction: float = 1.0
    visible_fraction: float = 1.0
    # The print classifier's logit in each image.
    print_logit: float = 4.0
    generated_print_logit: float = 4.0
    # The stroke contrast in the reference, and the generated one relative to it, corrected for exposure and blur.
    contrast: float = 0.6
    contrast_ratio: float = 1.0
    # The reference's sharpness relative to the generated image's.
    sharpness_ratio: float = 1.0
    # The correlation of the crops as aligned, and without the local deformation of the alignment.
    correlation: float = 0.95
    rigid_correlation: float = 0.9
    # How much the colors behind the strokes differ, and how similar the matched patches around the element are.
    background_distance: float = 0.0
    context_similarity: float = 0.9
    # How much the generated patches at the element resemble the product, relative to its other patches.
    surface_similarity: float = 1.0
    # The product's rotation about its vertical axis, in degrees, or 0 if it is negligible.
    yaw: float = 0.0
    # The fraction of strokes with opposite hues.
    hue_mismatch: float = 0.0
    # Whether the print is darker than its background in one image and lighter in the other.
    is_inverted: bool = False
    # The change detector's highest local logit, and its mean probability over the strokes.
    peak_logit: float = -6.0
    mean_probability: float = 0.0
    # See `TextComparison`. `edit_logit` is the change detector's logit at the most certain character edit.
    text_log_ratio: float = 0.0
    text_similarity: float = 1.0
    edit_logit: float = -8.0

    @property
    def is_well_aligned(self) -> bool:
        """Whether a local difference cannot be due to misalignment, or to aliasing in tiny print."""
        # An occluder or the image border also distorts the alignment beside it.
        min_correlation = 0.65 if self.visible_fraction > 0.9 else 0.88
        return self.correlation > min_correlation and not self.yaw and self.size >= 8
