"""Scores the similarity of images to their reference."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from .. import defaults
from ..errors import CriticError
from ..imaging.geometry import Box
from ..imaging.types import ImageArray
from ..model_store import ModelStore
from ..models import loaders
from ..utils.progress import check_cancelled
from .embedders import Embedder, load_embedder
from .text_metrics import compute_ocr_agreement, read_legible_lines

METRICS = ("clip", "dino", "dreamsim", "ocr")

# By metric, then by image name. The OCR score is None if the reference has no legible text.
Scores = dict[str, dict[str, float | None]]


class Scorer:
    """Loads the models of `metrics`. One that fails to load is listed in `unavailable`, and gives no score."""

    def __init__(
        self, models: ModelStore, metrics: Collection[str] = METRICS, checkpoints: Mapping[str, str] | None = None
    ) -> None:
        if unknown := set(metrics) - set(METRICS):
            raise CriticError(f"Unknown metrics: {', '.join(sorted(unknown))}. Choose from {', '.join(METRICS)}.")
        names = {"clip": defaults.CLIP, "dino": defaults.DINO, "dreamsim": defaults.DREAMSIM, **(checkpoints or {})}
        self.models = models
        self.checkpoints: dict[str, str] = {}
        self.unavailable: dict[str, str] = {}
        self._embedders: dict[str, Embedder] = {}
        for metric in (metric for metric in METRICS if metric in metrics):
            check_cancelled()
            try:
                self.checkpoints[metric] = self._load_metric(metric, names)
            except CriticError as error:
                self.unavailable[metric] = str(error)

    def score_images(self, reference: ImageArray, images: Mapping[str, ImageArray], box: Box | None = None) -> Scores:
        """Return every score in percent. All `images` are cropped to the same `box`, so that they are comparable."""
        if box is not None:
            if len(shapes := {image.shape[:2] for image in images.values()}) > 1:
                sizes = " and ".join(f"{width}x{height}" for height, width in sorted(shapes))
                raise CriticError(f"The images before and after have different sizes, {sizes}, so no box fits both.")
            images = {name: image[box.slices] for name, image in images.items()}
        scores: Scores = {}
        for metric, embedder in self._embedders.items():
            reference_embedding = embedder.embed_image(reference)
            scores[metric] = {}
            for name, image in images.items():
                check_cancelled()
                similarity = 100 * float(embedder.embed_image(image) @ reference_embedding)
                scores[metric][name] = 100 - similarity if metric == "dreamsim" else similarity
        if "ocr" in self.checkpoints:
            lines = read_legible_lines(self.models, reference)
            scores["ocr"] = {name: compute_ocr_agreement(self.models, lines, image) for name, image in images.items()}
        return scores

    def _load_metric(self, metric: str, names: Mapping[str, str]) -> str:
        """Load the models of `metric`, and return the description of their checkpoint."""
        if metric == "ocr":
            self.models.get(loaders.load_text_detector)
            self.models.get(loaders.load_text_recognizer)
            return loaders.OCR_CHECKPOINT
        self._embedders[metric] = self.models.get(load_embedder, metric, names[metric])
        return self._embedders[metric].checkpoint


def require_subject(box: Box | None) -> Box:
    """Return the product's `box` with Python integers, or raise `CriticError` if it was not found."""
    if box is None:
        raise CriticError("The product was not found in the image. Give its subject_box, or set region to whole.")
    return Box(*map(int, box))
