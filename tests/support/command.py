"""Helpers for tests of `critic check` and `critic fix`. With both boxes given, no detector runs."""

import json
import sys
from pathlib import Path

from critic_core import images
from critic_core.cli import main
from critic_core.model_store import get_default_store
from critic_core.ocr.reader import read_lines

from .images import TOP, draw_label

REFERENCE_IMAGE, DEFECTIVE_IMAGE = draw_label(), draw_label("LEWQN")
BOX_HINTS = {"boxes": [TOP], "reference_boxes": [TOP]}
BOX_OPTIONS = ("--box", "36,46,170,78", "--reference-box", "36,46,170,78")
JOB = {"reference": "reference.png", "generated": "generated.png"} | BOX_HINTS
CRITIC = (sys.executable, "-m", "critic_core.cli")


def run_with_boxes(command_line, *arguments):
    return main([*command_line.split(), *map(str, arguments), *BOX_OPTIONS])


def write_jobs(*jobs):
    """Write `jobs`, each a dictionary or a line of text, and return the options that run them."""
    lines = [job if isinstance(job, str) else json.dumps(job) for job in jobs]
    Path("jobs.jsonl").write_text("\n".join(lines) + "\n")
    return ["--jobs", "jobs.jsonl", "--report", "report.jsonl"]


def read_report(path="report.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_values(key, path="report.jsonl"):
    return [line.get(key) for line in read_report(path)]


def read_pixels(path):
    return images.read(path).pixels


def is_repaired(pixels, box=TOP):
    """Return whether `box` reads exactly as it does in the reference."""
    lines = read_lines(get_default_store(), pixels, side=480)
    return [line.text for line in lines if line.box.iou(box) > 0.3] == ["LEMON" if box == TOP else "TONIC"]


def write_defective_images(*paths):
    for path in paths:
        images.write(path, DEFECTIVE_IMAGE)
