"""Fix an image through a running ComfyUI. It needs only aiohttp, which ComfyUI has.

python samples/api_client.py samples/reference.jpg samples/generated.png fixed.png
"""

import argparse
import asyncio
import hashlib
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import aiohttp

DEFAULT_WORKFLOW = Path(__file__).resolve().parents[1] / "workflows/api/quick_fix.json"


async def upload_image(http: aiohttp.ClientSession, path: Path) -> str:
    """Return the name on the server. It is a hash of the content, so it replaces no other upload."""
    content, form = path.read_bytes(), aiohttp.FormData()
    form.add_field("image", content, filename=hashlib.sha256(content).hexdigest()[:16] + path.suffix)
    return (await (await http.post("/upload/image", data=form)).json())["name"]


async def follow_job(socket: aiohttp.ClientWebSocketResponse, graph: dict[str, Any]) -> None:
    """Print the job's progress until it is in the history."""
    async for message in socket:
        # Binary messages are previews.
        match message.json() if message.type == aiohttp.WSMsgType.TEXT else None:
            case {"type": "executing", "data": {"node": None, "prompt_id": _}}:
                return
            case {"type": "executing", "data": {"node": node}} if node in graph:
                print(graph[node]["_meta"]["title"])
            case {"type": "progress", "data": {"value": step, "max": steps}}:
                print(f"  {step}/{steps}")
            case {"type": "execution_error", "data": error}:
                sys.exit(f"{error['node_type']}: {error['exception_message']}")
            case {"type": "execution_interrupted"}:
                sys.exit("The job was cancelled.")
    sys.exit("ComfyUI closed the connection.")


async def fix_image(server: str, workflow: Path, reference: Path, generated: Path) -> tuple[bytes, dict[str, Any]]:
    """Return the corrected image as a PNG, and its report."""
    graph, client_id = json.loads(workflow.read_bytes()), uuid.uuid4().hex
    ids = {node["_meta"]["title"]: node_id for node_id, node in graph.items()}
    async with aiohttp.ClientSession(server, raise_for_status=True) as http:
        for title, path in (("Reference photo", reference), ("Generated picture", generated)):
            graph[ids[title]]["inputs"]["image"] = await upload_image(http, path)
        async with http.ws_connect("/ws", params={"clientId": client_id}, max_msg_size=0) as socket:
            response = await http.post(
                "/prompt", json={"prompt": graph, "client_id": client_id}, raise_for_status=False
            )
            queued = await response.json()
            if not response.ok or queued["node_errors"]:
                sys.exit(f"ComfyUI rejected the graph: {json.dumps(queued, indent=1)}")
            await follow_job(socket, graph)
        outputs = (await (await http.get(f"/history/{queued['prompt_id']}")).json())[queued["prompt_id"]]["outputs"]
        image = await http.get("/view", params=outputs[ids["Result"]]["images"][0])
        return await image.read(), json.loads(outputs[ids["Report"]]["text"][0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write OUTPUT as a PNG, and its report beside it as JSON.")
    for name in ("reference", "generated", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--workflow", type=Path, default=DEFAULT_WORKFLOW)
    arguments = parser.parse_args()
    if arguments.output.suffix.lower() != ".png" or arguments.output.resolve() in map(
        Path.resolve, (arguments.reference, arguments.generated)
    ):
        parser.error("The output must be a .png, and not one of the inputs.")
    try:
        png, report = asyncio.run(
            fix_image(arguments.server, arguments.workflow, arguments.reference, arguments.generated)
        )
    except (OSError, aiohttp.ClientError) as error:
        sys.exit(str(error))
    arguments.output.write_bytes(png)
    arguments.output.with_suffix(".report.json").write_text(json.dumps(report, indent=1))
    print(f"{report['status']}: {arguments.output}")
