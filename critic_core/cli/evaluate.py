"""`critic eval`: the paper's metrics on a benchmark."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from .. import defaults
from . import options
from .exit_codes import ExitCode

_EXIT_CODES = "Exit code: 0 done; 1 a metric is unavailable; 2 the run failed; 3 some image was not scored."


def add_subcommand(subcommands: Any) -> None:
    summary = "score images against their references, before and after correction"
    parser = subcommands.add_parser("eval", help=summary, description=f"{summary.capitalize()}.", epilog=_EXIT_CODES)
    add = parser.add_argument
    add("jobs", type=Path, metavar="JOBS", help="a job file, as for `critic fix`")
    add("-o", "--output", type=Path, metavar="NAME.json", help="write the result here, and its table to NAME.md")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--fixed", type=Path, metavar="DIRECTORY", help="the output directory of `critic fix`")
    add_exclusive("--before-only", action="store_true", help="there are no corrected images")
    add("--region", choices=("subject", "whole"), default="subject", help="what is scored (default %(default)s)")
    add("--metrics", default="clip,dino,dreamsim,ocr", metavar="NAMES", help="default %(default)s")
    add("--clip", default=defaults.CLIP, metavar="MODEL", help="hf-hub:NAME or local-dir:PATH (default %(default)s)")
    add("--dino", default=defaults.DINO, metavar="MODEL", help="a Hub name or a directory (default %(default)s)")
    options.add_model_options(parser, "grounds the subject, and proposes boxes")
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..evaluation import Scorer, format_table, summarize_rows
    from ..evaluation.benchmark import evaluate_job, read_benchmark
    from ..evaluation.result_files import check_result_path, write_result
    from .model_setup import create_assistant, create_model_store

    jobs = read_benchmark(arguments.jobs, arguments.fixed, arguments.before_only)
    if arguments.output:
        image_paths = [path for job in jobs for path in (*job.inputs, job.output) if path]
        check_result_path(arguments.output, [arguments.jobs, *image_paths])
    models = create_model_store(arguments)
    assistant = create_assistant(arguments, models)
    metrics = arguments.metrics.replace(",", " ").split()
    scorer = Scorer(models, metrics, {"clip": arguments.clip, "dino": arguments.dino})
    rows = [evaluate_job(job, scorer, arguments.region, assistant) for job in tqdm(jobs, unit="image", disable=None)]
    result = summarize_rows(scorer, arguments.region, rows)
    # The files are written first, so that a closed pipe does not lose the result.
    if arguments.output:
        write_result(arguments.output, result)
    for row in rows:
        if "error" in row:
            print(f"{row.get('generated') or 'job'}: error: {row['error']}", file=sys.stderr)
    print(format_table(result))
    if any("error" in row for row in rows):
        return ExitCode.JOB_ERROR
    return ExitCode.NEEDS_REVIEW if scorer.unavailable else ExitCode.SUCCESS
