"""`critic review`: write a page on which a person reviews a batch."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from .console import print_line
from .exit_codes import ExitCode


def add_subcommand(subcommands: Any) -> None:
    summary = "write a page for reviewing a report and exporting decisions"
    parser = subcommands.add_parser("review", help=summary, description=f"{summary.capitalize()}.")
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="the report of `critic check` or `critic fix`")
    add("-o", "--output", type=Path, metavar="FILE", help="default: review.html beside the report")
    add("--overwrite", action="store_true", help="replace an existing file that is not a review page")
    group = parser.add_argument_group("for a report of release 0.1.0, which does not record its references")
    add = group.add_mutually_exclusive_group().add_argument
    add("--reference", type=Path, metavar="REFERENCE", help="the run's reference file or directory")
    add("--jobs", type=Path, metavar="FILE", help="the run's job file")
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from ..batch.report_file import ReportFile
    from ..batch.review_items import load_review_items
    from ..batch.review_page import write_review_page

    path = arguments.output or arguments.report.with_name("review.html")
    items = load_review_items(ReportFile(arguments.report), arguments.reference, arguments.jobs)
    write_review_page(path, arguments.report, items, overwrite=arguments.overwrite)
    if missing_count := sum(not item.job.references for item in items if item.line["status"] != "error"):
        advice = "Pass the run's --reference or --jobs, or add them to the exported jobs."
        print_line(f"The report does not name the references of {missing_count} images. {advice}", sys.stderr)
    print_line(f"Open {path} in a browser.", sys.stdout)
    return ExitCode.SUCCESS
