"""The nine curation steps for one sample."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, TypedDict

import numpy as np
from numpy.random import Generator

from ... import defaults, vlm
from ...compositing.blending import blend_patches
from ...compositing.patch_alignment import align_patch
from ...crops import cut, plan_crops
from ...detection.detector import inspect_image
from ...imaging.alpha import flatten_alpha
from ...imaging.buckets import get_buckets, get_nearest_bucket
from ...imaging.filters import apply_gaussian_blur
from ...imaging.geometry import Box, Size
from ...imaging.morphology import get_bounding_box
from ...imaging.resampling import resize_image
from ...imaging.types import ImageArray, Mask
from ...kontext.backend import Backend
from ...kontext.corrector import SamplingConfig
from ...kontext.prompt import PromptTemplate
from ...model_store import ModelStore
from ...regions import Correspondence, Finding, Inspection, Patch, RejectedPatch
from ..triplets import Triplet
from .models import Inpainter, SceneGenerator, Segmenter
from .procedural import Scene, create_staged_scene, create_synthetic_scene, distort_region, measure_sharpness

# Fractions of the subject's area.
MIN_DEGRADED_FRACTION = 0.2
MAX_DEGRADED_FRACTION = 0.7
MIN_SHARPNESS = 1.25
# A fraction of the image's area.
MIN_SUBJECT_FRACTION = 0.02
# Within the degraded region: the fraction of visibly changed pixels, and the mean low-frequency color change.
MIN_CHANGED_FRACTION = 0.005
MAX_COLOR_CHANGE = 0.2

_LOCATION_PROMPTS = (
    "on a kitchen counter",
    "on a shop shelf",
    "on a wooden desk",
    "on a picnic blanket",
    "held in a person's hand",
    "on wet stones by the sea",
)
_LIGHTING_PROMPTS = ("soft daylight", "warm evening light", "bright studio light", "cool neon light")
_INPAINTING_PROMPTS = ("English lettering", "Chinese lettering", "a brand logo", "")

# These values are stored in dropped/NAME.json.
Step = Literal["read", "quality", "tag", "ground", "segment", "verify", "degrade", "filter", "enhance"]


class SampleRecord(TypedDict, total=False):
    """The contents of record.json. It is empty for a sample that was only enhanced."""

    tag: str
    degraded_box: list[int]
    degraded_share: float


class SampleDroppedError(Exception):
    def __init__(self, step: Step, reason: str) -> None:
        super().__init__(reason)
        self.step: Step = step


@dataclass(frozen=True, kw_only=True)
class CurationConfig:
    """A step whose model is None runs procedurally. Without a `critic`, targets are not enhanced."""

    models: ModelStore
    resolution: int = defaults.RESOLUTION
    tag: str | None = None
    scene_generator: SceneGenerator | None = None
    vlm_model: vlm.Vlm | None = None
    segmenter: Segmenter | None = None
    inpainter: Inpainter | None = None
    critic: Backend | None = None
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def curate_sample(
    config: CurationConfig, reference: ImageArray | None, generated: ImageArray | None, rng: Generator
) -> tuple[Triplet, SampleRecord]:
    """Build one triplet, or raise `SampleDroppedError`. A `reference` or `generated` that is None is synthesized."""
    scene = _create_scene(config, reference, generated, rng)
    _check_quality(config, scene.target)
    tag = config.tag or _write_tag(config, scene.reference)
    subject = _segment_subject(config, scene, tag)
    box, degraded_fraction = _sample_degraded_box(subject, rng)
    degraded_mask = subject * _rasterize_box(box, scene.target)
    # An inpainter's VAE also changes the pixels outside its mask, so only the masked pixels are taken.
    degraded = np.where(degraded_mask[..., None] > 0, _degrade_scene(config, scene, box, rng), scene.target)
    _check_degradation(config, scene.target, degraded, degraded_mask)
    triplet = Triplet(scene.reference, degraded, scene.target, subject, PromptTemplate.from_tag(tag))
    record = SampleRecord(tag=tag, degraded_box=list(box), degraded_share=round(degraded_fraction, 3))
    return enhance_target(config, triplet) if config.critic else triplet, record


def enhance_target(config: CurationConfig, triplet: Triplet) -> Triplet:
    """Return `triplet` with the subject of its target redrawn by `config.critic`."""
    assert config.critic
    is_subject = triplet.subject > 0.5
    if not (box := get_bounding_box(is_subject)).area:
        raise SampleDroppedError("enhance", "the mask is empty")
    source = Correspondence.from_boxes(box, 0, Box.from_image(triplet.reference))
    finding = Finding(box, "given", 1, "the subject", is_subject[box.slices].astype(np.float32), source=source)
    inspection = Inspection(triplet.target, (triplet.reference,), "defects", (finding,), models=config.models)
    (pair,) = plan_crops(inspection, config.resolution, context=0.2)
    reference_crop, target_crop = cut(inspection, pair)
    crop_triplet = replace(triplet, reference=reference_crop, degraded=target_crop)
    corrected = crop_triplet.correct_degraded(config.critic, config.sampling)
    patch = align_patch(triplet.target, Patch(pair.findings, pair.box, corrected))
    if isinstance(patch, RejectedPatch):
        raise SampleDroppedError("enhance", patch.reason)
    blended, _ = blend_patches(triplet.target, [patch])
    return replace(triplet, target=np.where(is_subject[..., None], blended, triplet.target))


def _create_scene(
    config: CurationConfig, reference: ImageArray | None, generated: ImageArray | None, rng: Generator
) -> Scene:
    if reference is not None and generated is not None:
        size = get_nearest_bucket(Size.from_image(generated), config.resolution)
        return Scene(flatten_alpha(reference), resize_image(flatten_alpha(generated), size))
    sizes = [size for size in get_buckets(config.resolution) if max(size) < 1.55 * min(size)]
    size = sizes[rng.integers(len(sizes))]
    if config.scene_generator is None:
        return create_synthetic_scene(rng, size) if reference is None else create_staged_scene(reference, rng, size)
    reference = create_synthetic_scene(rng, size).reference if reference is None else flatten_alpha(reference)
    prompt = (
        f"Show this product {rng.choice(_LOCATION_PROMPTS)}, in {rng.choice(_LIGHTING_PROMPTS)}, large and in sharp "
        "focus. Keep its shape, lettering and logos exactly as they are."
    )
    return Scene(reference, config.scene_generator(reference, prompt, size, int(rng.integers(2**31))))


def _check_quality(config: CurationConfig, image: ImageArray) -> None:
    if measure_sharpness(image) < MIN_SHARPNESS:
        raise SampleDroppedError("quality", "the image has no sharp edges")
    question = "Is the product in this picture sharp, with all of its lettering easy to read?"
    _require_answer(config, "quality", [image], question, True, "the VLM finds the product blurry or unreadable")


def _write_tag(config: CurationConfig, reference: ImageArray) -> str:
    if config.vlm_model is None:
        return defaults.TAG
    if (tag := vlm.write_tag(config.vlm_model, reference)) is None:
        raise SampleDroppedError("tag", "the VLM gave no usable tag")
    return tag


def _segment_subject(config: CurationConfig, scene: Scene, tag: str) -> Mask:
    """Return the binary mask of the product in `scene.target`."""
    mask = _rasterize_box(_ground_subject(config, scene, tag), scene.target) if scene.subject is None else scene.subject
    if config.segmenter and (box := get_bounding_box(mask > 0.5)).area:
        mask = config.segmenter(scene.target, box)
    is_subject = mask > 0.5
    if is_subject.mean() < MIN_SUBJECT_FRACTION:
        raise SampleDroppedError("segment", f"the subject covers {is_subject.mean():.1%} of the image")
    cutout = np.where(is_subject[..., None], scene.target, np.float32(1))[get_bounding_box(is_subject).slices]
    question = "The second picture was cut out of a scene. Is it the whole of the very product in the first picture?"
    reason = "the VLM sees another product, or only a part of it"
    _require_answer(config, "verify", [scene.reference, cutout], question, True, reason)
    return is_subject.astype(np.float32)


def _ground_subject(config: CurationConfig, scene: Scene, tag: str) -> Box:
    if config.vlm_model:
        if box := vlm.ground(config.vlm_model, scene.target, tag):
            return box
        raise SampleDroppedError("ground", f"the VLM gave no box for {tag!r}")
    inspection = inspect_image(scene.target, [scene.reference], models=config.models)
    if inspection.subject is None:
        raise SampleDroppedError("ground", "the product was not found in the image")
    # A model would learn the defects of a target, unless the critic redraws it first.
    if inspection.status != "clean" and not config.critic:
        cause = inspection.findings[0].reason if inspection.findings else inspection.reason
        raise SampleDroppedError("verify", f"the product differs from its reference: {cause}")
    return inspection.subject


def _rasterize_box(box: Box, image: ImageArray) -> Mask:
    mask = np.zeros(image.shape[:2], np.float32)
    mask[box.slices] = 1
    return mask


def _sample_degraded_box(subject: Mask, rng: Generator) -> tuple[Box, float]:
    """Rejection-sample a box that covers an allowed fraction of `subject`. Return the box and the fraction."""
    bounds = get_bounding_box(subject > 0)
    subject_area = subject.sum()
    for _ in range(1000):
        size = np.ceil(rng.uniform(0.3, 1, 2) * bounds.size).astype(int)
        origin = bounds[:2] + rng.integers(np.subtract(bounds.size, size).astype(int) + 1)
        box = Box(*origin.tolist(), *(origin + size).tolist())
        fraction = float(subject[box.slices].sum() / subject_area)
        if MIN_DEGRADED_FRACTION <= fraction <= MAX_DEGRADED_FRACTION:
            return box, fraction
    reason = f"no box covers {MIN_DEGRADED_FRACTION:.0%} to {MAX_DEGRADED_FRACTION:.0%} of the subject"
    raise SampleDroppedError("degrade", reason)


def _degrade_scene(config: CurationConfig, scene: Scene, box: Box, rng: Generator) -> ImageArray:
    if config.inpainter is None:
        return distort_region(scene.target, box, rng) if scene.defective is None else scene.defective
    prompt = str(rng.choice(_INPAINTING_PROMPTS))
    return config.inpainter(scene.target, _rasterize_box(box, scene.target), prompt, int(rng.integers(2**31)))


def _check_degradation(config: CurationConfig, target: ImageArray, degraded: ImageArray, degraded_mask: Mask) -> None:
    difference = degraded - target
    if (np.abs(difference[degraded_mask > 0]).max(-1) > 0.1).mean() < MIN_CHANGED_FRACTION:
        raise SampleDroppedError("filter", "the degradation changed nothing that is visible")
    low_frequencies = apply_gaussian_blur(resize_image(difference / 2 + 0.5, Size(64, 64)), 1) * 2 - 1
    if np.abs(low_frequencies).max(-1).mean() / degraded_mask.mean() > MAX_COLOR_CHANGE:
        raise SampleDroppedError("filter", "the degradation replaced the product's surface, not its details")
    question = "Is the product in this picture badly broken, with parts that plainly do not belong to it?"
    _require_answer(config, "filter", [degraded], question, False, "the VLM finds the degradation too severe")


def _require_answer(
    config: CurationConfig, step: Step, images: list[ImageArray], question: str, expected: bool, reason: str
) -> None:
    """Drop the sample with `reason` if there is a VLM and its answer to `question` is not `expected`."""
    if config.vlm_model and (answer := vlm.confirm(config.vlm_model, images, question)) is not expected:
        raise SampleDroppedError(step, "the VLM answered neither yes nor no" if answer is None else reason)
