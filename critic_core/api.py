"""The Python API. The command and the CriticAgent node run the same code.

result = Critic().fix("reference.jpg", "generated.png")
result.save("fixed.png")
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from . import defaults, images
from .agent.correction_loop import Coordinator, CorrectionLoop
from .agent.correctors import TRANSFER, Corrector
from .agent.decisions import apply_decisions, parse_decisions
from .agent.engines import cascade, klein, kontext
from .agent.inspection import Assistant, detect_defects, localize_findings
from .agent.scaling import scale_inspection
from .crops import get_correctable_findings
from .detection.annotations import BoxesLike, create_manual_findings, list_boxes
from .detection.corner_pins import CornerPinsLike
from .errors import CriticError
from .formats.psd import encode_psd
from .imaging.geometry import Size
from .imaging.mask_images import extract_mask
from .imaging.types import ImageArray, Mask
from .model_store import ModelStore, get_default_store
from .regions import Inspection
from .reporting.layers import split_repairs
from .reporting.report import Outcome
from .reporting.visualization import draw_preview, draw_sheet, make_layer
from .utils.files import get_file_identity, write_atomically
from .utils.progress import enter_stage
from .utils.validation import check_range, check_view_count
from .vlm import write_tag

__all__ = [
    "TRANSFER",
    "Assistant",
    "Critic",
    "CriticError",
    "Hints",
    "ImageLike",
    "Result",
    "cascade",
    "klein",
    "kontext",
]

ImageLike = str | PathLike[str] | Image.Image | NDArray | images.ImageFile


class Hints(TypedDict, total=False):
    """The options of one image. Boxes are `[x0, y0, x1, y1]` in pixels of the input."""

    # These two replace detection.
    boxes: BoxesLike
    mask: ImageLike | None
    # The name of a part for the VLM to find. `boxes` and `mask` take precedence.
    part: str
    # One for each region, in order. None leaves a region to registration.
    reference_boxes: BoxesLike
    reference_view: int
    # The product's name in a generative corrector's prompt.
    tag: str
    # The user's decisions on the automatic findings.
    add_boxes: BoxesLike
    add_mask: ImageLike | None
    reject_boxes: BoxesLike
    accept_boxes: BoxesLike
    corner_pins: CornerPinsLike
    # For `fix` only: a factor that overrides `Critic.scale`, or the user's own enlargement of the generated image.
    scale: float
    upscaled: ImageLike | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Outcome):
    # The generated image, with the depth, profile and metadata that `save` writes back.
    source: images.ImageFile
    input_paths: tuple[Path, ...] = ()

    def save(self, path: str | PathLike[str]) -> None:
        """Write `image` with the input's depth, alpha, profile and metadata. An input file is never replaced."""
        self._check_output_path(Path(path))
        self.source.write(path, self.image, self.mask)

    def save_psd(self, path: str | PathLike[str]) -> None:
        """Write a Photoshop document with the original, and a masked layer for each repair."""
        self._check_output_path(Path(path))
        write_atomically(Path(path), self.encode_psd())

    def encode_psd(self) -> bytes:
        original = self.source.apply_edit(self.inspection.generated, np.zeros_like(self.mask))
        return encode_psd(original, self.source.apply_edit(self.image, self.mask), split_repairs(self))

    def preview(self) -> ImageArray:
        return draw_preview(self.inspection)

    def sheet(self) -> ImageArray:
        return draw_sheet(self)

    def layer(self) -> ImageArray:
        return make_layer(self)

    def _check_output_path(self, path: Path) -> None:
        if get_file_identity(path) in map(get_file_identity, self.input_paths):
            raise CriticError(f"{path} is one of the inputs. Choose another path.")


@dataclass(frozen=True, kw_only=True)
class Critic:
    corrector: Corrector = TRANSFER
    fallback: Corrector | None = None
    sensitivity: float = defaults.SENSITIVITY
    rounds: int = defaults.ROUNDS
    seed: int = defaults.SEED
    feather: int = defaults.FEATHER
    assistant: Assistant | None = None
    coordinator: Coordinator = field(default_factory=Coordinator)
    models: ModelStore = field(default_factory=get_default_store)
    # The factor by which `fix` enlarges the image.
    scale: float = 1
    # These override the settings of `models`.
    device: torch.device | str | None = None
    dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        check_range("sensitivity", self.sensitivity, 0, 1)
        check_range("rounds", self.rounds, 1, defaults.MAX_ROUNDS)
        check_range("feather", self.feather, 0, defaults.MAX_FEATHER)
        check_range("seed", self.seed, 0, defaults.MAX_SEED)
        check_range("scale", self.scale, 1, defaults.MAX_SCALE)
        if self.device or self.dtype:
            current = self.models
            models = ModelStore(current.directory, self.device or current.device, self.dtype or current.requested_dtype)
            if (models.device, models.requested_dtype) != (current.device, current.requested_dtype):
                object.__setattr__(self, "models", models)

    def check(self, reference: ImageLike | Sequence[ImageLike], generated: ImageLike, **hints: Unpack[Hints]) -> Result:
        """Detect defects and locate them in the reference. Several references are views of one product."""
        if hints.get("upscaled") is not None or hints.get("scale") not in (None, 1):
            raise CriticError("scale and upscaled apply only to Critic.fix.")
        inputs = _Inputs(reference, generated, hints)
        return inputs.create_result(Outcome.from_inspection(self._inspect_inputs(inputs, hints)))

    def fix(self, reference: ImageLike | Sequence[ImageLike], generated: ImageLike, **hints: Unpack[Hints]) -> Result:
        """Check the image, then correct and verify its regions in rounds."""
        inputs = _Inputs(reference, generated, hints)
        scale = self.scale if (requested_scale := hints.get("scale")) is None else requested_scale
        check_range("scale", scale, 1, defaults.MAX_SCALE)
        with enter_stage("detect", 0, 0.5):
            inspection = self._inspect_inputs(inputs, hints)
        with enter_stage("correct", 0.5, 1):
            upscaled = inputs.upscaled.pixels if inputs.upscaled else None
            return inputs.create_result(self.correct(inspection, hints.get("tag") or "", scale, upscaled))

    def correct(
        self, inspection: Inspection, tag: str = "", scale: float | None = None, upscaled: ImageArray | None = None
    ) -> Outcome:
        """Run the part of `fix` that follows detection and localization."""
        inspection = scale_inspection(inspection, scale or self.scale, upscaled)
        loop = CorrectionLoop(self.corrector, self.rounds, self.seed, self.feather, self.fallback, self.coordinator)
        return loop.run(inspection, tag.strip() or self._request_tag(inspection) or defaults.TAG)

    def _inspect_inputs(self, inputs: _Inputs, hints: Hints) -> Inspection:
        with enter_stage("detect", 0, 0.9):
            inspection = detect_defects(
                inputs.generated.pixels,
                inputs.references,
                inputs.manual_findings,
                sensitivity=self.sensitivity,
                models=self.models,
                assistant=self.assistant,
                part=hints.get("part") or "",
            )
        reference_boxes, view = list_boxes(hints.get("reference_boxes")), hints.get("reference_view") or 0
        if inputs.decisions:
            inspection = apply_decisions(inspection, inputs.decisions, reference_boxes, view)
            reference_boxes = []
        inspection = self.coordinator.on_findings(inspection)
        with enter_stage("locate", 0.9, 1):
            inspection = localize_findings(inspection, reference_boxes, view, self.assistant)
        return self.coordinator.on_sources(inspection)

    def _request_tag(self, inspection: Inspection) -> str | None:
        """Return the VLM's name for the product, if the corrector uses one."""
        source = next((finding.source for finding in get_correctable_findings(inspection)), None)
        if self.assistant and "tag" in self.assistant.roles and self.corrector.generative and source:
            return write_tag(self.assistant.model, inspection.references[source.view])
        return None


class _Inputs:
    """The decoded and validated arguments of one call."""

    def __init__(self, reference: ImageLike | Sequence[ImageLike], generated: ImageLike, hints: Hints) -> None:
        if unknown := hints.keys() - Hints.__annotations__.keys():
            raise TypeError(f"Unexpected keyword arguments: {', '.join(sorted(unknown))}")
        self._paths: list[Path] = []
        views = [reference] if isinstance(reference, str) or not isinstance(reference, Sequence) else reference
        check_view_count(len(views))
        self.generated = self._load_image(generated)
        upscaled = hints.get("upscaled")
        self.upscaled = None if upscaled is None else self._load_image(upscaled)
        self.references = tuple(image.pixels for view in views for image in self._load_views(view))
        self.manual_findings = create_manual_findings(
            list_boxes(hints.get("boxes")), self._load_mask(hints.get("mask")), Size.from_image(self.generated.pixels)
        )
        self.decisions = parse_decisions(
            self.generated.pixels,
            self.references,
            add_boxes=hints.get("add_boxes", ()),
            add_mask=self._load_mask(hints.get("add_mask")),
            reject_boxes=hints.get("reject_boxes", ()),
            accept_boxes=hints.get("accept_boxes", ()),
            corner_pins=hints.get("corner_pins") or (),
        )

    def create_result(self, outcome: Outcome) -> Result:
        is_upscaled = self.upscaled and outcome.inspection.generated is self.upscaled.pixels
        source = self.upscaled if self.upscaled and is_upscaled else self.generated
        return Result(**vars(outcome), source=source, input_paths=tuple(self._paths))

    def _load_image(self, value: ImageLike) -> images.ImageFile:
        if isinstance(value, str | PathLike):
            value = images.read(value)
        elif isinstance(value, Image.Image):
            value = images.from_pil_image(value)
        elif isinstance(value, np.ndarray):
            value = images.wrap_array(value)
        elif not isinstance(value, images.ImageFile):
            raise CriticError(f"image: expected a path, a PIL image or a NumPy array, got {type(value).__name__}.")
        if value.path:
            # The working directory can change before `Result.save`.
            self._paths.append(value.path.absolute())
        return value

    def _load_views(self, value: ImageLike) -> list[images.ImageFile]:
        views = images.read_views(value) if isinstance(value, str | PathLike) else [value]
        return [self._load_image(view) for view in views]

    def _load_mask(self, value: ImageLike | None) -> Mask | None:
        if value is None:
            return None
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "bf":
            return value.astype(np.float32, copy=False)
        return extract_mask(self._load_image(value).pixels, self.generated.pixels)
