"""Draws the README's before and after image and the workflows' thumbnails, and captures the review widget."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont, ImageOps
from playwright.sync_api import Page
from support.comfyui import browser

from critic_core.api import Critic
from critic_core.imaging.conversion import to_pil
from generate.designs import DESIGNS
from generate.help_pages import REPOSITORY
from generate.workflows import WORKFLOW_DIRECTORY

CAPTION_HEIGHT = 56
BACKGROUND_COLOR = "#15463f"
TEXT_COLOR = "#f6edd8"


def write_illustrations() -> None:
    names = "reference.jpg", "reference_side.jpg", "generated.png"
    reference, side_view, before = (Image.open(REPOSITORY / "samples" / name) for name in names)
    result = Critic().fix(reference, before)
    if result.status != "fixed":
        raise RuntimeError(f"The sample was not fixed: {result.report()}")
    after = to_pil(result.image)
    preview = to_pil(result.preview())
    painted = before.copy()
    ImageDraw.Draw(painted, "RGBA").rounded_rectangle(result.regions[-1].finding.box.pad(12), 32, (255, 40, 40, 130))

    panels = {"Reference": reference, "Generated": before, "Fixed": after}
    _join_panels(panels, (480, 600)).save(REPOSITORY / "docs/images/before_after.jpg", quality=88, subsampling=0)

    # The diffusion workflows show their inputs, because they have not run on real weights.
    thumbnails = {
        "quick_fix": {"Before": before, "After": after},
        "critic": {"Reference": reference, "For the critic": preview},
        "generate_then_critic": {"Generate": reference, "Correct": preview},
        "paint_a_mask": {"Paint": painted, "Reference": reference},
        "agent": {"View 1": reference, "View 2": side_view},
        "klein": {"Reference": reference, "For klein": preview},
        "another_editor": {"For any editor": preview},
    }
    for design in DESIGNS:
        panels = thumbnails[design.name]
        _join_panels(panels, (512 // len(panels), 456)).save(WORKFLOW_DIRECTORY / f"{design.name}.jpg", quality=85)


def capture_review(page: Page) -> None:
    browser.drop_workflow(page, WORKFLOW_DIRECTORY / "quick_fix.json")
    browser.run_workflow(page)
    page.wait_for_timeout(8000)
    page.screenshot(path=REPOSITORY / "docs/images/review_node.jpg", quality=88)


def _join_panels(panels: Mapping[str, Image.Image], panel_size: tuple[int, int]) -> Image.Image:
    """Return the images side by side, each above its caption."""
    width, height = panel_size
    strip = Image.new("RGB", (width * len(panels), height + CAPTION_HEIGHT), BACKGROUND_COLOR)
    for index, (caption, image) in enumerate(panels.items()):
        strip.paste(ImageOps.fit(image, panel_size, Image.Resampling.LANCZOS), (index * width, 0))
        center = (index + 0.5) * width, height + CAPTION_HEIGHT / 2
        ImageDraw.Draw(strip).text(center, caption, TEXT_COLOR, ImageFont.load_default(28), anchor="mm")
    return strip
