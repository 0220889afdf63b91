"""Sends requests to a tiny random copy of ComfyUI's Qwen3-VL CLIP, and prints JSON. Run it in ComfyUI's directory."""

import functools
import json
import sys
from types import SimpleNamespace

import numpy as np
import torch

sys.path.insert(0, ".")
import comfy.cli_args

comfy.cli_args.args.cpu = True
import comfy.sd  # noqa: E402
from comfy.text_encoders import qwen3vl  # noqa: E402

from critic_core import vlm  # noqa: E402
from critic_core.errors import CriticError  # noqa: E402

MODEL_TYPE = "qwen3vl_4b"
sizes = {"hidden_size": 64, "intermediate_size": 64}
qwen3vl.QWEN3VL_VISION[MODEL_TYPE] = sizes | {"depth": 2, "deepstack_visual_indexes": [0]}
qwen3vl.QWEN3VL_CONFIGS[MODEL_TYPE] = functools.partial(
    qwen3vl.QWEN3VL_CONFIGS[MODEL_TYPE], num_hidden_layers=2, **sizes
)
target = SimpleNamespace(params={}, clip=qwen3vl.te(model_type=MODEL_TYPE), tokenizer=qwen3vl.tokenizer(MODEL_TYPE))
clip = comfy.sd.CLIP(target, embedding_directory=".", model_options={"dtype": torch.float32})
torch.manual_seed(0)
for parameter in clip.cond_stage_model.parameters():
    parameter.data.normal_(0, 0.3)

embedding_lookups = []
getattr(clip.tokenizer, MODEL_TYPE)._try_get_embedding = lambda name: (embedding_lookups.append(name), name, "")
model = vlm.ComfyVlm(clip)
wide, tall, other = (np.random.default_rng(n).random((h, 96, 3), np.float32) for n, h in enumerate((64, 128, 128)))
with torch.inference_mode():
    replies = [model.ask([first, wide], "Find the embedding:a here.", 6) for first in (tall, tall, other)]
    clip.tokenizer = comfy.sd1_clip.SD1Tokenizer()
    try:
        rejection = vlm.write_tag(vlm.ComfyVlm(clip), wide)
    except CriticError as error:
        rejection = str(error)
print(
    json.dumps(
        {
            "replies": replies,
            "embedding_lookups": embedding_lookups,
            "convention": model.convention,
            "rejection": rejection,
        }
    )
)
