"""Lists the samples to build: from synthetic products, photos, existing scenes, or a dataset to enhance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ... import images
from ...batch.directories import create_jobs
from ...batch.jobs import Job
from ...errors import CriticError
from ..triplets import REFERENCE_FILE, Triplet, TripletDataset
from .pipeline import CurationConfig, SampleDroppedError, SampleRecord, curate_sample, enhance_target

_Sample = tuple[Triplet, SampleRecord]


@dataclass(frozen=True)
class Task:
    # The name of the sample's directory. It also seeds the sample.
    name: str
    build_sample: Callable[[CurationConfig, np.random.Generator], _Sample]


def create_synthetic_tasks(count: int) -> list[Task]:
    return [Task(f"drawn-{index:05d}", partial(_build_from_files, None, None)) for index in range(count)]


def create_photo_tasks(products: Path, count: int) -> list[Task]:
    """Create `count` tasks for each photo in `products`, a file or a directory."""
    _require_paths(products)
    photos = [job.generated for job in create_jobs(Path(), (), products, {})] if products.is_dir() else [products]
    return [
        Task(f"{photo.name}-{index:03d}", partial(_build_from_files, photo, None))
        for photo in filter(None, photos)
        for index in range(count)
    ]


def create_scene_tasks(products: Path, scenes: Path, count: int) -> list[Task]:
    """Create `count` tasks for each image in `scenes`, paired with its photo as in `critic fix`."""
    _require_paths(products, scenes)
    return [
        Task(f"{Path(job.name).name}-{index:03d}", partial(_build_from_job, job))
        for job in create_jobs(products, (), scenes, {})
        for index in range(count)
    ]


def create_enhancement_tasks(root: Path, resolution: int) -> list[Task]:
    dataset = TripletDataset(root, resolution)

    def enhance_sample(index: int, config: CurationConfig, _: np.random.Generator) -> _Sample:
        with _drop_on_read_error():
            reference = images.read(dataset.directories[index] / REFERENCE_FILE).pixels
            triplet = replace(dataset[index], reference=reference)
        return enhance_target(config, triplet), {}

    names = ["-".join(directory.relative_to(root).parts) or root.resolve().name for directory in dataset.directories]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise CriticError(f"{count} samples in {root} would have the output name {name!r}. Rename their directories.")
    return [Task(name, partial(enhance_sample, index)) for index, name in enumerate(names)]


def _build_from_job(job: Job, config: CurationConfig, rng: np.random.Generator) -> _Sample:
    if job.error or not job.references:
        raise SampleDroppedError("read", job.error or "there is no photo of its product")
    return _build_from_files(job.references[0], job.generated, config, rng)


def _build_from_files(
    reference_path: Path | None, generated_path: Path | None, config: CurationConfig, rng: np.random.Generator
) -> _Sample:
    with _drop_on_read_error():
        reference, generated = (images.read(path).pixels if path else None for path in (reference_path, generated_path))
    return curate_sample(config, reference, generated, rng)


def _require_paths(*paths: Path) -> None:
    for path in paths:
        if not path.exists():
            raise CriticError(f"The file or directory {path} does not exist.")


@contextmanager
def _drop_on_read_error() -> Generator[None]:
    try:
        yield
    except CriticError as error:
        raise SampleDroppedError("read", str(error)) from error
