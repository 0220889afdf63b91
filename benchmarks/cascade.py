"""Count the FLOPs that the cascade engine would sample on labelled pairs, against the authors' recipe.

    python benchmarks/cascade.py PAIRS_DIRECTORY

Each subdirectory has `reference.*`, `generated.*` and a `case.json` whose `defects` each have a `box` of
[x0, y0, x1, y1]. Pairs without defects are skipped. The detector, the transfer and verification are the real ones. The
diffusion model is replaced by one that returns its input, so every retry runs: the total is an upper bound, and the
first attempt a lower bound. The baseline is one exact crop for each group of labelled defects. The last line is JSON.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flops import count_klein_teraflops, count_kontext_teraflops

from critic_core import defaults
from critic_core.agent.correctors import create_cascade, critic
from critic_core.api import Critic
from critic_core.crops import cut, plan_crops
from critic_core.imaging.geometry import Box
from critic_core.imaging.types import ImageArray
from critic_core.regions import Correspondence, CropPair, Finding, Inspection, Patch

# A labelled defect counts as covered by a region that contains this fraction of its area.
MIN_COVERED_FRACTION = 0.5


class RecordingEditor:
    """Implements `Paint`. It returns each crop unchanged, which verification rejects."""

    def __init__(self) -> None:
        self.first_attempts: list[CropPair] = []
        self.all_attempts: list[CropPair] = []
        self._seen_boxes: set[Box] = set()

    def __call__(self, inspection: Inspection, pairs: Sequence[CropPair], *, tag: str, seed: int) -> list[Patch]:
        self.all_attempts += pairs
        self.first_attempts += [pair for pair in pairs if {each.box for each in pair.findings} - self._seen_boxes]
        self._seen_boxes |= {finding.box for pair in pairs for finding in pair.findings}
        return [Patch(pair.findings, pair.box, cut(inspection, pair)[1]) for pair in pairs]


def count_baseline_crops(image: ImageArray, boxes: Sequence[Box]) -> int:
    """Return the number of crops when only neighboring defects share one."""
    findings = tuple(Finding(box, "given", 1, "", source=Correspondence.from_boxes(box, 0, box)) for box in boxes)
    return len(plan_crops(Inspection(image, (image,), "defects", findings)))


def measure_pair(directory: Path, boxes: Sequence[Box]) -> dict[str, float]:
    editor = RecordingEditor()
    paths = (next(directory.glob(f"{stem}.*")) for stem in ("reference", "generated"))
    result = Critic(corrector=create_cascade(critic(editor))).fix(*paths)
    fixed_boxes = [region.finding.box for region in result.regions if region.verdict == "fixed"]
    sampled_boxes = [finding.box for pair in editor.all_attempts for finding in pair.findings]

    def is_covered(box: Box, region_boxes: Sequence[Box]) -> bool:
        return sum(map(box.intersection_over_area, set(region_boxes))) >= MIN_COVERED_FRACTION

    unrepaired_boxes = [box for box in boxes if not is_covered(box, fixed_boxes)]
    counts: dict[str, float] = {
        "pairs": 1,
        "pairs_sampled": int(bool(editor.all_attempts)),
        "baseline_crops": count_baseline_crops(result.inspection.generated, boxes),
        "regions": len(result.regions),
        "regions_unrepaired": len(result.regions) - len(fixed_boxes),
        "regions_sampled": len(set(sampled_boxes)),
        "defects": len(boxes),
        "defects_unrepaired": len(unrepaired_boxes),
        "defects_unrepaired_and_not_sampled": sum(not is_covered(box, sampled_boxes) for box in unrepaired_boxes),
    }
    for name, pairs in {"first_attempt": editor.first_attempts, "with_retries": editor.all_attempts}.items():
        counts[f"crops_{name}"] = len(pairs)
        counts[f"kontext_{name}_tflop"] = sum(count_kontext_teraflops(pair, "fast") for pair in pairs)
        counts[f"klein_{name}_tflop"] = sum(count_klein_teraflops(pair.size.width * pair.size.height) for pair in pairs)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs_directory", type=Path)
    pairs_directory = parser.parse_args().pairs_directory
    totals: Counter[str] = Counter()
    for path in sorted(pairs_directory.glob("*/case.json")):
        if boxes := [Box(*defect["box"]) for defect in json.loads(path.read_bytes())["defects"]]:
            counts = {name: round(value) for name, value in measure_pair(path.parent, boxes).items()}
            print(path.parent.name, json.dumps(counts), flush=True)
            totals.update(counts)
    if not totals:
        parser.error(f"{pairs_directory} has no */case.json with defects")
    box = Box(0, 0, defaults.RESOLUTION, defaults.RESOLUTION)
    baseline = totals["baseline_crops"] * count_kontext_teraflops(CropPair((), box, 0, box, box.size), "exact")
    # The ratio is null if nothing was sampled.
    ratios = {
        name.replace("_tflop", "_ratio"): round(baseline / value, 1) if value else None
        for name, value in totals.items()
        if name.endswith("_tflop")
    }
    print(json.dumps({**totals, "baseline_tflop": round(baseline), **ratios}))


if __name__ == "__main__":
    main()
