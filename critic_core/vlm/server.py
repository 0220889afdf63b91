"""An OpenAI-compatible server as a VLM.

The key is read from IMAGECRITIC_VLM_KEY at each request, and is sent only to the address in IMAGECRITIC_VLM_URL.
"""

from __future__ import annotations

import asyncio
import base64
import io
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from ..errors import CriticError
from ..imaging.conversion import to_pil
from ..imaging.types import ImageArray
from ..utils.threads import run_cancellable_async
from .chat_client import RequestError, request_completion
from .interface import Convention, TruncatedReply, select_convention

URL_VARIABLE = "IMAGECRITIC_VLM_URL"
KEY_VARIABLE = "IMAGECRITIC_VLM_KEY"
TIMEOUT_SECONDS = 120.0
RETRY_DELAYS = (0.5, 2.0)

# A request for more tokens than this gets a proportionally longer timeout.
_TOKENS_PER_TIMEOUT = 2048


class ServerVlm:
    def __init__(
        self,
        model: str,
        address: str | None = None,
        convention: Convention | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """`address` defaults to IMAGECRITIC_VLM_URL. Nodes must not expose it: a workflow could then leak images."""
        if not model.strip():
            raise CriticError("model is empty. Name the model that the VLM server should use.")
        self._model = model
        self._address = _validate_address(address or os.environ.get(URL_VARIABLE, ""))
        self._timeout = timeout
        self._rejected_parameters: set[str] = set()
        self.convention: Convention = select_convention(model, convention)

    def ask(self, pictures: Sequence[ImageArray], prompt: str, max_tokens: int) -> str:
        image_parts = [{"type": "image_url", "image_url": {"url": _encode_data_url(image)}} for image in pictures]
        messages = [{"role": "user", "content": [*image_parts, {"type": "text", "text": prompt}]}]
        return run_cancellable_async(self._request_with_retries(messages, max_tokens))

    async def _request_with_retries(self, messages: list[dict[str, Any]], max_tokens: int) -> str:
        key = self._get_key()
        timeout = self._timeout * max(1, max_tokens / _TOKENS_PER_TIMEOUT)
        delays = iter(RETRY_DELAYS)
        while True:
            parameters = {"model": self._model, "messages": messages} | self._get_sampling_parameters(max_tokens)
            try:
                reply = await request_completion(self._address, key, parameters, timeout)
            except RequestError as error:
                cause = _redact_key(str(error), key)[:400]
                if rejected := {"max_tokens", "temperature"} & parameters.keys() & error.unsupported_parameters:
                    self._rejected_parameters.update(rejected)
                    continue
                delay = next(delays, None) if error.retryable else None
            else:
                text = _redact_key(reply, key)
                return TruncatedReply(text) if isinstance(reply, TruncatedReply) else text
            # Raised outside the handler, so that no chained exception carries the request or an echo of the key.
            if delay is None:
                raise CriticError(f"The VLM server at {self._address} {cause}")
            await asyncio.sleep(delay)

    def _get_sampling_parameters(self, max_tokens: int) -> dict[str, int]:
        """OpenAI's reasoning models reject `max_tokens` and `temperature`; Ollama ignores `max_completion_tokens`."""
        limit_name = "max_completion_tokens" if "max_tokens" in self._rejected_parameters else "max_tokens"
        return {limit_name: max_tokens} | ({} if "temperature" in self._rejected_parameters else {"temperature": 0})

    def _get_key(self) -> str:
        if self._address != os.environ.get(URL_VARIABLE, "").strip().rstrip("/"):
            return ""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CriticError(f"{KEY_VARIABLE} contains a character that is not printable ASCII, such as a line break.")
        return key


def _validate_address(address: str) -> str:
    """Return `address` without a trailing slash. The errors do not repeat it, because it may contain a secret."""
    address = address.strip().rstrip("/")
    if not address:
        raise CriticError(f"No VLM server is named. Set {URL_VARIABLE}, for example to http://127.0.0.1:8000/v1.")
    if any(character in address for character in "@?#"):
        raise CriticError(f"The VLM server address must not have a password or a query. Put the key in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(address)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise CriticError("The VLM server address must be an HTTP or HTTPS URL, such as http://127.0.0.1:8000/v1.")
    return address


def _encode_data_url(image: ImageArray) -> str:
    buffer = io.BytesIO()
    to_pil(image).save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _redact_key(text: str, key: str) -> str:
    return text.replace(key, "[key]") if key else text
