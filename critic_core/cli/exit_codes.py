"""The exit codes of every subcommand."""

from enum import IntEnum


class ExitCode(IntEnum):
    SUCCESS = 0
    NEEDS_REVIEW = 1
    FATAL_ERROR = 2
    JOB_ERROR = 3
    INTERRUPTED = 130
