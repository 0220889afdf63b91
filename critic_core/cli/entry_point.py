"""Argument parsing, and the conversion of errors to exit codes.

Each subcommand's `add_subcommand` sets `run`, a function from the parsed arguments to the exit code. It imports torch
inside `run`, so that `--help` is fast.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import sys
from collections.abc import Sequence

from ..errors import CriticError
from . import check, curate, evaluate, fix, review, train
from .console import print_line
from .exit_codes import ExitCode


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="critic", description="Find and fix the text, logos and details that an image model got wrong."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (check, fix, review, curate, train, evaluate):
        module.add_subcommand(subcommands)
    arguments = parser.parse_args(argv)
    try:
        exit_code = arguments.run(arguments)
        print(end="", flush=True)
        return int(exit_code)
    except CriticError as error:
        return _report_failure(str(error), ExitCode.FATAL_ERROR)
    except BrokenPipeError:
        return _report_failure("Cannot write the output: its reader closed the pipe.", ExitCode.FATAL_ERROR)
    except OSError as error:
        filename = f"{error.filename}: " if error.filename else ""
        return _report_failure(f"{filename}{error.strerror or error}.", ExitCode.FATAL_ERROR)
    except KeyboardInterrupt:
        return _report_failure("interrupted", ExitCode.INTERRUPTED)


def run_program() -> None:
    """Run `main` as the whole process, and exit without tearing down the modules. With torch, that takes 2 seconds."""
    exit_code = None

    def exit_immediately() -> None:
        if exit_code is not None:
            _flush_streams()
            os._exit(exit_code)

    # Exit handlers run in reverse order, so those of the libraries that `main` imports run before this one.
    atexit.register(exit_immediately)
    exit_code = main()
    sys.exit(exit_code)


def _report_failure(message: str, exit_code: ExitCode) -> int:
    with contextlib.suppress(OSError):
        print_line(f"critic: {' '.join(message.splitlines())}", sys.stderr)
    _flush_streams()
    return int(exit_code)


def _flush_streams() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            # Otherwise the interpreter flushes it again at exit, prints the exception and exits with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
