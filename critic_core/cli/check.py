"""`critic check`: detect defects and locate them in the reference."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from . import options


def add_subcommand(subcommands: Any) -> None:
    parser = options.add_batch_parser(subcommands, "check", "find what differs from the reference")
    parser.add_argument("--preview", type=Path, metavar="DIRECTORY", help="write each image with its findings drawn")
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from .. import images
    from ..batch.distributed import init_process_group
    from ..batch.jobs import Job
    from ..batch.outputs import OutputWriter, assign_previews
    from ..reporting.schema import Report
    from .batch_command import BatchCommand

    with init_process_group() as shard:
        command = BatchCommand(arguments, shard, arguments.report)
        jobs = command.collect_jobs()
        if arguments.preview:
            jobs = assign_previews(jobs, arguments.preview, command.reserved_paths)
        critic = command.create_critic()

        def check_job(job: Job, writer: OutputWriter) -> Report:
            hints: Any = {key: value for key, value in job.hints.items() if key not in ("scale", "upscaled")}
            result = critic.check(*command.read_images(job), **hints)
            if path := job.output_paths.get("preview"):
                writer.write("preview", images.encode_pixels(path, result.preview()))
            return result.report()

        return command.run_jobs(jobs, check_job, critic.models)
