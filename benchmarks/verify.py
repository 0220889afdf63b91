"""Measures how often the verifier keeps good repairs and rolls back harmful ones, on synthetic pairs.

    python benchmarks/verify.py [--first-seed 2000] [--pairs 12]

Most harmful patches are the transfer's own output for a perturbed registration, which the verifier receives too. Each
patch is labelled by its error against the scene with a faultless product, relative to the input's error.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from critic_core.agent.inspection import detect_defects, localize_findings
from critic_core.compositing.blending import blend_patches
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.detection.annotations import create_box_findings
from critic_core.imaging.affine import fit_affine
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.morphology import compute_distance_transform
from critic_core.imaging.resampling import make_pixel_grid, remap_image
from critic_core.imaging.types import ImageArray
from critic_core.regions import AlignedPatch, Finding, Inspection, rasterize_findings
from critic_core.transfer.corrector import propose_transfers
from critic_core.transfer.reference_warp import estimate_thickness
from critic_core.verification.verifier import verify_patches

# Patches with an error ratio between these two are ambiguous, and are not counted.
MAX_GOOD_ERROR_RATIO = 0.6
MIN_HARMFUL_ERROR_RATIO = 1.25
PERTURBATIONS = ("shifted", "scaled", "rotated", "warped")


def perturb_registration(finding: Finding, perturbation: str, rng: Generator) -> Finding:
    """Return `finding` with the generated-image side of its control points moved."""
    assert finding.source and finding.source.control_points is not None
    points, reference_points = np.split(finding.source.control_points, 2, 1)
    center = points.mean(0)
    thickness = estimate_thickness(finding)
    sign = rng.choice([-1, 1])
    match perturbation:
        case "shifted":
            angle = rng.uniform(0, 2 * np.pi)
            points = points + thickness * rng.uniform(0.6, 1.2) * np.array([np.cos(angle), np.sin(angle)])
        case "scaled":
            points = center + (points - center) * rng.uniform(1.35, 1.7) ** sign
        case "rotated":
            angle = sign * rng.uniform(0.2, 0.5)
            points = center + (points - center) @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        case _:
            phase = (points[:, :1] - center[0]) / np.ptp(points[:, 0]) * 6 + rng.uniform(0, 2 * np.pi, 2)
            points = points + 0.7 * thickness * np.sin(phase)
    control_points = np.hstack([points, reference_points]).astype(np.float32)
    source = replace(finding.source, to_reference=fit_affine(points, reference_points), control_points=control_points)
    return replace(finding, source=source)


def generate_edits(truth: ImageArray, finding: Finding, rng: Generator) -> Iterator[tuple[str, AlignedPatch]]:
    """Yield the exact repair, and the faults that a generative editor adds to it."""
    box = finding.box.pad(16).intersect(Box.from_image(truth))
    distance = compute_distance_transform(rasterize_findings([finding], box))
    opacity = np.clip(1.5 - distance / 4, 0, 1)
    pixels = truth[box.slices]
    thickness = min(estimate_thickness(finding), 40)
    layer = pixels - np.median(pixels[(distance > 0) & (distance < 3)], 0)
    flow = apply_gaussian_blur(rng.normal(size=(*distance.shape, 2)), thickness / 5)
    hue = rng.permutation([0.35, -0.35, 0])
    is_lost = make_pixel_grid(box)[..., :1] > finding.box.x0 + rng.uniform(0.5, 0.75) * finding.box.width
    edits = {
        "exact": pixels,
        "garbled": remap_image(pixels, make_pixel_grid(Box.from_image(pixels)) + flow / flow.std() * 0.2 * thickness),
        "blurred": apply_gaussian_blur(pixels, max(1.2, 0.1 * thickness)),
        "recolored": pixels + np.abs(layer).max(2, keepdims=True) / np.abs(layer).max() * hue,
        "truncated": pixels - layer * is_lost,
    }
    for name, edit in edits.items():
        yield name, AlignedPatch((finding,), box, edit.clip(0, 1).astype(np.float32), opacity)


def compute_error_ratio(generated: ImageArray, truth: ImageArray, patch: AlignedPatch) -> float:
    repaired, _ = blend_patches(generated, [patch])
    before, after = (
        np.square(apply_gaussian_blur((image - truth)[patch.box.slices], 1.5)).sum() for image in (generated, repaired)
    )
    return float(after / before)


def generate_trials(seed: int) -> Iterator[tuple[str, bool, Inspection, AlignedPatch]]:
    """Yield the name of each trial, whether its patch is good, its inspection and its patch."""
    pair = make_pair(seed, 1)
    (defect,) = pair.defects
    findings = create_box_findings([defect.box], Size.from_image(pair.generated))
    inspection = localize_findings(detect_defects(pair.generated, [pair.reference], findings))
    (finding,) = inspection.findings
    if finding.source is None:
        return
    rng = np.random.default_rng(seed)
    for name, patch in generate_edits(pair.truth, finding, rng):
        # A plain surface has nothing to garble, blur or truncate.
        if name == "exact" or defect.kind != "invented":
            yield f"editor, {name}", name == "exact", inspection, patch
    for perturbation in (None, *PERTURBATIONS):
        perturbed = perturb_registration(finding, perturbation, rng) if perturbation else finding
        trial = replace(inspection, findings=(perturbed,))
        for patch in propose_transfers(trial):
            if isinstance(patch, AlignedPatch):
                ratio = compute_error_ratio(pair.generated, pair.truth, patch)
                if ratio < MAX_GOOD_ERROR_RATIO:
                    yield "transfer", True, trial, patch
                elif ratio > MIN_HARMFUL_ERROR_RATIO and perturbation:
                    yield f"transfer, {perturbation}", False, trial, patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--pairs", type=int, default=12)
    arguments = parser.parse_args()
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.pairs):
        for name, is_good, inspection, patch in generate_trials(seed):
            is_correct = bool(verify_patches(inspection, [patch])[0]) == is_good
            group = "good patches kept" if is_good else "harmful patches rolled back"
            verdicts[group].append(is_correct)
            verdicts[f"{group}: {name}"].append(is_correct)
    print(json.dumps({name: f"{sum(values)}/{len(values)}" for name, values in sorted(verdicts.items())}, indent=2))


if __name__ == "__main__":
    main()
