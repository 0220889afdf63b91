"""Fixtures around the `comfy` server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from critic_core.vlm.server import URL_VARIABLE
from support.comfyui import browser


@pytest.fixture(scope="module")
def chromium():
    """It is module-scoped because Playwright occupies the thread's event loop while it runs."""
    with browser.launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def comfy_page(chromium, comfy):
    with browser.open_frontend(chromium, comfy) as page:
        yield page


@pytest.fixture
def vlm_server(comfy):
    """A chat server on loopback that `comfy` uses. It records `requests`, and replies with `get_reply()`."""
    state = SimpleNamespace(requests=[], get_reply=lambda: "[]")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if (reply := state.get_reply()) is not None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def set_url(url):
        graph = comfy.graph()
        graph.run(result=graph.node("SetEnvironment", name=URL_VARIABLE, value=graph.value(url)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        set_url(f"http://127.0.0.1:{server.server_port}/v1")
        yield state
        set_url("")
        server.shutdown()
