"""One chat completion request through the `openai` client, with limits on its headers, duration and size."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncIterable, Set
from typing import Any

from .reasoning import restore_delimiters

MAX_REPLY_BYTES = 1_000_000

_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
# The last one tells the client itself not to read the body.
_ALLOWED_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent", "x-stainless-raw-response"}
_UNFINISHED_REASONS = ("length", "model_length", "content_filter", "abort", "error")
_UNSUPPORTED_PARAMETER = re.compile(r"Unsupported (?:parameter|value): '(\w+)'")


class RequestError(Exception):
    """The message continues the sentence "The VLM server at ADDRESS"."""

    def __init__(self, cause: str, *, retryable: bool, unsupported_parameters: Set[str] = frozenset()) -> None:
        super().__init__(cause)
        self.retryable = retryable
        self.unsupported_parameters = unsupported_parameters


async def request_completion(address: str, key: str, parameters: dict[str, Any], timeout: float) -> str:
    """Return the content of the server's reply. Raises `RequestError` for any failure."""
    import openai

    async def set_headers(request: Any) -> None:
        # The client adds keys, account ids and headers from OPENAI_* variables, which are meant for another server.
        for name in set(request.headers) - _ALLOWED_HEADERS:
            del request.headers[name]
        if key:
            request.headers["authorization"] = f"Bearer {key}"

    http_client = openai.DefaultAsyncHttpxClient(
        follow_redirects=False,
        # A proxy from the environment could read a plain HTTP request, even one meant for this machine.
        trust_env=address.startswith("https:"),
        event_hooks={"request": [set_headers], "response": [_raise_for_status]},
    )
    client = openai.AsyncOpenAI(
        api_key="unused", base_url=address, http_client=http_client, timeout=None, max_retries=0
    )
    try:
        request = client.chat.completions.with_streaming_response.create(**parameters)
        async with client, asyncio.timeout(timeout), request as response:
            body = await _read_body(response.iter_bytes())
    except RequestError:
        raise
    except TimeoutError:
        raise RequestError(f"did not reply within the timeout of {timeout:g} s.", retryable=True) from None
    except Exception as error:  # Reading the body raises the HTTP library's errors, and the client may wrap ours.
        cause = error.__cause__ or error
        if isinstance(cause, RequestError):
            raise cause from None
        raise RequestError(f"did not answer ({type(cause).__name__}: {cause}).", retryable=True) from None
    return _parse_completion(body)


async def _raise_for_status(response: Any) -> None:
    """Runs as a hook, because the client would read the body of an error without a limit."""
    if response.is_redirect:
        raise RequestError("redirected the request, which is not followed. Give its final address.", retryable=False)
    if not response.is_success:
        body = (await _read_body(response.aiter_bytes())).decode(errors="replace")
        raise RequestError(
            f"answered {response.status_code}: {body}",
            retryable=response.status_code in _RETRYABLE_STATUSES,
            unsupported_parameters=set(_UNSUPPORTED_PARAMETER.findall(body)),
        )


async def _read_body(chunks: AsyncIterable[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise RequestError(f"sent more than the limit of {MAX_REPLY_BYTES:,} bytes.", retryable=False)
    return bytes(body)


def _parse_completion(body: bytes) -> str:
    """Return the text of the first choice. Reasoning in a field or content part of its own is left out."""
    try:
        choice = json.loads(body)["choices"][0]
        message = choice["message"]
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if part["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestError("did not send a chat completion. Most addresses end in /v1.", retryable=False) from None
    if choice.get("finish_reason") not in _UNFINISHED_REASONS:
        return content
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return restore_delimiters(content, has_separate_reasoning=bool(reasoning))
