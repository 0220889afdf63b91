"""Builds each design in the real front end, so that the canvas and API files are exactly what it would save."""

import json
import re
import uuid
from pathlib import Path

from playwright.sync_api import Page

from generate.designs import KONTEXT, REPORT, SAVE, Design, Link, Model, Node
from generate.help_pages import REPOSITORY

WORKFLOW_DIRECTORY = REPOSITORY / "workflows"
_BUILD_SCRIPT = Path(__file__).with_name("build.js").read_text()


def build_workflow_files(page: Page, design: Design) -> dict[Path, str]:
    """Return the text of the canvas file and of the API file, by path."""
    text = f"### {design.title}\n\n" + re.sub(r"(?<!\n)\n(?!\n)", " ", design.note)
    note = Node("note", "MarkdownNote", "How to use it", (SAVE.min_size[0], 190), text=text)
    rows = [
        [design.input_nodes, [design.review], [note, SAVE]],
        [*([[_create_model_note(design)]] if design.models else []), *design.pipeline, [REPORT]],
    ]
    canvas, api = page.evaluate(_BUILD_SCRIPT, [[list(map(_serialize_node, column)) for column in row] for row in rows])
    canvas["id"] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"imagecritic/{design.name}"))
    graphs = {WORKFLOW_DIRECTORY / f"{design.name}.json": canvas, WORKFLOW_DIRECTORY / f"api/{design.name}.json": api}
    return {path: json.dumps(graph, indent=1, ensure_ascii=False) + "\n" for path, graph in graphs.items()}


def _create_model_note(design: Design) -> Node:
    text = "\n".join(f"- [{model.name}]({model.url}) in `models/{model.directory}`" for model in design.models)
    if KONTEXT in design.models:
        text += "\n\nKontext and the critic's files are for **non-commercial** use only."
    return Node("models", "MarkdownNote", "Models to download", (300, 380), text=text)


def _serialize_node(node: Node) -> dict[str, object]:
    values = {name: value.name if isinstance(value, Model) else value for name, value in node.inputs.items()}
    return {
        "key": node.key,
        "classType": node.class_type,
        "title": node.title,
        "minSize": list(node.min_size),
        "links": {name: list(value) for name, value in values.items() if isinstance(value, Link)},
        "widgets": {name: value for name, value in values.items() if not isinstance(value, Link)},
        "models": [{"name": model.name, "url": model.url, "directory": model.directory} for model in node.models],
    }
