"""Defaults and limits, shared by the widgets, the flags and the Python API."""

TAG = "product"
SENSITIVITY = 0.5

# The sampling settings of the ImageCritic paper.
STEPS = 28
GUIDANCE = 3.5
STRENGTH = 1.0
SEED = 0
MODE = "exact"
# FLUX.2 klein is distilled for this number of steps.
KLEIN_STEPS = 4
# The side of the square bucket; the other buckets scale with it.
RESOLUTION = 1024
MIN_RESOLUTION = 32
MAX_RESOLUTION = 4096

VLM = "Qwen/Qwen3-VL-8B-Instruct"

FEATHER = 12
MAX_FEATHER = 48
# The maximum distance in pixels between a changed pixel and a finding.
MAX_REACH = 96
ROUNDS = 3

MIN_SIDE = 16
MAX_PIXELS = 256_000_000
MAX_REGIONS = 200
MAX_VIEWS = 16
MAX_ROUNDS = 12
MAX_SEED = 2**64 - 1
MAX_SCALE = 8

# The checkpoints behind CLIP-I, DINO and DreamSim.
CLIP = "hf-hub:timm/vit_base_patch32_clip_224.openai"
DINO = "facebook/dinov2-small"
DREAMSIM = "ensemble"
