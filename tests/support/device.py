"""The device of the diffusion models in the tests. TEST_DEVICE=cuda moves them, and the ComfyUI server, to a GPU."""

import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
# The tolerances are float32's, which ComfyUI selects by itself only on a CPU.
FLOAT32_FLAGS = [] if DEVICE == "cpu" else ["--fp32-unet", "--fp32-vae", "--fp32-text-enc"]
