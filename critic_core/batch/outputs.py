"""The names of a batch's outputs, and the rule that an output replaces only an earlier output of the same input."""

from __future__ import annotations

import filecmp
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import images
from ..errors import CriticError
from ..formats.provenance import add_provenance, is_output_of
from ..utils.files import get_file_identity, translate_write_errors, write_atomically
from .jobs import Job

SIDECAR_SUFFIXES = {"sheet": ".sheet.png", "layer": ".layer.png", "mask": ".mask.png", "psd": ".psd"}


def assign_outputs(
    jobs: Sequence[Job], directory: Path | None, sidecars: Sequence[str] = (), reserved_paths: Iterable[Path] = ()
) -> list[Job]:
    """Return the jobs with the paths of the corrected image and its `sidecars`. A collision is a job's error."""

    def add_paths(job: Job, generated: Path) -> Job:
        name = generated.stem + ("" if directory else ".fixed")
        output = job.output or (directory or generated.parent) / (name + images.get_lossless_suffix(generated))
        paths = {key: output.parent / (output.stem + SIDECAR_SUFFIXES[key]) for key in sidecars}
        return replace(job, output=output, output_paths={"output": output} | paths)

    return _reject_collisions(jobs, add_paths, reserved_paths)


def assign_previews(jobs: Sequence[Job], directory: Path, reserved_paths: Iterable[Path]) -> list[Job]:
    def add_paths(job: Job, generated: Path) -> Job:
        return replace(job, output_paths={"preview": directory / f"{generated.stem}.preview.png"})

    return _reject_collisions(jobs, add_paths, reserved_paths)


@dataclass(frozen=True)
class OutputWriter:
    """Writes the files of one job. An existing file is replaced only if it is an unedited output of the same input."""

    job: Job
    # Files that may be replaced in any case.
    replaceable_paths: Sequence[Path] = ()

    def check_paths(self) -> None:
        for path in self.job.output_paths.values():
            self._check_path(path)

    def write(self, key: str, content: bytes, *, is_copy: bool = False) -> None:
        """Write the output `key`. A copy of the input is recognized by its content, and gets no provenance marker."""
        assert self.job.generated
        path = self.job.output_paths[key]
        self._check_path(path)
        write_atomically(path, content if is_copy else add_provenance(content, path, self.job.generated))

    def _check_path(self, path: Path) -> None:
        source = self.job.generated
        assert source
        with translate_write_errors(path):
            target = path.resolve()
            if not target.exists():
                return
            if not target.is_file():
                raise CriticError(f"Cannot write {path}: it is not a regular file.")
            if get_file_identity(path) in map(get_file_identity, self.replaceable_paths) or not target.stat().st_size:
                return
            if not (is_output_of(target, source) or (source.is_file() and filecmp.cmp(target, source, shallow=False))):
                raise CriticError(
                    f"Writing {path} would overwrite a file that is not an unedited output of {self.job.name}. "
                    "Choose another output, or pass --overwrite."
                )


def _reject_collisions(
    jobs: Sequence[Job], add_paths: Callable[[Job, Path], Job], reserved_paths: Iterable[Path]
) -> list[Job]:
    owners = {get_file_identity(path): f"the input {path}" for job in jobs for path in job.inputs}
    owners |= {get_file_identity(path): str(path) for path in reserved_paths}
    assigned_jobs = []
    for job in jobs:
        if job.generated and not job.error:
            job = add_paths(job, job.generated)
            paths = {get_file_identity(path): path for path in job.output_paths.values()}
            if collision := next((identity for identity in paths if identity in owners), None):
                error = f"Writing {paths[collision]} would overwrite {owners[collision]}. Choose another output."
                job = replace(job, error=error, output_paths={})
            else:
                owners |= dict.fromkeys(paths, f"the output of {job.name}")
        assigned_jobs.append(job)
    return assigned_jobs
