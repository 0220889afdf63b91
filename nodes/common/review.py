"""The server side of CriticReview's widget: it applies the stored decisions, and sends the results to display."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypedDict

import folder_paths
import numpy as np
from PIL import Image

from ...critic_core.agent.decisions import apply_decisions, parse_decisions
from ...critic_core.errors import CriticError
from ...critic_core.imaging.alpha import select_background_value
from ...critic_core.imaging.opencv import cv2
from ...critic_core.imaging.types import ImageArray
from ...critic_core.regions import Decisions, Inspection
from ...critic_core.reporting.report import Outcome

UI_KEY = "critic_review"
ID_UI_KEY = "critic_review_id"
DECISION_NAMES = ("add_boxes", "reject_boxes", "accept_boxes", "corner_pins")
PREVIEW_DIRECTORY = "imagecritic"
# Previews are JPEG, because a large PNG takes several seconds to encode.
PREVIEW_QUALITY = 96


class ServerFile(TypedDict):
    """The parameters of `GET /view`."""

    filename: str
    subfolder: str
    type: str


@dataclass(frozen=True, eq=False, kw_only=True)
class ReviewedInspection(Inspection):
    """An inspection that passed a CriticReview. Later stages copy it with `replace`, which keeps these fields."""

    review_id: str
    image_id: str
    before_file: ServerFile
    reference_files: tuple[ServerFile, ...]


@dataclass(frozen=True, eq=False)
class Review:
    """One execution of a CriticReview. The widget shows the results that carry its `id`."""

    decisions_by_image_id: dict[str, dict[str, Any]]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_json(cls, text: str) -> Self:
        expected = f'Expected {{"IMAGE_ID": {{...}}}} with any of the keys {", ".join(DECISION_NAMES)}'
        try:
            value = json.loads(text.strip() or "{}")
        except json.JSONDecodeError as error:
            raise CriticError(f"decisions: invalid JSON ({error.msg}). {expected}.") from None
        if not isinstance(value, dict) or not all(
            isinstance(decisions, dict) and decisions.keys() <= set(DECISION_NAMES) for decisions in value.values()
        ):
            raise CriticError(f"decisions: {expected}, got {text[:200]}.")
        return cls(value)

    def apply_to(self, inspection: Inspection) -> ReviewedInspection:
        """Apply the decisions that were made on this image, in addition to those that `inspection` has."""
        before_file = _save_preview(inspection.generated)
        image_id = Path(before_file["filename"]).stem
        stored_values = self.decisions_by_image_id.get(image_id, {})
        decisions = parse_decisions(inspection.generated, inspection.references, **stored_values)
        merged = Decisions(**{name: getattr(inspection.decisions, name) + new for name, new in vars(decisions).items()})
        inspection = replace(apply_decisions(inspection, decisions), decisions=merged)
        review_fields: dict[str, Any] = {
            "review_id": self.id,
            "image_id": image_id,
            "before_file": before_file,
            "reference_files": tuple(map(_save_preview, inspection.references)),
        }
        return ReviewedInspection(**vars(inspection) | review_fields)


def format_review_item(inspection: ReviewedInspection, outcome: Outcome) -> str:
    """Return what the widget needs to show `outcome`. It is JSON text, as ComfyUI counts a dict as an output file."""
    item = {
        "review_id": inspection.review_id,
        "image_id": inspection.image_id,
        "report": outcome.report(),
        "before": inspection.before_file,
        "after": _save_preview(outcome.image) if outcome.engine else None,
        "references": inspection.reference_files,
    }
    return json.dumps(item)


def _save_preview(pixels: ImageArray) -> ServerFile:
    """Write `pixels` to ComfyUI's temp directory at full resolution, named by the hash of its 8-bit values."""
    # Unlike `to_pil`, this allocates no float arrays, which take seconds for a large image.
    samples = np.asarray(cv2.multiply(pixels, (255,) * 4, dtype=cv2.CV_8U))
    digest = hashlib.sha256(repr(samples.shape).encode())
    digest.update(samples.data)
    path = Path(folder_paths.get_temp_directory(), PREVIEW_DIRECTORY, f"{digest.hexdigest()[:16]}.jpg")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(samples)
        if image.mode == "RGBA":
            background = Image.new("RGB", image.size, (round(255 * select_background_value(pixels)),) * 3)
            image = Image.composite(image, background, image)
        image.save(path, quality=PREVIEW_QUALITY, subsampling=0)
    return {"filename": path.name, "subfolder": PREVIEW_DIRECTORY, "type": "temp"}
