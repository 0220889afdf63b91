"""The oracle's inputs and outputs. A stand-in tensor is a function of its name and shape, exact in bfloat16."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

ORACLE = Path(__file__).parents[2] / "data" / "oracle"
SPEC = json.loads((ORACLE / "spec.json").read_text(encoding="utf-8"))
KEYS = json.loads((ORACLE / "keys.json").read_text())
TOLERANCE = 2e-4


def _sample_integers(name, shape):
    # RandomState, unlike Generator, guarantees the same stream in every NumPy release.
    state = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(state.randint(-127, 128, size=tuple(shape), dtype=np.int8)).float()


def make_weight(name, shape):
    """Return a tensor scaled to keep activations near unit variance. `name` is 'component/key'."""
    values = _sample_integers(name, shape)
    if len(shape) > 1:
        return values * 2.0 ** -(6 + math.ceil(math.log2(math.prod(shape[1:])) / 2))
    return 1 + torch.floor(values / 8) / 128 if name.endswith(".weight") else values / 1024


def make_weights(component, shapes):
    return {key: make_weight(f"{component}/{key}", shape).bfloat16() for key, shape in shapes.items()}


def make_activation(name, shape):
    return _sample_integers(name, shape) / 64


def get_oracle_text():
    """Return T5's token embeddings and CLIP's pooled embedding."""
    return make_activation("input/t5_output", (1, 512, 4096)), make_activation("input/clip_pooled", (1, 768))


def get_oracle_noise():
    return make_activation("input/noise", (1, 16, 30, 36))


def load_oracle_image(name):
    return np.asarray(Image.open(ORACLE / f"{name}.png").convert("RGB"), np.float32) / 255


def load_oracle_outputs(model="narrow"):
    return load_file(ORACLE / f"{model}.safetensors")


def get_relative_error(actual, expected):
    actual = torch.as_tensor(actual).double()
    expected = torch.as_tensor(expected).double()
    assert actual.squeeze().shape == expected.squeeze().shape
    return float((actual.squeeze() - expected.squeeze()).norm() / expected.norm())
