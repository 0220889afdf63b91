"""ServerVlm against mock servers on the loopback interface."""

import asyncio
import base64
import io
import json
import logging
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from critic_core import vlm
from critic_core.errors import CriticError
from critic_core.utils.progress import observe_progress
from critic_core.vlm import ServerVlm, server
from critic_core.vlm.tasks import REASONING_TOKENS

KEY = "made-up-key-123"
IMAGE = np.full((8, 12, 3), 0.2, np.float32)


def encode_completion(content, finish_reason="stop", **fields):
    return json.dumps(
        {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]}
    ).encode()


DEFAULT_BODY = encode_completion("bottle")


def send_response(handler, status=200, body=DEFAULT_BODY, **headers):
    handler.send_response(status)
    for name, value in headers.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(body)


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.parameters = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(self)
        self.server.respond(self)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv(server.URL_VARIABLE, raising=False)
    monkeypatch.setenv(server.KEY_VARIABLE, KEY)
    monkeypatch.setattr(server, "RETRY_DELAYS", (0, 0))


@pytest.fixture
def start_server():
    mocks = []

    def start_mock(respond=send_response):
        mock = ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler)
        mock.respond = respond
        mock.requests = []
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        mock.handle_error = lambda *_: None
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        mocks.append(mock)
        return mock

    yield start_mock
    for mock in mocks:
        mock.shutdown()
        mock.server_close()


def ask_server(address=None, **options):
    return ServerVlm("model", address, **options).ask([IMAGE], "What?", 5)


def test_ask_sends_image_and_key_to_configured_server(start_server, monkeypatch):
    mock = start_server()
    monkeypatch.setenv(server.URL_VARIABLE, mock.url + "/")
    assert ask_server() == "bottle"
    (request,) = mock.requests
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert [request.parameters[name] for name in ("model", "max_tokens", "temperature")] == ["model", 5, 0]
    encoded = request.parameters["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2]
    np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(encoded))), np.full((8, 12, 3), 51))


def test_ask_works_inside_running_event_loop(start_server):
    """ComfyUI calls nodes from a coroutine."""

    async def run_node():
        return ask_server(start_server().url)

    assert asyncio.run(run_node()) == "bottle"


@pytest.mark.parametrize("is_configured", [False, True])
def test_ask_sends_no_secret_to_other_address(start_server, monkeypatch, is_configured):
    configured, other = start_server(), start_server()
    if is_configured:
        monkeypatch.setenv(server.URL_VARIABLE, configured.url)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Token: {KEY}\nAuthorization: Bearer {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", configured.url)
    assert ask_server(other.url) == "bottle"
    assert KEY not in str(other.requests[0].headers)
    assert not configured.requests


def test_constructor_requires_address(start_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", start_server().url)
    with pytest.raises(CriticError, match=server.URL_VARIABLE):
        ServerVlm("model")


def test_ask_ignores_redirect_and_proxy(start_server, monkeypatch):
    other = start_server()
    mock = start_server(lambda handler: send_response(handler, 307, b"", location=other.url + "/chat/completions"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
    with pytest.raises(CriticError, match="redirected"):
        ask_server(mock.url)
    assert len(mock.requests) == 1
    assert not other.requests


@pytest.mark.parametrize("address", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/?key={KEY}", KEY, "http://["])
def test_constructor_rejects_invalid_address_without_repeating_it(address):
    with pytest.raises(CriticError, match="address") as raised:
        ServerVlm("model", address)
    assert KEY not in str(raised.value)


def test_ask_redacts_echoed_key(start_server, monkeypatch, caplog):
    mock = start_server(
        lambda handler: send_response(handler, 401, f"Bad: {handler.headers['authorization']}".encode())
    )
    monkeypatch.setenv(server.URL_VARIABLE, mock.url)
    with caplog.at_level(logging.INFO), pytest.raises(CriticError, match=r"401: Bad: Bearer \[key\]") as raised:
        ask_server()
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text + repr(vars(ServerVlm("model")))
    assert len(mock.requests) == 1


def test_ask_retries_until_server_recovers(start_server):
    mock = start_server(lambda handler: send_response(handler, 503 if len(mock.requests) < 3 else 200))
    assert ask_server(mock.url) == "bottle"


def test_ask_stops_after_three_attempts(start_server):
    mock = start_server(lambda handler: send_response(handler, 429, retry_after="100"))
    with pytest.raises(CriticError, match="429"):
        ask_server(mock.url)
    assert len(mock.requests) == 3


def send_slowly(handler):
    send_response(handler, body=b"")
    for _ in range(200):
        handler.wfile.write(b" ")
        time.sleep(0.02)


def wait_for_disconnect(handler):
    handler.rfile.read(1)


@pytest.mark.parametrize("respond", [wait_for_disconnect, send_slowly])
def test_ask_times_out(start_server, respond):
    with pytest.raises(CriticError, match=r"timeout of 0\.2 s"):
        ask_server(start_server(respond).url, timeout=0.2)


def test_ask_closes_connection_when_cancelled(start_server):
    is_disconnected = threading.Event()

    def never_respond(handler):
        wait_for_disconnect(handler)
        is_disconnected.set()

    def cancel_once_received(*_):
        if mock.requests:
            raise KeyboardInterrupt

    mock = start_server(never_respond)
    with pytest.raises(KeyboardInterrupt), observe_progress(cancel_once_received):
        ask_server(mock.url)
    assert is_disconnected.wait(10)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("status", [200, 500])
def test_ask_rejects_oversized_reply(start_server, status):
    def send_endless_body(handler):
        send_response(handler, status, b"")
        for _ in range(1000):
            handler.wfile.write(b" " * 65536)

    with pytest.raises(CriticError, match="limit"):
        ask_server(start_server(send_endless_body).url)


@pytest.mark.parametrize("body", [b"<html>", b'{"choices": []}', b"[]", b'{"choices": [{"message": null}]}'])
def test_ask_rejects_body_that_is_not_a_completion(start_server, body):
    with pytest.raises(CriticError, match="/v1"):
        ask_server(start_server(lambda handler: send_response(handler, body=body)).url)


def test_ask_replaces_parameters_that_reasoning_models_reject(start_server):
    def reject_parameters(handler):
        if "max_tokens" in handler.parameters:
            send_response(handler, 400, b"Unsupported parameter: 'max_tokens' is not supported with this model.")
        elif "temperature" in handler.parameters:
            send_response(handler, 400, b"Unsupported value: 'temperature' does not support 0 with this model.")
        else:
            send_response(handler)

    mock = start_server(reject_parameters)
    model = ServerVlm("model", mock.url)
    assert [model.ask([IMAGE], "What?", 5) for _ in range(2)] == ["bottle", "bottle"]
    assert len(mock.requests) == 4
    assert mock.requests[-1].parameters["max_completion_tokens"] == 5


@pytest.mark.parametrize(
    "body",
    [
        encode_completion("[]", reasoning="[1, 2, 300, 400]"),
        encode_completion("[]", reasoning_content="[1, 2, 300, 400]"),
        encode_completion([{"type": "thinking", "thinking": "[1, 2, 300, 400]"}, {"type": "text", "text": "[]"}]),
    ],
)
def test_find_inconsistencies_ignores_separate_reasoning(start_server, body):
    mock = start_server(lambda handler: send_response(handler, body=body))
    assert vlm.find_inconsistencies(ServerVlm("model", mock.url), IMAGE, IMAGE).clean


TRUNCATED_REASONING = [
    encode_completion(None, "length"),
    encode_completion("Let me see. Perhaps [1, 2, 300, 400]", "length"),
    encode_completion("<think>Perhaps [1, 2, 300, 400]", "length"),
    encode_completion("[]", "length", reasoning="Perhaps [1, 2, 300, 400]"),
]


@pytest.mark.parametrize("body", [*TRUNCATED_REASONING, encode_completion("[]", "length")])
def test_find_inconsistencies_does_not_report_truncated_reply_as_clean(start_server, body):
    mock = start_server(lambda handler: send_response(handler, body=body))
    answer = vlm.find_inconsistencies(ServerVlm("model", mock.url), IMAGE, IMAGE)
    assert not answer.boxes
    assert not answer.clean


@pytest.mark.parametrize(("second_status", "expected_clean"), [(200, True), (400, False)])
@pytest.mark.parametrize("body", TRUNCATED_REASONING)
def test_find_inconsistencies_requests_more_tokens_for_reasoning(start_server, body, second_status, expected_clean):
    responses = iter([(200, body), (second_status, encode_completion("[]"))])
    mock = start_server(lambda handler: send_response(handler, *next(responses)))
    assert vlm.find_inconsistencies(ServerVlm("model", mock.url), IMAGE, IMAGE).clean is expected_clean
    first, second = (request.parameters["max_tokens"] for request in mock.requests)
    assert second == first + REASONING_TOKENS
