"""Aggregates the scores of a benchmark by generator, as a JSON result and as a Markdown table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, TypedDict

from ..imaging.geometry import Box
from .box_metrics import ImageBoxes, compute_average_precision, compute_mean_iou
from .scorer import Scorer, Scores

FORMAT_VERSION = 1

_METRIC_HEADINGS = {"clip": "CLIP-I", "dino": "DINO", "dreamsim": "DreamSim (lower is better)", "ocr": "OCR agreement"}
_BOX_HEADINGS = {"mean_iou": "Mean IoU", "map50": "mAP@50"}

# The image that boxes refer to. "picture" is the released name of the generated image.
BoxSide = Literal["picture", "reference"]
# "pictures" is the image count. A box metric has one value, and an image metric has the means "before" and "after".
Aggregate = dict[str, float | dict[str, float]]


class ResultRow(TypedDict, total=False):
    """The result for one image, with either `scores` or `error`."""

    generated: str
    generator: str
    subject_box: Box | None
    scores: Scores
    boxes: dict[BoxSide, ImageBoxes]
    error: str


class EvaluationResult(TypedDict):
    format: int
    region: str
    checkpoints: dict[str, str]
    unavailable: dict[str, str]
    generators: dict[str, Aggregate]
    all: Aggregate
    pictures: list[ResultRow]


def summarize_rows(scorer: Scorer, region: str, rows: Sequence[ResultRow]) -> EvaluationResult:
    scored_rows = [row for row in rows if "scores" in row]
    rows_by_generator: dict[str, list[ResultRow]] = {}
    for row in scored_rows:
        if generator := row.get("generator"):
            rows_by_generator.setdefault(generator, []).append(row)
    return EvaluationResult(
        format=FORMAT_VERSION,
        region=region,
        checkpoints=scorer.checkpoints,
        unavailable=scorer.unavailable,
        generators={generator: _aggregate_rows(group) for generator, group in rows_by_generator.items()},
        all=_aggregate_rows(scored_rows),
        pictures=list(rows),
    )


def format_table(result: EvaluationResult) -> str:
    """Return `result` as a Markdown table, followed by a list of notes."""
    unavailable = result["unavailable"]
    headings = {key: text for key, text in _METRIC_HEADINGS.items() if key in result["checkpoints"] | unavailable}
    if "mean_iou" in result["all"]:
        headings |= _BOX_HEADINGS
    table = [["Generator", "Pictures", *headings.values()]]
    for generator, aggregate in [*result["generators"].items(), ("all", result["all"])]:
        cells = ["unavailable" if key in unavailable else _format_cell(aggregate.get(key)) for key in headings]
        table.append([_collapse_whitespace(generator).replace("|", "\\|"), str(aggregate["pictures"]), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]

    notes = [f"Scored on the {'subject' if result['region'] == 'subject' else 'whole image'}, in percent."]
    notes += [f"{metric}: {checkpoint}" for metric, checkpoint in result["checkpoints"].items()]
    notes += [f"{metric} is unavailable: {reason}" for metric, reason in unavailable.items()]
    if errors := [row["error"] for row in result["pictures"] if "error" in row]:
        notes.append(f"{len(errors)} of {len(result['pictures'])} images were not scored. The first: {errors[0]}")
    return "\n".join([*lines, "", *(f"- {_collapse_whitespace(note)}" for note in notes)])


def _aggregate_rows(rows: Sequence[ResultRow]) -> Aggregate:
    aggregate: Aggregate = {"pictures": len(rows)}
    for metric in _METRIC_HEADINGS:
        values_by_name: dict[str, list[float]] = {}
        for row in rows:
            for name, value in row.get("scores", {}).get(metric, {}).items():
                if value is not None:
                    values_by_name.setdefault(name, []).append(value)
        if values_by_name:
            aggregate[metric] = {name: fmean(values) for name, values in values_by_name.items()}
    row_boxes = [row.get("boxes", {}) for row in rows]
    sides = [[boxes[side] for boxes in row_boxes if side in boxes] for side in ("picture", "reference")]
    if (mean_iou := compute_mean_iou([boxes for side in sides for boxes in side])) is not None:
        aggregate["mean_iou"] = mean_iou
        aggregate["map50"] = fmean(value for value in map(compute_average_precision, sides) if value is not None)
    return aggregate


def _format_cell(value: float | Mapping[str, float] | None) -> str:
    match value:
        case {"before": float(before), "after": float(after)}:
            return f"{before:.1f} -> {after:.1f} ({after - before:+.1f})"
        case {"before": number} | (float() as number):
            return f"{number:.1f}"
        case _:
            return "-"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
