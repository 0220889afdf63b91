"""Builds the help page of each node, and docs/nodes.md, from the schemas and `advice.md`."""

import re
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]

_SECTIONS = re.split(r"^# (\w+)\n", Path(__file__).with_name("advice.md").read_text(encoding="utf-8"), flags=re.M)
INTRODUCTION = _SECTIONS[0].strip()
ADVICE = {name: text.strip() for name, text in zip(_SECTIONS[1::2], _SECTIONS[2::2], strict=True)}


def build_help_files(object_info: dict[str, Any]) -> dict[Path, str]:
    """Return the text of each page, by path. `object_info` is the response of `GET /object_info`."""
    schemas = {name: schema for name, schema in object_info.items() if schema["category"] == "ImageCritic"}
    if mismatches := schemas.keys() ^ ADVICE.keys():
        raise ValueError(f"advice.md must have one section for each node. Mismatches: {sorted(mismatches)}")
    pages = {REPOSITORY / f"web/docs/{name}.md": _format_page(schemas[name]) for name in ADVICE}
    rows = [f"| [{name}](../web/docs/{name}.md) | {schemas[name]['description']} |" for name in ADVICE]
    return pages | {REPOSITORY / "docs/nodes.md": INTRODUCTION.replace("{nodes}", "\n".join(rows)) + "\n"}


def _format_page(schema: dict[str, Any]) -> str:
    """The page uses lists, because the help panel is too narrow for tables."""
    inputs = [
        f"- **{name}** ({_describe_input(*spec, group)}): {spec[1]['tooltip']}"
        for group in ("required", "optional")
        for name, spec in schema["input"].get(group, {}).items()
    ]
    output_specs = zip(schema["output_name"], schema["output"], schema["output_tooltips"], strict=True)
    outputs = [f"- **{name}** ({socket_type}): {tooltip}" for name, socket_type, tooltip in output_specs]
    parts = [f"# {schema['display_name']}", schema["description"], ADVICE[schema["name"]]]
    return "\n\n".join([*parts, "## Inputs", "\n".join(inputs), "## Outputs", "\n".join(outputs)]) + "\n"


def _describe_input(socket_type: str, options: dict[str, Any], group: str) -> str:
    default = options.get("default", "")
    if "template" in options:
        (socket_type, _), *_ = options["template"]["input"]["required"].values()
    elif socket_type == "COMBO":
        # A list of files depends on what the user has installed.
        socket_type = "file" if str(default).endswith(".safetensors") else " / ".join(options["options"])
    notes = [] if default == "" or isinstance(default, dict) else [f"default {default}"]
    notes += ["advanced"] if options.get("advanced") else ["optional"] if group == "optional" else []
    return "; ".join([socket_type, *notes])
