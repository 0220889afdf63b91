"""`critic curate`: build a dataset of triplets."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import defaults
from ..errors import CriticError
from . import options
from .exit_codes import ExitCode

if TYPE_CHECKING:
    from ..datasets.curation.pipeline import CurationConfig
    from ..datasets.curation.tasks import Task

_SYNTHETIC_SAMPLE_COUNT = 100
_SAMPLES_PER_PHOTO = 8
# The arguments that a resumed run must share. They are the keys of `settings` in dataset.json.
_STORED_ARGUMENTS = "seed resolution tag vlm kontext sam fill base lora detail_encoder steps"
_EXIT_CODES = "Exit code: 0 done; 1 every sample was dropped; 2 the run failed; 3 some file could not be read."


def add_subcommand(subcommands: Any) -> None:
    summary = "build training triplets from product photos"
    parser = subcommands.add_parser("curate", help=summary, description=f"{summary.capitalize()}.", epilog=_EXIT_CODES)
    add = parser.add_argument
    add("products", nargs="?", type=Path, metavar="PRODUCTS", help="a photo or a directory (default: synthetic ones)")
    add("-o", "--output", type=Path, required=True, metavar="DIRECTORY", help="the dataset to create or resume")
    add("--pictures", type=Path, metavar="DIRECTORY", help="scenes without defects, each named as its product's photo")
    count_help = f"samples per photo ({_SAMPLES_PER_PHOTO}), per scene (1), or synthetic ({_SYNTHETIC_SAMPLE_COUNT})"
    add("--count", type=int, help=count_help)
    add("--tag", help=f"what the products are (default: from the VLM, or '{defaults.TAG}')")
    add("--resolution", type=int, default=defaults.RESOLUTION, help="the side of a square sample (default %(default)s)")
    add("--seed", type=int, default=defaults.SEED, help="default %(default)s")

    add = parser.add_argument_group("the paper's models, by Hub name or directory; each is optional").add_argument
    for flag, default_name, purpose in (
        ("--kontext", "black-forest-labs/FLUX.1-Kontext-dev", "generates scenes"),
        ("--sam", "facebook/sam2.1-hiera-large", "segments the product"),
        ("--fill", "black-forest-labs/FLUX.1-Fill-dev", "degrades the product"),
    ):
        add(flag, nargs="?", const=default_name, metavar="MODEL", help=f"{purpose} (with no name, {default_name})")
    add("--steps", type=int, default=defaults.STEPS, help="sampling steps of every Flux model (default %(default)s)")

    add = parser.add_argument_group("enhancing targets with a trained critic").add_argument
    add("--lora", metavar="FILE", help="the critic's lora.safetensors")
    add("--detail-encoder", metavar="FILE", help="the critic's detail_encoder.safetensors")
    add("--base", metavar="MODEL", help="the Kontext model that the critic runs on")
    add("--enhance", type=Path, metavar="DATA", help="only copy this dataset, with its targets enhanced")
    options.add_model_options(parser, "filters, tags, grounds and verifies")
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..datasets.curation.writer import DROPPED_DIRECTORY, initialize_dataset, write_sample

    _check_arguments(arguments)
    tasks = _create_tasks(arguments)
    initialize_dataset(arguments.output, {name: getattr(arguments, name) for name in _STORED_ARGUMENTS.split()})
    config = _create_config(arguments)
    drop_counts: Counter[str] = Counter()
    for task in (progress := tqdm(tasks, unit="sample", disable=None)):
        if drop := write_sample(arguments.output, task, config, arguments.seed):
            drop_counts[drop["step"]] += 1
            if drop["step"] == "read":
                progress.write(f"{task.name}: error: {drop['reason']}", sys.stderr)
    kept_count = len(tasks) - drop_counts.total()
    print(f"Kept {kept_count} of {len(tasks)} samples in {arguments.output}.")
    if drop_counts:
        counts = ", ".join(f"{count} at {step}" for step, count in drop_counts.most_common())
        print(f"Dropped {counts}. The reasons are in {arguments.output / DROPPED_DIRECTORY}.")
    if drop_counts["read"]:
        return ExitCode.JOB_ERROR
    return ExitCode.SUCCESS if kept_count else ExitCode.NEEDS_REVIEW


def _check_arguments(arguments: argparse.Namespace) -> None:
    from ..kontext.prompt import PromptTemplate
    from ..utils.validation import check_range

    # This raises for a tag that is too long or contains a trigger word.
    PromptTemplate.from_tag(arguments.tag or "")
    check_range("resolution", arguments.resolution, defaults.MIN_RESOLUTION, defaults.MAX_RESOLUTION)
    check_range("seed", arguments.seed, 0, 2**64 - 1)
    check_range("steps", arguments.steps, 1, 1000)
    if arguments.count is not None:
        check_range("count", arguments.count, 1, 100_000)
    critic_files = arguments.lora, arguments.detail_encoder
    if (any(critic_files) or arguments.enhance or arguments.base) and not all(critic_files):
        raise CriticError("Enhancing needs both --lora and --detail-encoder.")
    if arguments.enhance and (arguments.products or arguments.pictures):
        raise CriticError("--enhance cannot be combined with PRODUCTS or --pictures.")
    if arguments.enhance and arguments.output.resolve().is_relative_to(arguments.enhance.resolve()):
        raise CriticError(f"The output {arguments.output} is inside the input {arguments.enhance}. Choose another.")
    if arguments.pictures and (not arguments.products or arguments.kontext):
        raise CriticError("--pictures needs PRODUCTS, and cannot be combined with --kontext.")


def _create_tasks(arguments: argparse.Namespace) -> list[Task]:
    from ..datasets.curation import tasks

    if arguments.enhance:
        return tasks.create_enhancement_tasks(arguments.enhance, arguments.resolution)
    if arguments.pictures:
        return tasks.create_scene_tasks(arguments.products, arguments.pictures, arguments.count or 1)
    if arguments.products:
        return tasks.create_photo_tasks(arguments.products, arguments.count or _SAMPLES_PER_PHOTO)
    return tasks.create_synthetic_tasks(arguments.count or _SYNTHETIC_SAMPLE_COUNT)


def _create_config(arguments: argparse.Namespace) -> CurationConfig:
    from ..datasets.curation.models import load_inpainter, load_scene_generator, load_segmenter
    from ..datasets.curation.pipeline import CurationConfig
    from ..kontext.corrector import SamplingConfig
    from .model_setup import create_assistant, create_model_store

    models = create_model_store(arguments)
    assistant = create_assistant(arguments, models)
    critic = None
    if arguments.lora:
        from ..kontext.diffusers_backend.loading import load_kontext

        critic = load_kontext(arguments.base, arguments.lora, arguments.detail_encoder, device=models.device)
    return CurationConfig(
        models=models,
        resolution=arguments.resolution,
        tag=arguments.tag,
        scene_generator=arguments.kontext and load_scene_generator(arguments.kontext, arguments.steps, models.device),
        vlm_model=assistant.model if assistant else None,
        segmenter=arguments.sam and load_segmenter(arguments.sam, models.device),
        inpainter=arguments.fill and load_inpainter(arguments.fill, arguments.steps, models.device),
        critic=critic,
        sampling=SamplingConfig(steps=arguments.steps, seed=arguments.seed),
    )
