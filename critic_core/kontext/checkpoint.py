"""Read, validate and write the LoRA and detail encoder files, in the released layout."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from .detail_encoder import DetailEncoder, EncoderConfig
from .lora import CriticLoRA, Factors, LoraTarget, ModelShape

REPOSITORY = "ziheng1234/ImageCritic"
LORA_FILE = "lora.safetensors"
ENCODER_FILE = "detail_encoder.safetensors"

FORMAT_KEY = "imagecritic_format"
# The released files have no FORMAT_KEY, and are version 1.
FORMAT_VERSION = "1"

_COMPONENT_NAMES = {LORA_FILE: "LoRA", ENCODER_FILE: "detail encoder"}
_BLOCK_NAMES = {"double": "transformer_blocks", "single": "single_transformer_blocks"}
_LORA_KEY = re.compile(r"(\w+)\.(\d{1,3})\.attn\.processor\.(?:q|k|v|proj)_loras\.0\.(?:down|up)\.weight")


def read_lora(path: str | Path) -> CriticLoRA:
    path = Path(path)
    tensors = _read_tensors(path, LORA_FILE)
    matches = [match for key in tensors if (match := _LORA_KEY.fullmatch(key))]
    block_counts = (
        max((int(match[2]) + 1 for match in matches if match[1] == name), default=0) for name in _BLOCK_NAMES.values()
    )
    down_weights = [tensors[match[0]] for match in matches if ".down." in match[0] and tensors[match[0]].ndim == 2]
    rank, width = down_weights[0].shape if down_weights else (0, 0)
    keys = {target: _get_lora_keys(target) for target in ModelShape(width, *block_counts).lora_targets}
    shapes: dict[str, tuple[int, ...]] = {}
    for down_key, up_key in keys.values():
        shapes |= {down_key: (rank, width), up_key: (width, rank)}
    _validate_tensors(tensors, shapes, path, LORA_FILE)
    return CriticLoRA({target: Factors(tensors[down], tensors[up]) for target, (down, up) in keys.items()}, path.name)


def read_detail_encoder(path: str | Path) -> dict[str, Tensor]:
    """Return validated weights for `DetailEncoder.from_weights`."""
    path = Path(path)
    tensors = _read_tensors(path, ENCODER_FILE)
    try:
        config = EncoderConfig.from_weights(tensors)
    except KeyError as error:
        raise _make_load_error(path, f"it lacks {error.args[0]}", ENCODER_FILE) from None
    with torch.device("meta"):
        shapes = {key: tuple(value.shape) for key, value in DetailEncoder(config).state_dict().items()}
    _validate_tensors(tensors, shapes, path, ENCODER_FILE)
    return tensors


def write_lora(lora: CriticLoRA, path: str | Path) -> None:
    tensors: dict[str, Tensor] = {}
    for target, factors in lora.factors.items():
        tensors.update(zip(_get_lora_keys(target), factors, strict=True))
    _write_tensors(tensors, path)


def write_detail_encoder(encoder: DetailEncoder, path: str | Path) -> None:
    _write_tensors(encoder.state_dict(), path)


def _write_tensors(tensors: Mapping[str, Tensor], path: str | Path) -> None:
    contiguous = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(contiguous, path, {FORMAT_KEY: FORMAT_VERSION})


def _get_lora_keys(target: LoraTarget) -> tuple[str, str]:
    prefix = f"{_BLOCK_NAMES[target.stream]}.{target.block_index}.attn.processor.{target.role}_loras.0"
    return f"{prefix}.down.weight", f"{prefix}.up.weight"


def _read_tensors(path: Path, expected_file: str) -> dict[str, Tensor]:
    """Read all tensors. The header is checked first, so a large file of another model is rejected without loading."""
    if not path.is_file():
        raise ModelError(f"There is no file {path}. Download {expected_file} from huggingface.co/{REPOSITORY}.")
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(FORMAT_KEY, FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise ModelError(f"{path.name} has format version {version}. Update ImageCritic to read it.")
            keys = file.keys()
            _validate_component(keys, path, expected_file)
            return {key: file.get_tensor(key) for key in keys}
    except SafetensorError as error:
        raise _make_load_error(path, f"it is truncated or not a safetensors file ({error})", expected_file) from error


def _validate_component(keys: list[str], path: Path, expected_file: str) -> None:
    is_present = {
        LORA_FILE: any(map(_LORA_KEY.fullmatch, keys)),
        ENCODER_FILE: any(key.startswith("fuse_module.") for key in keys),
    }
    if is_present[expected_file]:
        return
    expected = _COMPONENT_NAMES[expected_file]
    if actual := next((_COMPONENT_NAMES[file] for file, present in is_present.items() if present), None):
        raise ModelError(f"{path.name} is the critic's {actual}, but was given as its {expected}. Swap the two files.")
    raise ModelError(
        f"{path.name} is not an ImageCritic {expected}: it has none of the expected tensors. "
        f"Choose {expected_file} from huggingface.co/{REPOSITORY}, or one that `critic train` saved."
    )


def _validate_tensors(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], path: Path, expected_file: str
) -> None:
    errors = [f"it lacks {key}" for key in shapes if key not in tensors]
    for key, tensor in tensors.items():
        if key not in shapes:
            errors.append(f"it has an unknown tensor, {key}")
        elif tensor.shape != shapes[key]:
            errors.append(f"{key} has shape {tuple(tensor.shape)}, expected {shapes[key]}")
        elif not tensor.float().sum().isfinite():
            errors.append(f"{key} has values that are not finite")
    if errors:
        remainder = f" (and {len(errors) - 1} more errors)" if len(errors) > 1 else ""
        raise _make_load_error(path, errors[0] + remainder, expected_file)


def _make_load_error(path: Path, cause: str, expected_file: str) -> ModelError:
    return ModelError(
        f"{path.name} cannot be loaded: {cause}. Download {expected_file} again from huggingface.co/{REPOSITORY}."
    )
