"""Runs the jobs of a batch in order, and skips those that its report shows as complete."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ..errors import CriticError, DiskFullError, ModelError
from ..reporting.schema import FORMAT, ReportLine
from ..utils.files import get_file_identity, get_relative_path
from .distributed import Shard
from .jobs import Job
from .outputs import OutputWriter
from .report_file import OUTPUT_KEYS, ReportFile


@dataclass(frozen=True, kw_only=True)
class BatchRunner:
    # Returns the job's report, after writing its outputs.
    process_job: Callable[[Job, OutputWriter], Mapping[str, Any]]
    # Loads the models that a job needs. It is not timed.
    prepare_job: Callable[[Job], object]
    # Receives each line, and whether it comes from an earlier run.
    on_line: Callable[[ReportLine, bool], object]
    # Edits the lines of all jobs before the report is completed.
    on_complete: Callable[[list[ReportLine]], object]
    # The options that affect a job's result. A line is reused only if they are unchanged.
    settings: str
    report: ReportFile | None
    resume: bool
    overwrite: bool
    shard: Shard

    def run(self, jobs: Sequence[Job]) -> list[ReportLine]:
        """Return the line of each job. After a full disk, the remaining jobs are not run and have no line."""
        report, is_main = self.report, self.shard.rank == 0
        old_lines = report.read_lines() if report and is_main else []
        if report and is_main:
            # This merges a killed run's shards and removes its truncated line.
            report.write_lines(old_lines)
        old_lines = self.shard.all_gather(old_lines)
        lines_by_index: dict[int, ReportLine] = {}
        try:
            self._run_shard(jobs, old_lines, lines_by_index)
        except BaseException:
            if self.shard.world_size == 1:
                with contextlib.suppress(CriticError):
                    self._update_report(old_lines, list(lines_by_index.values()))
            raise
        lines = [line for _, line in sorted(self.shard.all_gather(list(lines_by_index.items())))]
        self.on_complete(lines)
        self._update_report(old_lines, lines)
        return lines

    def _run_shard(self, jobs: Sequence[Job], old_lines: Sequence[ReportLine], lines: dict[int, ReportLine]) -> None:
        complete_lines = {line.get("job"): line for line in old_lines if self.resume and line["status"] != "error"}
        unmarked_lines = [line for line in old_lines if "spec" not in line]
        for index in range(self.shard.rank, len(jobs), self.shard.world_size):
            job = jobs[index]
            spec = job.to_spec(self._format_path)
            key = self._compute_resume_key(job, spec)
            paths = {name: str(path) for name, path in job.output_paths.items()}
            if key in complete_lines and not job.error and all(map(os.path.isfile, paths.values())):
                lines[index] = cast(ReportLine, complete_lines[key] | {"generated": job.name} | paths)
                self.on_line(lines[index], True)
                continue
            writer = OutputWriter(job, self._find_replaceable_paths(job, unmarked_lines))
            result, is_disk_full = self._run_job(job, writer)
            line = {"format": FORMAT, "generated": job.name, "status": "error", "regions": []} | result
            lines[index] = cast(ReportLine, line | {"job": key, "spec": spec})
            if self.report:
                self.report.append_line(lines[index], self.shard.rank)
            self.on_line(lines[index], False)
            if is_disk_full:
                return

    def _run_job(self, job: Job, writer: OutputWriter) -> tuple[dict[str, Any], bool]:
        """Return the job's report keys or its error, and whether the disk is full."""
        start = time.perf_counter()
        is_disk_full = False
        try:
            if job.error:
                raise CriticError(job.error)
            writer.check_paths()
            self.prepare_job(job)
            start = time.perf_counter()
            result = {**self.process_job(job, writer), **{key: str(path) for key, path in job.output_paths.items()}}
        except (ModelError, BrokenPipeError):
            raise
        except CriticError as error:
            result, is_disk_full = {"error": str(error)}, isinstance(error, DiskFullError)
        except MemoryError:
            result = {"error": "There is not enough memory for this image."}
        except Exception as error:  # One image must not end a batch.
            logging.getLogger(__name__).exception("Unexpected failure on %r", job.name)
            result = {"error": f"{type(error).__name__}: {error}"}
        return result | {"seconds": round(time.perf_counter() - start, 3)}, is_disk_full

    def _find_replaceable_paths(self, job: Job, unmarked_lines: Sequence[ReportLine]) -> list[Path]:
        """Return the outputs that need no provenance marker. Only its report identifies an output of release 0.1.0."""
        if self.overwrite:
            return list(job.output_paths.values())
        if not (self.report and job.generated):
            return []
        resolve_path = self.report.resolve_logged_path
        return [
            resolve_path(line, key)
            for line in unmarked_lines
            if line["generated"].endswith(job.generated.name)
            and (
                line["generated"] == job.name
                or get_file_identity(resolve_path(line, "generated")) == get_file_identity(job.generated)
            )
            for key in OUTPUT_KEYS
            if key in line
        ]

    def _update_report(self, old_lines: Sequence[ReportLine], lines: Sequence[ReportLine]) -> None:
        if not self.report:
            return
        if self.shard.rank > 0:
            # A process on another machine has its own shard file.
            self.report.remove_shard(self.shard.rank)
            return
        # Another run may have added lines in the meantime.
        known_keys = {line.get("job") for line in (*old_lines, *lines)}
        concurrent_lines = [line for line in self.report.read_lines() if line.get("job") not in known_keys]
        self.report.write_lines(self.report.merge_lines([*old_lines, *concurrent_lines], lines))

    def _format_path(self, path: Path) -> str:
        return get_relative_path(path, self.report.directory) if self.report else path.absolute().as_posix()

    def _compute_resume_key(self, job: Job, spec: Mapping[str, Any]) -> str:
        stamps = []
        for path in job.inputs:
            with contextlib.suppress(OSError, ValueError):
                stamps.append((path.stat().st_size, path.stat().st_mtime_ns))
        outputs = {key: self._format_path(path) for key, path in job.output_paths.items()}
        return hashlib.sha256(ascii((spec, outputs, stamps, self.settings, FORMAT)).encode()).hexdigest()[:16]
