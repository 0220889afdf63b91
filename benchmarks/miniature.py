"""Train the miniature from scratch and score it on test labels, or run the paper's ablation on it.

    python benchmarks/miniature.py runs/miniature
    python benchmarks/miniature.py runs/ablation --ablation

An interrupted run resumes, and a finished run is only scored. The last output line is JSON.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from critic_core import defaults
from critic_core.datasets.synthetic.glyph_grid import GlyphDataset, draw_test_label
from critic_core.kontext.backend import Backend
from critic_core.kontext.corrector import SamplingConfig
from critic_core.training.config import SmallModelConfig, TrainingConfig
from critic_core.training.loop import create_accelerator, train_model
from critic_core.training.small_model import MODEL_FILE, create_small_model, load_small_model

BATCH_SIZE = 4
TRAINING_STEPS = 10_000
ABLATION_STEPS = 800
ABLATION_SEED_COUNT = 3


def train_miniature(
    directory: Path, steps: int, *, seed: int = 0, use_alignment: bool = True, use_encoder: bool = True
) -> Backend:
    config = TrainingConfig(
        steps=steps,
        batch=BATCH_SIZE,
        micro_batch=BATCH_SIZE,
        learning_rate=2e-3,
        warmup_steps=30,
        decay_steps=steps // 2,
        alignment_weight=float(use_alignment),
        seed=seed,
        gradient_checkpointing=False,
        save_every=1000,
    )
    accelerator = create_accelerator(config, directory)
    model = create_small_model(SmallModelConfig(encoder_depth=int(use_encoder)), seed, accelerator.device)
    train_model(accelerator, model, GlyphDataset(steps * BATCH_SIZE), directory, config, [draw_test_label(0).triplet])
    return load_small_model(directory / MODEL_FILE)


def score_model(backend: Backend, label_count: int, steps: int, *, wrong_reference: bool = False) -> dict[str, float]:
    restored, preserved, squared_errors = [], [], []
    for index in range(label_count):
        label = draw_test_label(index)
        triplet = replace(label.triplet, reference=label.wrong_reference) if wrong_reference else label.triplet
        corrected = triplet.correct_degraded(backend, SamplingConfig(steps=steps, seed=index))
        restored.extend(label.get_restored_glyphs(corrected))
        preserved.extend(label.get_correct_glyphs(corrected)[(label.glyphs >= 0) & ~label.corrupted])
        squared_errors.append(np.mean((corrected - triplet.target) ** 2))
    metrics = {
        "restored": 100 * np.mean(restored),
        "preserved": 100 * np.mean(preserved),
        "psnr": -10 * np.log10(np.mean(squared_errors)),
    }
    return {"corrupted_glyphs": len(restored)} | {name: round(float(value), 1) for name, value in metrics.items()}


def run_ablation(directory: Path, steps: int) -> dict[str, list[dict[str, float]]]:
    results = {}
    for use_alignment, use_encoder in itertools.product((False, True), repeat=2):
        name = f"alignment-{use_alignment}_encoder-{use_encoder}".lower()
        results[name] = []
        for seed in range(ABLATION_SEED_COUNT):
            backend = train_miniature(
                directory / f"{name}_{seed}", steps, seed=seed, use_alignment=use_alignment, use_encoder=use_encoder
            )
            results[name].append(score_model(backend, label_count=40, steps=8))
        print(name, results[name], flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--ablation", action="store_true", help="with and without alignment loss and detail encoder")
    parser.add_argument("--steps", type=int, help=f"default: {TRAINING_STEPS}, or {ABLATION_STEPS} per ablation run")
    arguments = parser.parse_args()
    if arguments.ablation:
        print(json.dumps(run_ablation(arguments.output_directory, arguments.steps or ABLATION_STEPS)))
        return
    backend = train_miniature(arguments.output_directory, arguments.steps or TRAINING_STEPS)
    scores = {
        "correct_reference": score_model(backend, 100, defaults.STEPS),
        "wrong_reference": score_model(backend, 100, defaults.STEPS, wrong_reference=True),
    }
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
