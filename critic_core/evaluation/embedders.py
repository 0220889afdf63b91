"""The models of CLIP-I, DINO and DreamSim. Each loads trained weights or raises, and never uses random ones.

Images are resized to the model's input without cropping, since a center crop would cut off a tall product.
"""

from __future__ import annotations

import hashlib
import importlib
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from .. import defaults
from ..errors import ModelError
from ..imaging.alpha import flatten_alpha
from ..imaging.conversion import to_pil
from ..imaging.types import ImageArray
from ..model_store import ModelStore
from ..models.loaders import load_dinov2

_DINO_INPUT_SIZE = 224

_Forward = Callable[[Image.Image], Tensor]


class Embedder(nn.Module):
    def __init__(self, name: str, model: nn.Module, forward: _Forward) -> None:
        super().__init__()
        # A submodule, so that the model store counts its memory.
        self.model = model
        self._forward = forward
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
        self.checkpoint = f"{name} (weights {digest.hexdigest()[:12]})"

    @torch.no_grad()
    def embed_image(self, image: ImageArray) -> Tensor:
        """Return a unit vector in float64 on the CPU. It is moved before the cast, because MPS has no float64."""
        embedding = self._forward(to_pil(flatten_alpha(image))).flatten().cpu()
        return nn.functional.normalize(embedding.double(), dim=0)


def load_embedder(models: ModelStore, metric: str, name: str) -> Embedder:
    """Load the model `name` for `metric`. This is a loader for `ModelStore.get`."""
    load_model = {"clip": _load_clip, "dino": _load_dino, "dreamsim": _load_dreamsim}[metric]
    try:
        return Embedder(name, *load_model(models, name))
    except ModelError:
        raise
    except ModuleNotFoundError as error:
        raise ModelError(f"the {error.name} package is not installed") from error
    except Exception as error:  # Each library raises its own types for a failed download or a corrupt file.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"the weights of {name} could not be loaded ({cause})") from error


def _load_clip(models: ModelStore, name: str) -> tuple[nn.Module, _Forward]:
    import open_clip

    # Unlike `create_model`, this raises if it finds no weights.
    create_model: Any = open_clip.create_model_from_pretrained
    model, preprocess = create_model(name, image_resize_mode="squash")
    vision_tower = models.move_to_device(model.visual.eval())
    return vision_tower, lambda image: vision_tower(preprocess(image)[None].to(models.device))


def _load_dino(models: ModelStore, name: str) -> tuple[nn.Module, _Forward]:
    from transformers import AutoImageProcessor, AutoModel, BitImageProcessor
    from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    if name == defaults.DINO:
        # The detector's model, in float32 so that the score does not depend on the processor.
        dtype_arguments = () if models.dtype == torch.float32 else (torch.float32,)
        model = models.get(load_dinov2, *dtype_arguments).model
        preprocess: Any = BitImageProcessor(image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD)
    else:
        preprocess = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading_info = AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        # DINOv1 checkpoints have no pooler, and the metric uses none.
        if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"they lack {missing_keys[0]}")
        model = models.move_to_device(model.float().eval())

    def get_class_token(image: Image.Image) -> Tensor:
        resized = image.resize((_DINO_INPUT_SIZE, _DINO_INPUT_SIZE), Image.Resampling.BICUBIC)
        inputs = preprocess(resized, do_resize=False, do_center_crop=False, return_tensors="pt")
        return model(inputs["pixel_values"].to(models.device)).last_hidden_state[:, 0]

    return model, get_class_token


def _load_dreamsim(models: ModelStore, name: str) -> tuple[nn.Module, _Forward]:
    create_model = importlib.import_module("dreamsim").dreamsim
    directory = models.directory / "dreamsim"
    directory.mkdir(parents=True, exist_ok=True)
    # dreamsim prints its progress to stdout, where `critic eval` prints the table.
    with _isolate_torch_hub(), redirect_stdout(sys.stderr):
        model, preprocess = create_model(device=str(models.device), cache_dir=str(directory), dreamsim_type=name)
    return model, lambda image: model.embed(preprocess(image).to(models.device))


@contextmanager
def _isolate_torch_hub() -> Generator[None]:
    """Undo the process-wide effects of dreamsim's `torch.hub` calls.

    It changes the hub directory, and loads DINO's repository, which imports its own top-level modules `utils` and
    `vision_transformer`. That import fails if `sys.modules` has another `utils`, as it has in ComfyUI.
    """
    names = "utils", "vision_transformer"
    hub_directory = torch.hub.get_dir()
    hidden_modules = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(hidden_modules)
        torch.hub.set_dir(hub_directory)
