"""The steps that `check` and `fix` share: collect the jobs, run them, print the results and select the exit code."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import images
from ..api import Critic
from ..batch.directories import create_jobs, list_views
from ..batch.distributed import Shard
from ..batch.job_files import read_jobs
from ..batch.jobs import PATH_HINTS, Job, ignore_skipped
from ..batch.outputs import OutputWriter
from ..batch.report_file import ReportFile, encode_lines
from ..batch.runner import BatchRunner
from ..detection.annotations import parse_boxes
from ..errors import CriticError
from ..model_store import ModelStore
from ..reporting.ranking import mark_best_lines
from ..reporting.schema import ReportLine
from ..utils.files import get_file_identity, translate_write_errors
from ..utils.progress import enter_stage, observe_progress
from ..utils.threads import limit_blas_threads, run_cancellable
from ..utils.validation import check_view_count
from .console import ProgressDisplay, print_line, print_skipped
from .exit_codes import ExitCode
from .model_setup import create_assistant, create_model_store
from .summaries import format_best, format_line, format_status_counts

_STANDARD_OUTPUT = Path("-")
_BOX_HINTS = ("boxes", "reference_boxes", "add_boxes", "reject_boxes", "accept_boxes")
_OTHER_HINTS = (*PATH_HINTS, "part", "tag", "reference_view", "corner_pins", "scale")
# These do not affect a job's result, or are part of the job itself.
_RESUME_IGNORED_OPTIONS = {
    *("run", "reference", "generated", "view", "jobs", "output", "preview", "sidecars"),
    *("report", "restart", "overwrite", "best", "device", "models"),
    *_BOX_HINTS,
    *_OTHER_HINTS,
}


class BatchCommand:
    def __init__(
        self, arguments: argparse.Namespace, shard: Shard, report_path: Path | None, interactive: bool = False
    ) -> None:
        self._arguments = arguments
        self._shard = shard
        self._report_path = report_path
        self._interactive = interactive
        # Consecutive jobs often share a large reference.
        self._read_references = functools.lru_cache(1)(_read_references)

    @property
    def reserved_paths(self) -> list[Path]:
        """The files other than images that no output may replace."""
        return [path for path in (self._arguments.jobs, self._report_path) if path]

    def collect_jobs(self) -> list[Job]:
        arguments = self._arguments
        if bool(arguments.jobs) == bool(arguments.reference) or bool(arguments.reference) != bool(arguments.generated):
            raise CriticError("Give REFERENCE and GENERATED, or else --jobs FILE.")
        hints: dict[str, Any] = {
            key: [box for text in getattr(arguments, key) or () for box in parse_boxes(text)] for key in _BOX_HINTS
        }
        hints |= {key: getattr(arguments, key, None) for key in _OTHER_HINTS}
        hints = {key: value for key, value in hints.items() if value}
        on_skip = functools.cache(print_skipped) if self._shard.rank == 0 else ignore_skipped
        if not arguments.jobs:
            return create_jobs(arguments.reference, arguments.view, arguments.generated, hints, on_skip)
        views = [path for view in arguments.view for path in list_views(view, on_skip)]
        jobs = read_jobs(arguments.jobs, on_skip)
        return [replace(job, references=(*job.references, *views), hints=hints | job.hints) for job in jobs]

    def create_critic(self, **settings: Any) -> Critic:
        models = create_model_store(self._arguments)
        assistant = create_assistant(self._arguments, models)
        return Critic(sensitivity=self._arguments.sensitivity, assistant=assistant, models=models, **settings)

    def read_images(self, job: Job) -> tuple[list[images.ImageFile], images.ImageFile]:
        """Return the reference views and the generated image."""
        assert job.generated
        check_view_count(len(job.references))
        with enter_stage("read", 0, 0):
            generated = run_cancellable(functools.partial(images.read, job.generated))
            return run_cancellable(functools.partial(self._read_references, job.references)), generated

    def run_jobs(
        self, jobs: Sequence[Job], process_job: Callable[[Job, OutputWriter], Mapping[str, Any]], models: ModelStore
    ) -> ExitCode:
        arguments, shard = self._arguments, self._shard
        report = self._open_report(jobs)
        # A report that is not a regular file may be standard output, which then carries nothing else.
        result_stream = sys.stderr if self._report_path and not report else sys.stdout
        job_count = len(jobs[shard.rank :: shard.world_size])
        display = ProgressDisplay(job_count, enabled=shard.rank == 0 and not self._interactive)

        def prepare_job(job: Job) -> None:
            display.start_job(job.name)
            with enter_stage("load models", 0, 0):
                _load_detector_models(models, job)

        def print_result(line: ReportLine, is_resumed: bool) -> None:
            first_row, *rows = format_line(line, is_resumed)
            for row in (display.complete_job() + first_row, *rows):
                print_line(row, sys.stderr if line["status"] == "error" else result_stream)

        settings = sorted(item for item in vars(arguments).items() if item[0] not in _RESUME_IGNORED_OPTIONS)
        runner = BatchRunner(
            process_job=process_job,
            prepare_job=prepare_job,
            on_line=print_result,
            on_complete=mark_best_lines if arguments.best else lambda lines: None,
            settings=ascii((settings, metadata.version("comfyui-imagecritic"))),
            report=report,
            resume=not (arguments.restart or self._interactive),
            overwrite=arguments.overwrite,
            shard=shard,
        )
        with contextlib.closing(display), limit_blas_threads(), observe_progress(display.show_progress):
            lines = runner.run(jobs)
        if shard.rank > 0:
            return ExitCode.SUCCESS
        if self._report_path and not report:
            _stream_report(self._report_path, lines)
        if len(jobs) > 1:
            print_line(format_status_counts(lines, len(jobs)), sys.stderr)
        best_lines = [line for line in lines if line.get("best")] if arguments.best else []
        for line in best_lines:
            print_line(format_best(line), result_stream)
        if any(line["status"] == "error" for line in lines):
            return ExitCode.JOB_ERROR
        is_publishable = all(line["status"] in ("clean", "fixed") for line in best_lines or lines)
        # A launcher treats any other code as a crash.
        return ExitCode.SUCCESS if is_publishable or shard.world_size > 1 else ExitCode.NEEDS_REVIEW

    def _open_report(self, jobs: Sequence[Job]) -> ReportFile | None:
        """Return the report, unless there is none or it is a stream such as a pipe."""
        path = self._report_path
        if path is None or path == _STANDARD_OUTPUT:
            return None
        if path.resolve().is_dir():
            raise CriticError(f"--report names a file, but {path} is a directory.")
        if os.path.exists(path) and not os.path.isfile(path):
            return None
        inputs = [*(path for job in jobs for path in job.inputs), *filter(None, [self._arguments.jobs])]
        if get_file_identity(path) in map(get_file_identity, inputs):
            raise CriticError(f"The report {path} would overwrite an input. Choose another file.")
        return ReportFile(path)


def _read_references(paths: tuple[Path, ...]) -> list[images.ImageFile]:
    return [view for path in paths for view in images.read_views(path)]


def _stream_report(path: Path, lines: Sequence[ReportLine]) -> None:
    with translate_write_errors(path):
        if path == _STANDARD_OUTPUT:
            sys.stdout.buffer.write(encode_lines(lines))
            sys.stdout.buffer.flush()
        else:
            path.write_bytes(encode_lines(lines))


def _load_detector_models(models: ModelStore, job: Job) -> None:
    """Load the detector's models before the job is timed, unless its hints may make them unnecessary."""
    if job.hints.keys().isdisjoint(("boxes", "mask")) and all(map(os.path.isfile, job.inputs)):
        from ..models import loaders

        for load in (loaders.load_dinov2, loaders.load_text_detector, loaders.load_text_recognizer):
            models.get(load)
