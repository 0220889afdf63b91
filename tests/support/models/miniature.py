"""The trained miniature, for tests that need a model that restores glyphs. Its inputs come from `glyph_grid`.

`python benchmarks/miniature.py DIRECTORY` trains it again, as DIRECTORY/model.safetensors.
"""

from pathlib import Path

from critic_core.training import small_model

CHECKPOINT = Path(__file__).parents[2] / "data" / "miniature.safetensors"


def load_backend():
    return small_model.load_small_model(CHECKPOINT)
