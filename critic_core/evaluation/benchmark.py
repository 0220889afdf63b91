"""Evaluates the jobs of a benchmark, which is a job file of `critic fix` with additional keys."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from .. import defaults, images, vlm
from ..agent.inspection import Assistant, detect_defects, localize_findings
from ..batch.job_files import read_jobs
from ..batch.jobs import Job
from ..batch.outputs import assign_outputs
from ..detection.annotations import flatten_boxes, parse_box
from ..errors import CriticError
from ..imaging.geometry import Box
from ..imaging.types import ImageArray
from ..regions import Inspection
from .box_metrics import ImageBoxes
from .scorer import Scorer, require_subject
from .summary import BoxSide, ResultRow


def read_benchmark(path: Path, fixed_directory: Path | None, before_only: bool) -> list[Job]:
    """Read the jobs of `path`. A job's output defaults to the path that `critic fix -o fixed_directory` writes."""
    jobs = read_jobs(path)
    return [replace(job, output=None) for job in jobs] if before_only else assign_outputs(jobs, fixed_directory)


def evaluate_job(job: Job, scorer: Scorer, region: str, assistant: Assistant | None = None) -> ResultRow:
    """Return the scores and boxes of one job, or its error."""
    row = ResultRow(generated=job.name, generator=str(job.extra.get("generator") or ""))
    try:
        return row | (ResultRow(error=job.error) if job.error else _score_job(job, scorer, region, assistant))
    except CriticError as error:
        return row | ResultRow(error=str(error))


def _score_job(job: Job, scorer: Scorer, region: str, assistant: Assistant | None) -> ResultRow:
    keys = job.extra
    paths = {"before": job.generated, "after": job.output}
    scored_images = {name: images.read(path).pixels for name, path in paths.items() if path}
    generated = scored_images["before"]
    references = [view.pixels for path in job.references for view in images.read_views(path)]

    @cache
    def get_inspection() -> Inspection:
        inspection = detect_defects(generated, references, assistant=assistant, models=scorer.models)
        return localize_findings(inspection, assistant=assistant)

    if region != "subject":
        subject = None
    elif keys.get("subject_box"):
        subject = parse_box(keys["subject_box"], Box.from_image(generated), "subject_box")
    elif assistant:
        tag = job.hints.get("tag") or vlm.write_tag(assistant.model, references[0]) or defaults.TAG
        subject = require_subject(vlm.ground(assistant.model, generated, tag))
    else:
        subject = require_subject(get_inspection().subject)

    sides: dict[BoxSide, tuple[str, ImageArray]] = {
        "picture": ("true_boxes", generated),
        "reference": ("true_sources", references[0]),
    }
    boxes: dict[BoxSide, ImageBoxes] = {}
    for side, (key, image) in sides.items():
        if keys.get(key) is not None:
            values = [value for value in flatten_boxes(keys[key]) if value is not None]
            true_boxes = [parse_box(value, Box.from_image(image), f"box in {key}") for value in values]
            boxes[side] = ImageBoxes(true=true_boxes, found=_get_predictions(get_inspection(), side))
    scores = scorer.score_images(references[0], scored_images, subject)
    return ResultRow(subject_box=subject, scores=scores, boxes=boxes)


def _get_predictions(inspection: Inspection, side: BoxSide) -> list[tuple[Box, float]]:
    """Return the (box, score) of each confident finding, in the generated image or in the first reference view."""
    predictions = []
    for finding in inspection.findings:
        source = finding.source if finding.kind != "invented" else None
        reference_box = source.box if source and source.view == 0 else None
        box = finding.box if side == "picture" else reference_box
        if box and not finding.doubtful:
            predictions.append((Box(*map(int, box)), float(finding.score)))
    return predictions
