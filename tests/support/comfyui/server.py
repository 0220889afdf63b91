"""Run ComfyUI on loopback with this pack installed, and call its HTTP API."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import requests

from support.comfyui.graph import Graph
from support.comfyui.install import REPO, find_comfyui
from support.device import DEVICE

# Hyphenated, as users have it. The name cannot be imported, which exposes absolute imports.
PACK_NAME = "ComfyUI-ImageCritic"
TIMEOUT_SECONDS = 240
JOB_STATUS_BY_EVENT = {
    "execution_success": "completed",
    "execution_error": "failed",
    "execution_interrupted": "cancelled",
}


class Server:
    def __init__(self, base, url, process):
        self.base, self.url, self.process = base, url, process
        self.http = requests.Session()
        self.http.trust_env = False

    def graph(self):
        return Graph(self)

    def get(self, route):
        response = self.http.get(self.url + route, timeout=60)
        response.raise_for_status()
        return response.json()

    def post(self, route, body=None):
        return self.http.post(self.url + route, json=body or {}, timeout=60)

    def add_model(self, model_type, path):
        """Link a file into the directory of `model_type` (such as "loras"), and return its name there."""
        link = self.base / "models" / model_type / Path(path).name
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        return link.name

    def log(self):
        return (self.base / "server.log").read_text(errors="replace")

    def execute(self, prompt, on_event=None, extra_data=None):
        """Run an API-format graph and return its websocket messages. Binary messages have the type "preview"."""
        # Playwright's synchronous API occupies this thread's event loop while a browser is open.
        with ThreadPoolExecutor(1) as executor:
            events = executor.submit(asyncio.run, self._execute(prompt, on_event, extra_data or {})).result()
        self.assert_job_listed(events[-1]["data"]["prompt_id"], JOB_STATUS_BY_EVENT[events[-1]["type"]])
        return events

    def get_outputs(self, prompt_id):
        """Return the `ui` outputs of a finished job by node id. The history is written after the job's last event."""
        return wait_until(lambda: self.get(f"/history/{prompt_id}"))[prompt_id]["outputs"]

    def assert_job_listed(self, prompt_id, expected_status="completed"):
        """One malformed `ui` output makes the job list fail for every job of the server."""
        self.get_outputs(prompt_id)
        statuses = {job["id"]: job["status"] for job in self.get("/api/jobs")["jobs"]}
        assert statuses[prompt_id] == expected_status
        assert self.get(f"/api/jobs/{prompt_id}")["status"] == expected_status

    async def _execute(self, prompt, on_event, extra_data):
        client_id, events = uuid.uuid4().hex, []
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId={client_id}") as ws:
            response = self.post("/prompt", {"prompt": prompt, "client_id": client_id, "extra_data": extra_data})
            assert response.ok, response.text
            assert response.json()["node_errors"] == {}
            async for message in ws:
                is_binary = message.type == aiohttp.WSMsgType.BINARY
                events.append({"type": "preview", "data": message.data} if is_binary else message.json())
                if on_event:
                    on_event(events[-1])
                if events[-1]["type"] in JOB_STATUS_BY_EVENT:
                    return events
        raise ConnectionError(f"ComfyUI exited during a job:\n{self.log()[-4000:]}")


def wait_until(get_value, timeout=TIMEOUT_SECONDS):
    """Poll `get_value` and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {timeout} s.")
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def run_server(base, *flags, env=None, pack=REPO, python=sys.executable):
    """Yield a server whose inputs, outputs, models and custom nodes are under `base`. `pack=None` links no pack."""
    for directory in ("custom_nodes", "probes"):
        (base / directory).mkdir(parents=True, exist_ok=True)
    for name, target in {PACK_NAME: pack, "probe-pack": Path(__file__).with_name("probe_pack")}.items():
        link = base / "custom_nodes" / name
        if target and not link.exists():
            link.symlink_to(target, target_is_directory=True)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [python, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:", *flags]
    command += ["--cpu"] if DEVICE == "cpu" else []
    with (base / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=find_comfyui(), env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        server = Server(base, f"http://127.0.0.1:{port}", process)
        wait_until(lambda: _is_listening(server))
        assert f"IMPORT FAILED): {base}" not in server.log(), server.log()
        yield server
    finally:
        process.kill()
        process.wait()


def _is_listening(server):
    if server.process.poll() is not None:
        raise ConnectionError(f"ComfyUI exited at startup:\n{server.log()[-4000:]}")
    with contextlib.suppress(requests.ConnectionError):
        return server.get("/system_stats")
