"""Detection and localization on synthetic pairs. It prints each mean and its count, as JSON.

The calibration and the tests use seeds below 8000. The default seeds are for reporting.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from critic_core.datasets.synthetic.artwork import DEFECT_TYPES, DefectType
from critic_core.datasets.synthetic.pairs import Pair, make_pair
from critic_core.detection.detector import inspect_image
from critic_core.detection.localization import locate_findings
from critic_core.regions import Finding

Metrics = dict[str, list[float]]
PairKind = Literal["faulty", "faultless", "other"]


def generate_pairs(first_seed: int, count: int) -> Iterator[tuple[PairKind, Pair]]:
    """Of every eight pairs, four are faulty, three are faultless, and one has another product's reference."""
    for seed in range(first_seed, first_seed + count):
        index = seed % 8
        defects: list[DefectType] = [DEFECT_TYPES[(seed // 8 + index) % len(DEFECT_TYPES)], DEFECT_TYPES[seed % 2]]
        pair = make_pair(seed, defects if index < 4 else [], finger=index in (3, 5), twice=index == 2)
        if index == 7:
            yield "other", replace(pair, reference=make_pair(seed + 10**6, 0).reference)
        else:
            yield "faulty" if index < 4 else "faultless", pair


def record_metrics(kind: PairKind, pair: Pair, metrics: Metrics) -> None:
    inspection = inspect_image(pair.generated, [pair.reference])
    boxes = [finding.box for finding in inspection.findings]
    if kind == "other":
        metrics["other_no_match"].append(inspection.status == "no_match")
        metrics["other_not_painted"].append(inspection.status in ("no_match", "needs_review"))
        return
    metrics[f"{kind}_clean"].append(inspection.status == "clean")
    metrics["precision"] += [sum(box.intersection_over_area(d.box) for d in pair.defects) >= 0.3 for box in boxes]
    given = tuple(Finding(defect.box, "given", 1, "") for defect in pair.defects)
    for defect, finding in zip(
        pair.defects, locate_findings(replace(inspection, findings=given)).findings, strict=True
    ):
        is_found = any(defect.box.intersection_over_area(box) > 0.5 for box in boxes)
        metrics["recall"].append(is_found)
        metrics[f"recall_{defect.kind}"].append(is_found)
        if defect.reference_box:
            metrics["mean_iou"].append(finding.source.box.iou(defect.reference_box) if finding.source else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=8000, help="the first seed")
    parser.add_argument("--count", type=int, default=64)
    arguments = parser.parse_args()
    all_metrics: Metrics = defaultdict(list)
    for pair_kind, synthetic_pair in generate_pairs(arguments.first, arguments.count):
        record_metrics(pair_kind, synthetic_pair, all_metrics)
    print(json.dumps({name: [round(float(np.mean(v)), 3), len(v)] for name, v in sorted(all_metrics.items())}))
