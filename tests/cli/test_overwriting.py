"""No output replaces an input, another job's output or an unrelated file."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from PIL import Image
from support.command import JOB, read_report, read_values, run_with_boxes, write_defective_images, write_jobs

from critic_core.api import Critic
from critic_core.cli import main

pytestmark = pytest.mark.usefixtures("label_files")


@pytest.fixture(autouse=True)
def skip_correction(monkeypatch):
    """The jobs write their input unchanged, and exit with 1."""
    monkeypatch.setattr(Critic, "fix", Critic.check)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_output_never_replaces_input_or_other_output(flags):
    write_defective_images("later.png")
    os.link("generated.png", "hard link.png")
    Path("out").mkdir()
    Path("link").symlink_to("out")
    outputs = ["./generated.png", "new/../generated.png", "hard link.png", "reference.png", "later.png", "jobs.jsonl"]
    outputs += ["out/a.png", "link/a.png"]
    jobs = write_jobs(*(JOB | {"output": name} for name in outputs), JOB | {"generated": "later.png"})
    originals = read_files()
    assert main(["fix", *jobs, *flags]) == 3
    assert ["would overwrite" in (error or "") for error in read_values("error")] == [True] * 6 + [False, True, False]
    assert read_files().items() >= originals.items()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("generated.fixed.png", "fix"),
        ("a.png", "fix -o a.png"),
        ("a.mask.png", "fix -o a.png --save-mask"),
        ("a.psd", "fix -o a.png --save-psd"),
        ("generated.preview.png", "check --preview ."),
    ],
)
def test_unrelated_file_is_replaced_only_with_overwrite(name, options, capsys):
    Path(name).write_bytes(b"the user's own work")
    originals = read_files()
    assert run_with_boxes(f"{options} reference.png generated.png") == 3
    assert "--overwrite" in capsys.readouterr().err
    assert read_files() == originals
    assert run_with_boxes(f"{options} reference.png generated.png --overwrite") == 1
    assert Path(name).read_bytes() != b"the user's own work"
    assert run_with_boxes(f"{options} reference.png generated.png") == 1


def test_retouched_output_is_not_replaced():
    run_with_boxes("fix reference.png generated.png")
    Image.open("generated.fixed.png").rotate(180).save("generated.fixed.png")
    originals = read_files()
    assert run_with_boxes("fix reference.png generated.png") == 3
    assert read_files() == originals


def test_own_output_is_replaced_after_moving_the_project(monkeypatch):
    write_defective_images("project/a.jpg")
    assert run_with_boxes("fix reference.png project/a.jpg") == 1
    assert run_with_boxes("fix reference.png project/a.jpg -o project/copy.jpg") == 1
    shutil.move("project", "moved")
    monkeypatch.chdir("moved")
    assert run_with_boxes("fix ../reference.png a.jpg") == 1
    assert run_with_boxes("fix ../reference.png a.jpg -o copy.jpg") == 1
    assert Path("copy.jpg").read_bytes() == Path("a.jpg").read_bytes()


def test_second_batch_keeps_outputs_and_lines_of_first():
    write_defective_images("first/a.png", "second/a.png", "second/b.png")
    run_with_boxes("fix reference.png first -o out")
    output, (line,) = Path("out/a.png").read_bytes(), read_report("out/report.jsonl")
    assert run_with_boxes("fix reference.png second -o out") == 3
    assert Path("out/a.png").read_bytes() == output
    assert read_report("out/report.jsonl")[0] == line
    assert read_values("status", "out/report.jsonl") == ["defects", "error", "defects"]

    assert run_with_boxes("fix reference.png second -o out --overwrite") == 1
    assert read_values("generated", "out/report.jsonl") == ["second/a.png", "second/b.png"]


@pytest.mark.parametrize("path", ["notes.jsonl", "generated.png", "new/../notes.jsonl", "."])
def test_report_does_not_replace_other_file(path):
    Path("notes.jsonl").write_text('{"sku": 1}\n')
    originals = read_files()
    assert run_with_boxes(f"check reference.png generated.png --restart --report {path}") == 2
    assert read_files() == originals


def test_report_keeps_file_named_like_a_shard():
    Path("report.jsonl.part1").write_text("notes")
    assert run_with_boxes("check reference.png generated.png --report report.jsonl") == 1
    assert Path("report.jsonl.part1").read_text() == "notes"


def test_report_is_streamed_to_fifo():
    os.mkfifo("report.fifo")
    with open(os.open("report.fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run_with_boxes("check reference.png generated.png --report report.fifo") == 1
        assert b'"status": "defects"' in reader.read()
    assert stat.S_ISFIFO(os.lstat("report.fifo").st_mode)
