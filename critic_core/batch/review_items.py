"""The lines of a report, each with the job that reproduces it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import CriticError
from ..reporting.schema import ReportLine
from .directories import list_views, pair_references
from .job_files import read_jobs
from .job_spec import create_job
from .jobs import Job, ignore_skipped
from .report_file import ReportFile


@dataclass(frozen=True)
class ReviewItem:
    line: ReportLine
    job: Job


def load_review_items(report: ReportFile, reference: Path | None, job_file: Path | None) -> list[ReviewItem]:
    """Return an item for each line. `reference` or `job_file` completes the lines of release 0.1.0."""
    if not (lines := report.read_lines()):
        raise CriticError(f"Cannot read {report.path}: it {'is empty' if report.path.exists() else 'does not exist'}.")
    if reference and not reference.exists():
        raise CriticError(f"--reference: {reference} does not exist.")
    jobs_by_name = {job.name: job for job in read_jobs(job_file)} if job_file else {}
    stems = {Path(line["generated"]).stem for line in lines}
    references_by_stem = pair_references(reference, stems, ignore_skipped) if reference and reference.is_dir() else {}
    views = list_views(reference, ignore_skipped) if reference else []

    def restore_job(line: ReportLine) -> Job:
        if "spec" in line:
            return create_job(line["spec"], report.directory, str(report.path), ignore_skipped)
        name = line["generated"]
        references = tuple(references_by_stem.get(Path(name).stem, views))
        generated = report.resolve_logged_path(line, "generated") if name else None
        job = jobs_by_name.get(name) or Job(name, generated, references)
        return replace(job, output=report.resolve_logged_path(line, "output") if "output" in line else job.output)

    return [ReviewItem(line, restore_job(line)) for line in lines]
