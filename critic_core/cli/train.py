"""`critic train`: a LoRA and a detail encoder on Kontext, or a small model from scratch."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .. import defaults
from ..errors import CriticError
from ..training.config import DEFAULT_RANK, SmallModelConfig, TrainingConfig, convert_validation_error
from .exit_codes import ExitCode

_MAX_VALIDATION_SAMPLES = 4


def add_subcommand(subcommands: Any) -> None:
    summary = "train a critic on triplets"
    parser = subcommands.add_parser("train", help=summary, description=f"{summary.capitalize()}, or resume a run.")
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a dataset in the Critic-10K layout, as `curate` writes it")
    add("-o", "--output", type=Path, required=True, metavar="DIRECTORY", help="for weights, logs and the state file")
    add("--validation", type=Path, metavar="DATA", help="samples to correct at each checkpoint (default: from DATA)")
    add("--resolution", type=int, default=defaults.RESOLUTION, help="the side of a square sample (default %(default)s)")
    for name, field in TrainingConfig.model_fields.items():
        if field.description:
            flag = f"--{name.replace('_', '-')}"
            help_text = f"{field.description} (default %(default)s)"
            add(flag, type=type(field.default), default=field.default, metavar="N", help=help_text)
    add("--mixed-precision", choices=("bf16", "no"), help="default: bf16 on a device that supports it")
    add("--gradient-checkpointing", action=argparse.BooleanOptionalAction, default=True, help="saves memory")

    add = parser.add_argument_group("model").add_argument
    add("--base", metavar="MODEL", help="FLUX.1 Kontext: a directory in diffusers' layout, or a Hub name")
    add("--lora", type=Path, metavar="FILE", help="the initial lora.safetensors")
    add("--detail-encoder", type=Path, metavar="FILE", help="the initial detail_encoder.safetensors")
    add("--rank", type=int, help=f"the rank of a new LoRA (default {DEFAULT_RANK})")
    add("--from-scratch", metavar="JSON", help='train a small model with these sizes, such as {"heads": 4}')
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    import torch

    from ..datasets.triplets import TripletDataset
    from ..training.loop import create_accelerator, train_model
    from ..training.lora_model import create_lora_model
    from ..training.small_model import create_small_model
    from ..utils.validation import check_range

    with convert_validation_error("training settings"):
        config = TrainingConfig(**{name: getattr(arguments, name) for name in TrainingConfig.model_fields})
    check_range("resolution", arguments.resolution, defaults.MIN_RESOLUTION, defaults.MAX_RESOLUTION)
    weight_paths = arguments.lora, arguments.detail_encoder
    if arguments.from_scratch and (arguments.base or any(weight_paths) or arguments.rank is not None):
        raise CriticError("--from-scratch cannot be combined with --base, --lora, --detail-encoder or --rank.")
    dataset = TripletDataset(arguments.data, arguments.resolution)
    validation_set = TripletDataset(arguments.validation, arguments.resolution) if arguments.validation else dataset
    validation_samples = [validation_set[index] for index in range(min(len(validation_set), _MAX_VALIDATION_SAMPLES))]

    accelerator = create_accelerator(config, arguments.output, [path for path in weight_paths if path])
    if arguments.from_scratch:
        model = create_small_model(SmallModelConfig.parse_json(arguments.from_scratch), config.seed, accelerator.device)
    else:
        dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
        model = create_lora_model(
            arguments.base, *weight_paths, rank=arguments.rank, seed=config.seed, device=accelerator.device, dtype=dtype
        )
    train_model(accelerator, model, dataset, arguments.output, config, validation_samples)
    accelerator.print(f"The weights are in {arguments.output}.")
    return ExitCode.SUCCESS
