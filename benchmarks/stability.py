"""How often the detector's status survives changes that should not matter. It prints each rate and its count, as JSON.

Each subdirectory of the given directory holds one pair, as reference.* and generated.*.
"""

import argparse
import io
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from critic_core import images
from critic_core.detection.detector import inspect_image
from critic_core.imaging.conversion import from_pil, to_pil
from critic_core.imaging.types import ImageArray
from critic_core.model_store import ModelStore


def compress_jpeg(image: ImageArray, quality: int) -> ImageArray:
    buffer = io.BytesIO()
    to_pil(image[..., :3]).save(buffer, "JPEG", quality=quality)
    return from_pil(Image.open(buffer))


def measure_stability(directory: Path) -> dict[str, list[bool]]:
    """Return, for each change, whether each pair keeps its status, and whether it stays `clean` or not `clean`."""
    bfloat16, float32 = ModelStore(dtype="bfloat16"), ModelStore(dtype="float32")
    agreements = defaultdict(list)
    for path in sorted(directory.glob("*/generated.*")):
        generated, references = images.read(path).pixels, [images.read(next(path.parent.glob("reference.*"))).pixels]
        expected = inspect_image(generated, references, models=float32).status
        variants = {
            "bfloat16": (generated, bfloat16),
            "crop": (generated[3:-2, 5:-4], float32),
            "jpeg": (compress_jpeg(generated, 90), float32),
        }
        for name, (image, models) in variants.items():
            status = inspect_image(image, references, models=models).status
            agreements[name].append(status == expected)
            agreements["all"].append(status == expected)
            agreements["all_clean_or_not"].append((status == "clean") == (expected == "clean"))
    return agreements


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    results = measure_stability(parser.parse_args().directory)
    print(json.dumps({name: [round(float(np.mean(values)), 3), len(values)] for name, values in results.items()}))
