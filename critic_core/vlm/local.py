"""A transformers model as a VLM. A model name can come from a workflow, so a repository's own code never runs."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError

from .. import defaults
from ..errors import ModelError
from ..imaging.conversion import to_pil
from ..imaging.types import ImageArray
from ..model_store import ModelStore, get_default_store
from ..utils.devices import select_dtype
from ..utils.progress import check_cancelled
from .interface import Convention, TruncatedReply, select_convention
from .reasoning import DELIMITERS

TIMEOUT_SECONDS = 600.0


class LocalVlm:
    def __init__(
        self, model: str = defaults.VLM, convention: Convention | None = None, models: ModelStore | None = None
    ) -> None:
        """`model` is a hub name or a directory. It is loaded into `models` at the first request."""
        self._name = model
        self._models = models or get_default_store()
        self._requested_convention: Convention | None = convention and select_convention(model, convention)

    @property
    def convention(self) -> Convention:
        # The architecture, unlike a directory name, survives fine-tuning and renaming.
        return self._requested_convention or select_convention(self._models.get(_load_config, self._name).model_type)

    def ask(self, pictures: Sequence[ImageArray], prompt: str, max_tokens: int) -> str:
        processor = self._models.get(_load_processor, self._name)
        model = self._models.get(_load_model, self._name)
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": prompt}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=[text], images=[[to_pil(image) for image in pictures]], return_tensors="pt")
        inputs = inputs.to(model.device, model.dtype)
        with torch.inference_mode():
            output = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, max_time=TIMEOUT_SECONDS)
        token_ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        # The chat template of a reasoning model can open the reasoning section itself.
        opening = next((delimiter for delimiter in DELIMITERS if text.rstrip().endswith(delimiter)), "")
        reply = opening + _decode_tokens(processor.tokenizer, token_ids)
        stop_ids = model.generation_config.eos_token_id
        is_finished = token_ids[-1] in (stop_ids if isinstance(stop_ids, list) else [stop_ids])
        return reply if is_finished else TruncatedReply(reply)


def _decode_tokens(tokenizer: Any, token_ids: list[int]) -> str:
    """Decode without special tokens, except for those that delimit reasoning."""
    delimiters = {*DELIMITERS, *DELIMITERS.values()}
    added_tokens = tokenizer.added_tokens_decoder.items()
    skipped_ids = {index for index, token in added_tokens if token.special and token.content not in delimiters}
    return tokenizer.decode([index for index in token_ids if index not in skipped_ids])


def _load_config(_: ModelStore, name: str) -> Any:
    from transformers import AutoConfig

    with _translate_load_errors(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _load_processor(_: ModelStore, name: str) -> Any:
    from transformers import AutoProcessor

    with _translate_load_errors(name):
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)


def _load_model(models: ModelStore, name: str) -> Any:
    from transformers import AutoModelForImageTextToText

    dtype = select_dtype(models.device, models.requested_dtype)
    with _translate_load_errors(name):
        model: Any = AutoModelForImageTextToText.from_pretrained(name, trust_remote_code=False, dtype=dtype)
    # One forward pass over the images can take many seconds, so each transformer layer checks for cancellation.
    for layers in model.modules():
        if isinstance(layers, torch.nn.ModuleList):
            for layer in layers:
                layer.register_forward_pre_hook(lambda *_: check_cancelled())
    return models.move_to_device(model)


@contextmanager
def _translate_load_errors(name: str) -> Generator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(f"Cannot load {name} as a vision-language model: {error}") from error
