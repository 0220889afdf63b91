"""Input definitions that several nodes share. Saved workflows store widget values by position, so order is fixed."""

from comfy_api.latest import io

from ...critic_core import defaults
from .socket_types import VLM

_BOX_FORMAT = "as x0, y0, x1, y1 in pixels, with ; between boxes"


def create_image_inputs() -> list[io.Input]:
    view = io.Image.Input("view", tooltip="Another view of the same product, of any size.")
    return [
        io.Image.Input("image", tooltip="The generated image, or a batch or list of them."),
        io.Image.Input(
            "reference",
            tooltip="A photo of the real product, at full resolution. A batch or a list is several views of one "
            "product, except that a list as long as the list of images gives each image its own reference.",
        ),
        create_reference_mask_input(),
        io.Mask.Input("mask", optional=True, tooltip="The defects. Replaces detection. A blank mask is ignored."),
        io.BoundingBox.Input(
            "bounding_boxes",
            optional=True,
            force_input=True,
            socketless=False,
            tooltip="The defects, from another node. Replaces detection.",
        ),
        create_vlm_input("Its boxes are added to the detector's, after a check against the reference."),
        io.Autogrow.Input(
            "more_views",
            io.Autogrow.TemplatePrefix(view, "view", min=0, max=defaults.MAX_VIEWS - 1),
            optional=True,
            tooltip="More views of the same product. JoinImageWithAlpha passes a view's transparency.",
        ),
    ]


def create_reference_mask_input() -> io.Input:
    tooltip = "The MASK from the reference's LoadImage, which is 1 where the reference is transparent."
    return io.Mask.Input("reference_mask", optional=True, tooltip=tooltip)


def create_detection_inputs() -> list[io.Input]:
    return [
        io.Float.Input(
            "sensitivity",
            default=defaults.SENSITIVITY,
            min=0,
            max=1,
            step=0.05,
            tooltip="A higher value finds subtler defects, and gives more false positives.",
        ),
        _create_text_input("boxes", f"The defects, {_BOX_FORMAT}. Replaces detection."),
        _create_text_input(
            "part", "A part to correct, such as 'the logo on the cap'. Needs a VLM. boxes and mask take precedence."
        ),
    ]


def create_decision_inputs() -> list[io.Input]:
    return [
        io.Mask.Input(
            "image_mask",
            optional=True,
            tooltip="The MASK from the generated image's LoadImage. Its transparency is kept in the result, and areas "
            "painted in the mask editor are added to the findings.",
        ),
        io.Mask.Input("add_mask", optional=True, tooltip="Defects to add to the findings."),
        _create_text_input("add_boxes", f"Defects to add to the findings, {_BOX_FORMAT}."),
        _create_text_input("reject_boxes", "Boxes whose findings are dropped and whose pixels no repair changes."),
        _create_text_input("accept_boxes", "Boxes whose doubtful findings and rolled-back repairs are applied."),
        _create_text_input(
            "corner_pins",
            "Four corresponding points in each image, for a label that registration misses, as JSON: "
            '[{"generated": [[x, y], ...], "reference": [[x, y], ...], "view": 0}].',
        ),
    ]


def create_localization_inputs() -> list[io.Input]:
    return [
        _create_text_input(
            "reference_boxes",
            f"Where each finding is in the reference, in order, {_BOX_FORMAT}. null leaves one to registration.",
        ),
        io.Int.Input(
            "reference_view",
            default=0,
            min=0,
            max=defaults.MAX_VIEWS - 1,
            optional=True,
            advanced=True,
            tooltip="The index of the view that reference_boxes refers to.",
        ),
    ]


def create_resolution_input() -> io.Input:
    return io.Int.Input(
        "resolution",
        default=defaults.RESOLUTION,
        min=defaults.MIN_RESOLUTION,
        max=defaults.MAX_RESOLUTION,
        step=16,
        advanced=True,
        tooltip="The side of a square crop for a diffusion model. Other aspect ratios have the same area.",
    )


def create_feather_input() -> io.Input:
    tooltip = "The width in pixels over which a patch fades out. It lies outside the region, which is fully replaced."
    return io.Int.Input(
        "feather", default=defaults.FEATHER, min=0, max=defaults.MAX_FEATHER, advanced=True, tooltip=tooltip
    )


def create_vlm_input(purpose: str) -> io.Input:
    return VLM.Input("vlm", optional=True, tooltip=f"From CriticVLM. {purpose}")


def _create_text_input(name: str, tooltip: str) -> io.Input:
    return io.String.Input(name, default="", optional=True, advanced=True, tooltip=tooltip)
