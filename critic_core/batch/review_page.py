"""The review page: one HTML file that links to a batch's images, and needs no server or network."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from ..errors import CriticError
from ..reporting.ranking import get_review_rank
from ..utils.files import get_relative_path, write_atomically
from .review_items import ReviewItem

EXPORT_NAME = "decisions.jsonl"

_SIGNATURE = b'<meta name="generator" content="critic review"'
_BROWSER_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".avif"}
_REPORT_KEYS = ("status", "reason", "error", "size", "scale", "regions", "fidelity")


def write_review_page(path: Path, report_path: Path, items: Sequence[ReviewItem], *, overwrite: bool) -> None:
    """Write the page. Images that a browser cannot decode are converted into the directory `NAME.files` beside it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise CriticError(f"Cannot write {path}: expected the suffix .html.")
    existing_content = path.resolve().read_bytes() if path.resolve().is_file() else b""
    if existing_content and _SIGNATURE not in existing_content[:1024] and not overwrite:
        raise CriticError(f"{path} is not a review page. Choose another output, or pass --overwrite.")
    get_urls = functools.cache(functools.partial(_get_image_urls, path))

    def encode_item(item: ReviewItem) -> dict[str, Any]:
        line, job = item.line, item.job
        spec = job.to_spec(lambda job_path: job_path.resolve().as_posix())
        return {
            "name": line["generated"] or "(unreadable job)",
            # Stored decisions apply only to the result on which they were made.
            "id": hashlib.sha256(ascii((spec.get("generated"), line.get("job"))).encode()).hexdigest()[:16],
            "job": spec,
            "decisions": line.get("decisions", {}),
            "review": {
                "report": {key: line.get(key) for key in _REPORT_KEYS if key in line},
                "beforeUrl": get_urls(job.generated)[0] if job.generated else "",
                "afterUrl": get_urls(job.output)[0] if job.output and "output" in line else None,
                "referenceUrls": [url for reference in job.references for url in get_urls(reference)],
            },
        }

    data = {
        "title": report_path.name,
        "exportName": EXPORT_NAME,
        "command": _format_command(report_path, items),
        "items": [encode_item(item) for item in sorted(items, key=lambda item: get_review_rank(item.line))],
    }
    directory = resources.files("critic_core.reporting") / "web"
    page = Template((directory / "review_page.html").read_text("utf-8")).substitute(
        # An escaped `<` cannot close the script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        viewer=base64.b64encode((directory / "viewer.js").read_bytes()).decode(),
        script=(directory / "review_page.js").read_text("utf-8"),
    )
    write_atomically(path, page.encode())


def _format_command(report_path: Path, items: Sequence[ReviewItem]) -> str:
    """Return the command that runs the exported jobs and updates the report."""
    engine = next(filter(None, (item.line.get("engine") for item in items)), None)
    words = ["critic", "fix" if engine else "check", "--jobs", EXPORT_NAME, "--report", str(report_path.resolve())]
    words += ["--engine", engine] if engine and engine != "transfer" else []
    words += [f"--save-{key}" for key in ("sheet", "layer", "mask", "psd") if any(key in item.line for item in items)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _get_image_urls(page_path: Path, image_path: Path) -> list[str]:
    """Return a URL for each view in `image_path`, relative to the page."""
    paths = [image_path]
    if image_path.suffix.lower() not in _BROWSER_SUFFIXES:
        paths = _convert_image(image_path, page_path.with_suffix(".files")) or paths
    relative_paths = [get_relative_path(path, page_path.parent) for path in paths]
    return [Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path)) for path in relative_paths]


def _convert_image(path: Path, directory: Path) -> list[Path]:
    """Write each view of `path` as a PNG that is named by its content. An unreadable file has no views."""
    from .. import images

    views = []
    with contextlib.suppress(CriticError):
        views = images.read_views(path)
    converted_paths = []
    for view in views:
        converted_path = directory / f"{hashlib.sha256(view.pixels.tobytes()).hexdigest()[:16]}.png"
        if not converted_path.exists():
            images.write(converted_path, view.pixels)
        converted_paths.append(converted_path)
    return converted_paths
