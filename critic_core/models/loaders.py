"""Loaders of the detector's pretrained models, for `ModelStore.get`. Each downloads its files on first use."""

from __future__ import annotations

import json

import torch

from .. import defaults
from ..model_store import ModelStore
from .dinov2 import Dinov2Features
from .pp_ocr import TextDetector, TextRecognizer
from .pretrained import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    download_files,
    import_transformers_class,
    load_pretrained,
    translate_read_errors,
)

TEXT_DETECTOR = "PaddlePaddle/PP-OCRv6_small_det_safetensors"
TEXT_RECOGNIZER = "PaddlePaddle/PP-OCRv6_small_rec_safetensors"
OCR_CHECKPOINT = f"{TEXT_DETECTOR} and {TEXT_RECOGNIZER}"

_PREPROCESSOR_FILE = "preprocessor_config.json"
_OCR_FILES = {
    TEXT_DETECTOR: [CONFIG_FILE, WEIGHTS_FILE],
    TEXT_RECOGNIZER: [CONFIG_FILE, _PREPROCESSOR_FILE, WEIGHTS_FILE],
}


def download_ocr_models(models: ModelStore) -> None:
    """Download the missing files of both OCR models, without loading them."""
    for repository, filenames in _OCR_FILES.items():
        download_files(models, repository, filenames)


def load_dinov2(models: ModelStore, dtype: torch.dtype | None = None) -> Dinov2Features:
    """Load DINOv2-small in `dtype` (default: `models.dtype`)."""
    # The architecture is spelled out, because model directories of release 0.1.0 have no config.json.
    directory = download_files(models, defaults.DINO, [WEIGHTS_FILE])
    config = import_transformers_class("Dinov2Config")(hidden_size=384, num_attention_heads=6, image_size=518)
    return Dinov2Features(load_pretrained("Dinov2Model", directory, models, config=config, dtype=dtype or models.dtype))


def load_text_detector(models: ModelStore) -> TextDetector:
    directory = download_files(models, TEXT_DETECTOR, _OCR_FILES[TEXT_DETECTOR])
    model = load_pretrained("PPOCRV6SmallDetForObjectDetection", directory, models, dtype=torch.float32)
    return TextDetector(model, models.dtype)


def load_text_recognizer(models: ModelStore) -> TextRecognizer:
    directory = download_files(models, TEXT_RECOGNIZER, _OCR_FILES[TEXT_RECOGNIZER])
    with translate_read_errors(directory / _PREPROCESSOR_FILE):
        characters = json.loads((directory / _PREPROCESSOR_FILE).read_bytes())["character_list"]
    model = load_pretrained("PPOCRV6SmallRecForTextRecognition", directory, models, dtype=torch.float32)
    return TextRecognizer(model, characters, models.dtype)
