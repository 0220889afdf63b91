"""An OpenAI-compatible server on loopback, whose reply depends only on the requested model."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def run_chat_server(replies_by_model):
    """Yield the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()
            completion = {"choices": [{"message": {"content": replies_by_model[request["model"]]}}]}
            self.wfile.write(json.dumps(completion).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()
