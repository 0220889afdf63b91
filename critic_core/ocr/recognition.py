"""Recognition of rectified text lines, in Latin and CJK scripts, with CTC decoding."""

from __future__ import annotations

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box
from ..imaging.types import ImageArray
from ..model_store import ModelStore
from ..models.loaders import load_text_recognizer
from ..models.pp_ocr import TextRecognizer
from ..utils.progress import check_cancelled
from .preprocessing import to_network_input

LINE_HEIGHT = 48
# The width in pixels of one CTC time step.
STEP = 8
# The total width of one batch. It bounds the memory and the time between checks for cancellation.
_MAX_BATCH_WIDTH = 2048


@dataclass(frozen=True, eq=False)
class Recognition:
    """Positions run from -1 to 1 along the strip."""

    # Every character as it was read, spaces included, with one position and probability for each.
    characters: str
    character_positions: NDArray[np.float32]
    character_probabilities: NDArray[np.float32]
    # The same after `normalize_text`.
    letters: str
    positions: NDArray[np.float32]
    probabilities: NDArray[np.float32]
    # For `compute_log_likelihood`: each time step's features, and the log-sum-exp of its class logits.
    features: NDArray[np.float32]
    log_normalizers: NDArray[np.float32]

    @property
    def text(self) -> str:
        return self.characters.strip()

    @property
    def confidence(self) -> float:
        """The mean probability of `letters`, or 0 if there are none."""
        return float(self.probabilities.mean()) if self.letters else 0.0


@dataclass(frozen=True, eq=False)
class TextLine(Recognition):
    curved_box: CurvedBox

    @property
    def box(self) -> Box:
        return self.curved_box.box

    @property
    def letter_points(self) -> NDArray[np.float32]:
        """The image coordinates of each of `letters`."""
        return self.curved_box.to_image_coordinates(np.stack([self.positions, np.zeros_like(self.positions)], -1))


def normalize_text(text: str) -> str:
    """Return the letters and digits of `text`, case-folded and without accents: what is recognized most reliably."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def recognize_line(models: ModelStore, strip: ImageArray) -> Recognition:
    """Recognize one rectified RGB line that is `LINE_HEIGHT` pixels high."""
    return recognize_lines(models, [strip])[0]


def recognize_lines(models: ModelStore, strips: Sequence[ImageArray]) -> list[Recognition]:
    """Recognize each strip as `recognize_line` does. Strips of equal padded width share a batch."""
    recognizer = models.get(load_text_recognizer)
    indices_by_width: dict[int, list[int]] = defaultdict(list)
    for index, strip in enumerate(strips):
        # Widths are quantized, because the convolution kernels are compiled for each input shape.
        indices_by_width[64 * math.ceil(strip.shape[1] / 64) + 32].append(index)
    recognitions: dict[int, Recognition] = {}
    for width, indices in indices_by_width.items():
        for batch_indices in batched(indices, max(1, _MAX_BATCH_WIDTH // width)):
            check_cancelled()
            inputs = [F.pad(to_network_input(strips[i]), (0, width - strips[i].shape[1])) for i in batch_indices]
            for index, features in zip(batch_indices, recognizer(torch.cat(inputs)), strict=True):
                recognitions[index] = _decode_greedy(recognizer, features, max(1, strips[index].shape[1] // STEP))
    return [recognitions[index] for index in range(len(strips))]


@torch.inference_mode()
def compute_log_likelihood(models: ModelStore, recognition: Recognition, text: str) -> float:
    """Return the natural logarithm of the CTC probability that the strip of `recognition` shows `text`.

    Spaces are ignored, in `text` and in the strip. The result is -inf if `text` has a character that the recognizer
    does not know, or has more characters than the strip has time steps.
    """
    recognizer = models.get(load_text_recognizer)
    features = torch.from_numpy(recognition.features).to(models.device)
    labels = [character for character in text if not character.isspace()]
    alphabet = list(dict.fromkeys(labels))

    def merge_classes(characters: set[str], *extra_indices: int) -> Tensor:
        indices = [recognizer.character_indices[c] for c in characters if c in recognizer.character_indices]
        indices += extra_indices
        logits = F.linear(features, recognizer.classifier.weight[indices], recognizer.classifier.bias[indices])
        return logits.logsumexp(-1).cpu() - torch.from_numpy(recognition.log_normalizers)

    columns = [merge_classes({" ", "\u3000"}, 0)]
    columns += [merge_classes({label}) for label in alphabet]
    targets = torch.tensor([alphabet.index(label) + 1 for label in labels], dtype=torch.long)
    lengths = torch.tensor(len(features)), torch.tensor(len(labels))
    return -float(F.ctc_loss(torch.stack(columns, -1), targets, *lengths, reduction="sum"))


@torch.inference_mode()
def _decode_greedy(recognizer: TextRecognizer, features: Tensor, step_count: int) -> Recognition:
    """Decode the best path. Each character takes the position and probability of its most probable time step."""
    # One step into the padding is included, because the peak of the last character can fall there.
    features = features[: step_count + 1]
    logits = recognizer.classifier(features)
    log_normalizers, (best_logits, best_classes) = logits.logsumexp(-1), logits.max(-1)
    step_probabilities, classes = (best_logits - log_normalizers).exp().tolist(), best_classes.tolist()
    characters, steps = "", []
    for class_index, run in groupby(range(len(classes)), classes.__getitem__):
        characters += recognizer.characters[class_index]
        steps += [max(run, key=step_probabilities.__getitem__)] * len(recognizer.characters[class_index])
    positions = np.array([(step + 0.5) / step_count * 2 - 1 for step in steps], np.float32)
    probabilities = np.array([step_probabilities[step] for step in steps], np.float32)
    letter_indices = [index for index, character in enumerate(characters) for _ in normalize_text(character)]
    return Recognition(
        characters=characters,
        character_positions=positions,
        character_probabilities=probabilities,
        letters=normalize_text(characters),
        positions=positions[letter_indices],
        probabilities=probabilities[letter_indices],
        features=features.cpu().numpy().copy(),
        log_normalizers=log_normalizers.cpu().numpy(),
    )
