"""The cost of fixing one image with the transfer engine, by image size and region count.

    python benchmarks/stages.py [MEGAPIXELS ...]

Each output line has the CPU seconds of each stage in the Python API with the models loaded, the wall seconds of each
node of quick_fix, and the CPU seconds and peak memory of a whole `critic fix` process. It needs a POSIX system.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from critic_core.api import Critic
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.imaging.conversion import to_pil
from critic_core.imaging.geometry import Size
from critic_core.model_store import DIRECTORY_VARIABLE, get_default_directory
from critic_core.utils.progress import observe_progress

REPOSITORY = Path(__file__).resolve().parents[1]
MAX_RENDERED_SIDE = 2000
FIRST_SEED = 9000


@dataclass(frozen=True)
class Case:
    reference: Path
    generated: Path
    # Empty for automatic detection.
    boxes: list[list[int]]


class StageTimer:
    """Adds the time between two calls of `start_stage` to the stage that the first one named."""

    def __init__(self, clock: Any) -> None:
        self._clock = clock
        self._stage = ""
        self._start = clock()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def start_stage(self, stage: str) -> None:
        now = self._clock()
        self._seconds[self._stage] += now - self._start
        self._stage, self._start = stage, now

    def get_totals(self) -> dict[str, float]:
        self.start_stage("")
        return {stage or "other": round(seconds, 2) for stage, seconds in self._seconds.items()}


def write_case(directory: Path, megapixels: float, seed: int, has_boxes: bool) -> Case:
    """Write a synthetic pair with one defect. With `has_boxes`, 30 boxes tile the product's label."""
    side = round(1000 * megapixels**0.5)
    rendered_side = min(side, MAX_RENDERED_SIDE)
    scale = side / rendered_side
    pair = make_pair(seed, ["garbled"], Size(rendered_side, rendered_side), height=0.8)
    paths = directory / f"reference{seed}.png", directory / f"generated{seed}.png"
    for path, image in zip(paths, (pair.reference, pair.generated), strict=True):
        to_pil(image).resize(Size.from_image(image).scale(scale), Image.Resampling.BICUBIC).save(path, compress_level=1)
    center = np.argwhere(pair.subject > 0.5).mean(0)[::-1] * scale
    box_size = np.array([0.09, 0.05]) * side
    corners = [center + (column - 1.5, row - 4.5) * box_size for column in range(3) for row in range(10)]
    boxes = [np.concatenate([corner, corner + box_size]).astype(int).tolist() for corner in corners]
    return Case(*paths, boxes if has_boxes else [])


def measure_api(case: Case) -> dict[str, float]:
    timer = StageTimer(time.process_time)
    with observe_progress(lambda stage, _: timer.start_stage(stage)):
        Critic().fix(case.reference, case.generated, boxes=case.boxes)
    return timer.get_totals()


def measure_nodes(comfy: Any, case: Case) -> dict[str, float]:
    prompt = json.loads((REPOSITORY / "workflows/api/quick_fix.json").read_bytes())
    for node in prompt.values():
        inputs = node["inputs"]
        if node["class_type"] == "LoadImage":
            inputs["image"] = (case.generated if "generated" in inputs["image"] else case.reference).name
        elif node["class_type"] == "InconsistencyDetect":
            inputs["boxes"] = json.dumps(case.boxes) if case.boxes else ""
    timer = StageTimer(time.perf_counter)

    def record_event(event: dict[str, Any]) -> None:
        if event["type"] == "executing" and event["data"]["node"] in prompt:
            timer.start_stage(prompt[event["data"]["node"]]["class_type"])

    if (last_event := comfy.execute(prompt, record_event)[-1])["type"] != "execution_success":
        raise RuntimeError(f"quick_fix failed: {last_event}")
    return timer.get_totals()


def measure_command(case: Case) -> dict[str, float]:
    flags = [f"--box={','.join(map(str, box))}" for box in case.boxes]
    command = [sys.executable, "-m", "critic_core.cli", "fix", case.reference, case.generated, *flags]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    return {
        "exit_code": os.waitstatus_to_exitcode(status),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gigabytes": round(usage.ru_maxrss / 1e6, 1),
    }


def main() -> None:
    sys.path.insert(0, str(REPOSITORY / "tests"))
    from support.comfyui.server import run_server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("megapixels", type=float, nargs="*", default=[1, 12, 48])
    sizes = parser.parse_args().megapixels
    env = os.environ | {DIRECTORY_VARIABLE: str(get_default_directory())}
    with tempfile.TemporaryDirectory() as base, run_server(Path(base), env=env) as comfy:
        directory = Path(base, "input")
        warm_up_case = write_case(directory, 0.5, FIRST_SEED, has_boxes=False)
        measure_api(warm_up_case)
        measure_nodes(comfy, warm_up_case)
        configurations = [(megapixels, has_boxes) for megapixels in sizes for has_boxes in (False, True)]
        for seed, (megapixels, has_boxes) in enumerate(configurations, FIRST_SEED + 1):
            case = write_case(directory, megapixels, seed, has_boxes)
            costs = {"api": measure_api(case), "nodes": measure_nodes(comfy, case), "command": measure_command(case)}
            print(json.dumps({"megapixels": megapixels, "boxes": len(case.boxes)} | costs), flush=True)


if __name__ == "__main__":
    main()
