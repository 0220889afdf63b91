"""`critic fix`: detect, locate, correct and verify, in rounds."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import defaults
from ..errors import CriticError
from . import engines, options
from .console import print_line

if TYPE_CHECKING:
    from ..api import Critic
    from ..batch.jobs import Job
    from ..batch.outputs import OutputWriter
    from ..reporting.schema import Report
    from .batch_command import BatchCommand

_SIDECARS = {
    "sheet": "OUT.sheet.png: before, after and reference side by side",
    "layer": "OUT.layer.png: the repairs alone, as RGBA",
    "mask": "OUT.mask.png: the mask outside which nothing changed",
    "psd": "OUT.psd: the original, and a masked layer for each repair",
}


def add_subcommand(subcommands: Any) -> None:
    parser = options.add_batch_parser(subcommands, "fix", "correct what differs from the reference")
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help="a file, or a directory for a batch (default: NAME.fixed.png)")
    add("--engine", choices=engines.ENGINES, help="default: transfer, or kontext if its weights are named")
    add("--rounds", type=int, default=defaults.ROUNDS, help="the maximum attempts for a region (default %(default)s)")
    add("--scale", type=float, metavar="N", help="enlarge the image, and redraw its print at the new size")
    add("--upscaled", type=Path, metavar="FILE", help="redraw the print in this enlargement of GENERATED")
    add("--interactive", action="store_true", help="show each step, and take yes, no, a box or a tag")
    for key, description in _SIDECARS.items():
        add(f"--save-{key}", dest="sidecars", action="append_const", const=key, help=description)
    engines.add_engine_options(parser)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    engines.select_engine(arguments)
    is_batch = bool(arguments.jobs or (arguments.generated and os.path.isdir(arguments.generated)))
    if is_batch and arguments.upscaled:
        raise CriticError("--upscaled belongs to one image. In a batch, give each job the key `upscaled`.")
    output_file, output_directory = _parse_output(arguments.output, is_batch)
    default_report = output_directory / "report.jsonl" if is_batch and output_directory else None

    from ..api import TRANSFER
    from ..batch.distributed import init_process_group
    from ..batch.outputs import assign_outputs
    from .batch_command import BatchCommand
    from .interactive import TerminalCoordinator

    with init_process_group() as shard:
        if arguments.interactive and shard.world_size > 1:
            raise CriticError("--interactive needs a single process.")
        command = BatchCommand(arguments, shard, arguments.report or default_report, arguments.interactive)
        jobs = [replace(job, output=job.output or output_file) for job in command.collect_jobs()]
        sidecars = [key for key in _SIDECARS if key in (arguments.sidecars or ())]
        jobs = assign_outputs(jobs, output_directory, sidecars, command.reserved_paths)
        settings = {name: getattr(arguments, name) for name in ("rounds", "seed", "feather", "scale")}
        critic = command.create_critic(**{name: value for name, value in settings.items() if value is not None})
        fallback = TRANSFER if arguments.fallback else None
        critic = replace(critic, corrector=engines.create_corrector(arguments), fallback=fallback)
        if arguments.interactive:
            critic = replace(critic, coordinator=TerminalCoordinator(critic.assistant))
        if shard.rank == 0:
            print_line(f"Engine: {critic.corrector.name}{', then transfer' * bool(fallback)}", sys.stderr)
        return command.run_jobs(jobs, functools.partial(_fix_job, command, critic), critic.models)


def _parse_output(output: str | None, is_batch: bool) -> tuple[Path | None, Path | None]:
    """Return `-o` as a file or as a directory. The other value is None."""
    if not output:
        return None, None
    if is_batch and os.path.isfile(output):
        raise CriticError(f"For a batch, -o names a directory, but {output} is a file.")
    is_directory = is_batch or os.path.isdir(output) or output.endswith(("/", "\\"))
    return (None, Path(output)) if is_directory else (Path(output), None)


def _fix_job(command: BatchCommand, critic: Critic, job: Job, writer: OutputWriter) -> Report:
    from .. import images
    from ..utils.progress import enter_stage
    from ..utils.threads import run_cancellable

    paths = job.output_paths
    references, generated = command.read_images(job)
    generated.check_writable(paths["output"])
    with enter_stage("fix", 0, 0.95):
        result = critic.fix(references, generated, **job.hints)
    encoders = {
        "sheet": lambda: images.encode_pixels(paths["sheet"], result.sheet()),
        "layer": lambda: images.encode_pixels(paths["layer"], result.layer()),
        "mask": lambda: images.encode_pixels(paths["mask"], result.mask),
        "psd": result.encode_psd,
        "output": lambda: result.source.encode(paths["output"], result.image, result.mask),
    }
    is_copy = result.source.is_copied(paths["output"], result.image, result.mask)
    with enter_stage("write", 0.95, 1):
        # The corrected image is written last, so that it never lacks a sidecar.
        for key in filter(paths.__contains__, encoders):
            writer.write(key, run_cancellable(encoders[key]), is_copy=is_copy and key == "output")
    return result.report()
