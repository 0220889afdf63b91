"""Fit the coefficients of critic_core/detection/calibration.py, and print them with their cross-validated AUC.

python -m detector_training.fit_calibration ASSET_DIRECTORY PAIR_DIRECTORY      (from scripts/)

Each subdirectory of PAIR_DIRECTORY has reference.*, generated.* and a case.json with `defects` and `ignore`, which are
lists of objects with a `box`. A pair named photos-* has two photographs of one object, and is also used swapped.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from critic_core import images
from critic_core.datasets.synthetic.artwork import Fonts
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.detection.calibration import compute_log_risk, extract_features
from critic_core.detection.decision import Thresholds, decide_element
from critic_core.detection.evidence import Evidence
from critic_core.detection.instance_result import measure_instance
from critic_core.imaging.geometry import Box
from critic_core.imaging.types import ImageArray
from critic_core.model_store import ModelStore
from critic_core.registration.instance import register_instances

from .assets import Assets

FOLD_COUNT = 8
L2_WEIGHT = 1.0


class LabelledPair(NamedTuple):
    name: str
    reference: ImageArray
    generated: ImageArray
    defect_boxes: list[Box]
    ignored_boxes: list[Box]


class Example(NamedTuple):
    name: str
    evidence: Evidence
    # None where the element only touches a defect or a borderline area.
    is_defective: bool | None
    is_image_faulty: bool


def read_pairs(directory: Path) -> Iterator[LabelledPair]:
    for path in sorted(directory.glob("*/case.json")):
        case = json.loads(path.read_bytes())
        reference, generated = (
            images.read(next(path.parent.glob(f"{n}.*"))).pixels for n in ("reference", "generated")
        )
        defects, ignored = (
            [Box(*map(round, item["box"])) for item in case.get(key, [])] for key in ("defects", "ignore")
        )
        yield LabelledPair(path.parent.name, reference, generated, defects, ignored)
        if path.parent.name.startswith("photos"):
            yield LabelledPair(f"{path.parent.name}-swapped", generated, reference, [], [])


def draw_pairs(assets: Assets, count: int) -> Iterator[LabelledPair]:
    latin, cjk = (tuple(map(str, assets.list_files(p))) for p in ("fonts/*-latin-[47]00-*", "fonts/noto-*-chinese-*"))
    for seed in range(count):
        # Real pairs have few correct lines at the limit of legibility, so the last third are small products.
        is_small = seed >= count * 2 // 3
        defect_count, height = (seed % 2, 0.17 + seed % 5 * 0.025) if is_small else (3 * (seed % 3 > 0), None)
        pair = make_pair(
            seed, defect_count, fonts=Fonts(latin, cjk), finger=seed % 4 == 0 and not is_small, height=height
        )
        yield LabelledPair(f"synthetic-{seed}", pair.reference, pair.generated, [d.box for d in pair.defects], [])


def measure_pair(models: ModelStore, pair: LabelledPair) -> Iterator[Example]:
    for instance in register_instances(models, pair.generated, [pair.reference])[:1]:
        measurements = measure_instance(instance).measurements
        line_boxes = [measurement.pair.image_box for measurement in measurements if measurement.evidence.is_line]
        for measurement in measurements:
            box = measurement.pair.image_box
            defect, ignored = (
                sum(map(box.intersection_over_area, boxes)) for boxes in (pair.defect_boxes, pair.ignored_boxes)
            )
            label = True if defect >= 0.5 else None if defect > 0.1 or ignored >= 0.3 else False
            # The label of an emblem may be due to its text, which is measured apart.
            if (
                label
                and not measurement.evidence.is_line
                and any(b.intersection_over_area(box) > 0.8 for b in line_boxes)
            ):
                label = None
            yield Example(pair.name, measurement.evidence, label, bool(pair.defect_boxes))


def fit_logistic(features: NDArray, labels: NDArray, weights: NDArray) -> NDArray:
    """Fit a regularized logistic regression. Column 0 is the bias; the other coefficients are not negative."""
    penalties = L2_WEIGHT * features.var(0)

    def compute_loss(coefficients: NDArray) -> tuple[float, NDArray]:
        logits = features @ coefficients
        loss = weights @ (np.logaddexp(0, logits) - labels * logits) + penalties @ coefficients**2
        return loss, (weights * (special.expit(logits) - labels)) @ features + 2 * penalties * coefficients

    bounds = [(None, None), *[(0, None)] * (features.shape[1] - 1)]
    return optimize.minimize(compute_loss, np.zeros(features.shape[1]), jac=True, bounds=bounds).x


def fit_elements(examples: Sequence[Example]) -> tuple[dict[str, float], NDArray]:
    """Return the coefficients, and each example's probability from a fit without its product."""
    names = list(extract_features(examples[0].evidence))
    features = np.array([list(extract_features(example.evidence).values()) for example in examples])
    labels = np.array([bool(example.is_defective) for example in examples])
    weights = np.array(list(map(get_weight, examples)))
    # A case is named SOURCE-PRODUCT[-VARIANT].
    folds = np.unique([example.name.split("-")[1] for example in examples], return_inverse=True)[1] % FOLD_COUNT
    logits = np.zeros(len(examples))
    for fold in range(FOLD_COUNT):
        logits[folds == fold] = features[folds == fold] @ fit_logistic(features, labels, weights * (folds != fold))
    coefficients = fit_logistic(features, labels, weights).round(2).tolist()
    return {name: value for name, value in zip(names, coefficients, strict=True) if value}, special.expit(logits)


def is_compared(example: Example) -> bool:
    """Return whether the element is visible, large enough and located, whatever the current coefficients."""
    return decide_element(example.evidence, Thresholds(defect_probability=0)).probability is not None


def get_weight(example: Example) -> float:
    """The labels of a real faulty image omit some of its defects, and synthetic pairs are easier than real ones."""
    if example.is_defective is None:
        return 0
    return 0.5 if is_synthetic(example) else 0.4 if example.is_image_faulty and not example.is_defective else 1


def is_synthetic(example: Example) -> bool:
    return example.name.startswith("synthetic")


def print_calibration(examples: Sequence[Example]) -> None:
    compared = [e for e in examples if is_compared(e)]
    image_probabilities: dict[tuple[str, bool], list[float]] = {}
    for name, is_line in (("LINE", True), ("GRAPHIC", False)):
        group = [example for example in compared if example.evidence.is_line == is_line]
        coefficients, probabilities = fit_elements(group)
        scores: dict[bool | None, list[float]] = {True: [], False: [], None: []}
        for example, probability in zip(group, probabilities.tolist(), strict=True):
            if not is_synthetic(example):
                scores[example.is_defective].append(probability)
                image_probabilities.setdefault((example.name, example.is_image_faulty), []).append(probability)
        auc = stats.mannwhitneyu(scores[True], scores[False])[0] / len(scores[True]) / len(scores[False])
        counts = f"{len(scores[True])} defective and {len(scores[False])} correct"
        print(f"{name}_COEFFICIENTS = {coefficients}  # AUC {auc:.3f} on {counts} elements")
    features = np.array([[1, compute_log_risk(probabilities, 0)] for probabilities in image_probabilities.values()])
    labels = np.array([is_faulty for _, is_faulty in image_probabilities])
    bias, slope = fit_logistic(features, labels, np.ones(len(labels))).round(2).tolist()
    print(f"FIDELITY_COEFFICIENTS = { {'bias': bias, 'log_risk': slope} }")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--synthetic", type=int, default=72, help="the number of synthetic pairs")
    arguments = parser.parse_args()
    store = ModelStore()
    sources = read_pairs(arguments.pairs), draw_pairs(Assets(arguments.assets), arguments.synthetic)
    print_calibration([example for pairs in sources for pair in pairs for example in measure_pair(store, pair)])
