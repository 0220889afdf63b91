"""Small inputs for the diffusion correctors."""

import os
import shutil

import numpy as np

from critic_core.imaging.geometry import Box
from critic_core.regions import CropPair, Finding, Inspection


def make_noise_image(seed, width=48, height=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3)).astype(np.float32) / 255


def make_whole_crop(generated, reference, box=None):
    """Return an inspection with one finding at `box`, and one crop pair that covers all of `generated`, unscaled."""
    bounds = Box.from_image(generated)
    findings = (Finding(Box(*box) if box else bounds, "given", 1.0, ""),)
    return Inspection(generated, (reference,), "defects", findings), [
        CropPair(findings, bounds, 0, bounds, bounds.size)
    ]


def link_with_truncated_file(source, destination, relative_path, byte_count):
    """Link the files of the directory `source` into `destination`. One is instead a copy of its first bytes."""
    shutil.copytree(source, destination, copy_function=os.symlink, dirs_exist_ok=True)
    (destination / relative_path).unlink()
    with (source / relative_path).open("rb") as file:
        (destination / relative_path).write_bytes(file.read(byte_count))
