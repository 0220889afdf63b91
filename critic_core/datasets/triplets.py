"""Training samples, and their directories in the Critic-10K layout."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from .. import defaults, images
from ..crops import crop_padded
from ..errors import CriticError
from ..imaging.alpha import flatten_alpha
from ..imaging.buckets import get_nearest_bucket
from ..imaging.conversion import to_gray
from ..imaging.geometry import Box, Size
from ..imaging.resampling import resize_image
from ..imaging.types import ImageArray, Mask
from ..kontext.backend import Backend
from ..kontext.corrector import EncodedCrop, SamplingConfig, encode_conditions, sample_crops
from ..kontext.prompt import PromptTemplate
from ..regions import CropPair
from ..utils.files import write_atomically

REFERENCE_FILE = "product.png"
DEGRADED_FILE = "generated_with_degradation.png"
TARGET_FILE = "generated.png"
MASK_FILE = "mask.png"
PROMPT_FILE = "prompt.txt"
SHAPE_FILE = "image_shape.txt"
_IMAGE_FILES = (REFERENCE_FILE, DEGRADED_FILE, TARGET_FILE, MASK_FILE)
_SAMPLE_FILES = (*_IMAGE_FILES, PROMPT_FILE, SHAPE_FILE)

# Critic-10K has no manifest, and is read as version 1.
MANIFEST_FILE = "dataset.json"
FORMAT_VERSION = 1


class Manifest(TypedDict):
    format: int
    settings: NotRequired[dict[str, object]]


@dataclass(frozen=True, eq=False)
class Triplet:
    reference: ImageArray
    degraded: ImageArray
    target: ImageArray
    subject: Mask
    prompt: PromptTemplate

    def correct_degraded(self, backend: Backend, config: SamplingConfig) -> ImageArray:
        """Run the critic on the whole degraded image, which must have a bucket's size."""
        box = Box.from_image(self.degraded)
        (condition,) = encode_conditions(backend, [(self.reference, self.degraded)], self.prompt)
        crop = EncodedCrop(CropPair((), box, 0, box, box.size), condition)
        ((patch,),) = sample_crops(backend, ((crop,),), config)
        return patch.pixels

    def write_files(self, directory: Path) -> None:
        for name, image in zip(_IMAGE_FILES, (self.reference, self.degraded, self.target, self.subject), strict=True):
            images.write(directory / name, image)
        write_atomically(directory / PROMPT_FILE, self.prompt.text.encode())
        write_atomically(directory / SHAPE_FILE, "{} {}".format(*Size.from_image(self.target)).encode())


class TripletDataset(Sequence[Triplet]):
    """Reads samples on demand, and resizes the images of each to its nearest bucket."""

    def __init__(self, root: Path, resolution: int = defaults.RESOLUTION) -> None:
        if not root.is_dir():
            raise CriticError(f"The dataset directory {root} does not exist.")
        read_manifest(root)
        parents = {path.parent for name in (DEGRADED_FILE, PROMPT_FILE) for path in root.rglob(name)}
        self.directories = sorted(
            parent for parent in parents if not any(part.startswith(".") for part in parent.relative_to(root).parts)
        )
        if not self.directories:
            raise CriticError(f"{root} contains no samples. A sample is a directory with {', '.join(_SAMPLE_FILES)}.")
        # Read the text files now, so that an invalid sample fails before training starts.
        self._metadata = [_read_sample_metadata(directory, resolution) for directory in self.directories]

    def __len__(self) -> int:
        return len(self.directories)

    def __getitem__(self, index: int) -> Triplet:
        prompt, size = self._metadata[index]
        directory = self.directories[index]
        reference, degraded, target, mask = (images.read(directory / name).pixels for name in _IMAGE_FILES)
        return Triplet(
            reference=letterbox_reference(reference, size),
            degraded=resize_image(flatten_alpha(degraded), size),
            target=resize_image(flatten_alpha(target), size),
            subject=resize_image(to_gray(flatten_alpha(mask, 0)), size),
            prompt=prompt,
        )


def letterbox_reference(reference: ImageArray, size: Size) -> ImageArray:
    """Scale `reference` to fit `size` and pad it by edge replication. Inference does not stretch references either."""
    scaled_size = Size.from_image(reference).fit_within(size)
    box = Box(0, 0, *size).translate((scaled_size.width - size.width) // 2, (scaled_size.height - size.height) // 2)
    return crop_padded(resize_image(flatten_alpha(reference), scaled_size), box)


def read_manifest(root: Path) -> Manifest | None:
    path = root / MANIFEST_FILE
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
    except (ValueError, LookupError, TypeError) as error:
        raise CriticError(f"{path} is not a dataset manifest: {error}") from error
    if version != FORMAT_VERSION:
        raise CriticError(f"{path} has format version {version}. Update ImageCritic to read it.")
    return manifest


def _read_sample_metadata(directory: Path, resolution: int) -> tuple[PromptTemplate, Size]:
    if missing_names := [name for name in _SAMPLE_FILES if not (directory / name).is_file()]:
        raise CriticError(f"The sample {directory} lacks {', '.join(missing_names)}.")
    try:
        width, height = map(int, (directory / SHAPE_FILE).read_text("utf-8-sig").split())
        size = get_nearest_bucket(Size(width, height), resolution)
    except (ValueError, ZeroDivisionError):
        raise CriticError(f"{directory / SHAPE_FILE} must contain a width and a height, such as 1024 768.") from None
    try:
        return PromptTemplate.parse((directory / PROMPT_FILE).read_text("utf-8-sig").strip()), size
    except ValueError as error:
        raise CriticError(f"{directory / PROMPT_FILE}: {error}") from error
