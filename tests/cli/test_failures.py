"""A failure ends with one message and the documented exit code. Long work shows progress and can be cancelled."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.command import BOX_OPTIONS, CRITIC, JOB, read_values, run_with_boxes, write_jobs

from critic_core import images
from critic_core.api import Critic
from critic_core.cli import console, main

pytestmark = pytest.mark.usefixtures("label_files")


def test_truncated_model_file_is_fatal(capsys):
    Path("models/dinov2-small").mkdir(parents=True)
    Path("models/dinov2-small/model.safetensors").write_bytes(b"\xff" * 1000)
    assert main(["check", "reference.png", "generated.png", "--models", "models"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "models/dinov2-small/model.safetensors" in message
    assert "truncated" in message


def test_full_disk_stops_batch_and_keeps_old_output(monkeypatch, capsys):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("a.png").write_bytes(b"earlier")
    jobs = write_jobs(JOB | {"output": "a.png"}, JOB | {"output": "b.png"})
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert main(["fix", "--jobs", "jobs.jsonl", "--overwrite"]) == 3
    assert capsys.readouterr().err.splitlines()[1:] == [
        "[1/2] generated.png: error: Cannot write a.png: No space left on device.",
        "2 images: 1 error, 1 not run",
    ]
    assert main(["check", *jobs]) == 2
    assert capsys.readouterr().err == "critic: Cannot write report.jsonl: No space left on device.\n"
    assert Path("a.png").read_bytes() == b"earlier"
    assert sorted(os.listdir()) == ["a.png", "generated.png", "jobs.jsonl", "reference.png"]


def test_closed_pipe_is_fatal_and_keeps_report():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*CRITIC, "check", "reference.png", "generated.png", "--report", "report.jsonl", *BOX_OPTIONS]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=300)
    os.close(writer)
    assert (process.returncode, process.stderr) == (2, "critic: Cannot write the output: its reader closed the pipe.\n")
    assert read_values("status") == ["defects"]


def test_interrupt_during_blocking_call_keeps_finished_lines(monkeypatch, capsys):
    read, is_released = images.read, threading.Event()

    def read_or_block(path):
        if path.name == "blocking.png":
            os.kill(os.getpid(), signal.SIGINT)
            is_released.wait(60)
        return read(path)

    monkeypatch.setattr(images, "read", read_or_block)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["check", *write_jobs(JOB, JOB | {"generated": "blocking.png"})]) == 130
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        is_released.set()
    assert capsys.readouterr().err == "critic: interrupted\n"
    assert read_values("status") == ["defects"]


def test_progress_within_one_image_is_logged(monkeypatch, capsys):
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    assert run_with_boxes("fix reference.png generated.png") == 0
    percentages = [int(line.split()[1][:-1]) for line in capsys.readouterr().err.splitlines() if "% " in line]
    assert percentages == sorted(percentages)
    assert len(set(percentages)) >= 5
    assert percentages[-1] >= 95


def test_terminal_shows_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(Critic, "fix", Critic.check)
    run_with_boxes("fix reference.png generated.png")
    assert "100%|" in capsys.readouterr().err
