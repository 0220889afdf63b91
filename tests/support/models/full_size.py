"""Stand-ins for Kontext in fp8 and for the critic's LoRA, at the released sizes."""

import json
import math

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

from support.models import layouts
from support.models.tensors import SPEC, make_weight, make_weights

FULL_CONFIG = SPEC["transformer"]["wide"] | {"num_layers": 19, "num_single_layers": 38}


def get_lora_path(directory):
    """Return the LoRA file in `directory`, after writing it if it does not exist."""
    if not (path := directory / "lora-full.safetensors").exists():
        save_file(make_weights("lora", layouts.get_lora_shapes(FULL_CONFIG, 128)), path)
    return path


def get_fp8_kontext_path(directory):
    if not (path := directory / "kontext-full.safetensors").exists():
        write_fp8_kontext(partial_path := path.with_suffix(".partial"))
        partial_path.rename(path)
    return path


def write_fp8_kontext(path):
    """Write one tensor at a time, because safetensors' writer needs all 12 GB in memory."""
    with torch.device("meta"):
        shapes = {
            key: t.shape
            for key, t in layouts.convert_to_single_file(FluxTransformer2DModel(**FULL_CONFIG).state_dict()).items()
        }
    header, size = {}, 0
    for key, shape in shapes.items():
        header[key] = {
            "dtype": "F8_E4M3",
            "shape": list(shape),
            "data_offsets": [size, size := size + math.prod(shape)],
        }
    text, blobs = json.dumps(header).encode(), {}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, shape in shapes.items():
            kind = "norm.weight" if key.endswith("scale") else "layer", shape
            if kind not in blobs:
                blobs[kind] = make_weight(*kind).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            file.write(blobs[kind].data)
