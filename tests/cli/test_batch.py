"""Directories, job files, resumption and distributed runs."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.command import (
    DEFECTIVE_IMAGE,
    JOB,
    REFERENCE_IMAGE,
    read_report,
    read_values,
    run_with_boxes,
    write_defective_images,
    write_jobs,
)
from support.images import TOP, draw_label

from critic_core import api, images
from critic_core.api import Critic
from critic_core.cli import main
from critic_core.regions import Inspection

pytestmark = pytest.mark.usefixtures("label_files")


@pytest.fixture
def processed_stems(monkeypatch):
    """The stems of the images that `fix` has processed. Each is written unchanged."""
    stems = []

    def record_fix(critic, references, generated, **hints):
        stems.append(generated.path.stem)
        return critic.check(references, generated, **hints)

    monkeypatch.setattr(Critic, "fix", record_fix)
    return stems


def test_invalid_job_is_one_error_line(capsys):
    Path("truncated.png").write_bytes(Path("generated.png").read_bytes()[:900])
    invalid_jobs = {
        "Cannot read truncated.png": JOB | {"generated": "truncated.png"},
        "No such file": JOB | {"reference": ["reference.png", "absent.png"]},
        "line 3 is not JSON": '{"reference": ',
        "is empty": JOB | {"boxes": [[5, 5, 5, 9]]},
    }
    assert main(["check", *write_jobs(*invalid_jobs.values(), JOB | {"boxes": [[170, 78, 36, 46]], "sku": 12})]) == 3
    *error_lines, last_line = read_report()
    for message, line in zip(invalid_jobs, error_lines, strict=True):
        assert (line["status"], line["regions"]) == ("error", [])
        assert message in line["error"]
    assert (last_line["generated"], last_line["regions"][0]["box"]) == ("generated.png", [*TOP])
    assert capsys.readouterr().err.splitlines()[-1] == "5 images: 1 defects, 4 error"


def test_csv_runs_from_another_directory(monkeypatch):
    Path("jobs.csv").write_text(
        "reference;generated;boxes;reference_boxes\nreference.png;generated.png" + ";36,46,170,78" * 2
    )
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert main(["check", "--jobs", "../jobs.csv", "--report", "report.jsonl"]) == 1
    assert read_values("regions")[0][0]["reference_box"] == [*TOP]


def test_directories_pair_by_stem_and_name_skipped_entries(processed_stems, capsys):
    write_defective_images("shots/a.png", "shots/b.jpg", "shots/c.png", "shots/d.fixed.png", "shots/nested/e.png")
    for path in ("real/a.png", "real/b/1.png", "real/unused.png"):
        images.write(path, REFERENCE_IMAGE)
    for path in ("shots/notes.txt", "shots/.hidden.png", "real/b/front.psd"):
        Path(path).touch()
    assert run_with_boxes("fix real shots -o out") == 3
    assert read_values("status", "out/report.jsonl") == ["defects", "defects", "error"]
    assert sorted(os.listdir("out")) == ["a.png", "b.png", "report.jsonl"]
    skipped = [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("Skipped")]
    expected = "shots/.hidden.png shots/d.fixed.png shots/nested shots/notes.txt real/b/front.psd real/unused.png"
    assert skipped == [f"{path}:" for path in expected.split()]


def test_directory_of_views_excludes_generated_image_and_its_output():
    write_defective_images("generated.fixed.png")
    run_with_boxes("check . generated.png --report report.jsonl")
    assert read_values("spec")[0]["reference"] == ["reference.png"]


@pytest.mark.parametrize("options", ["check --preview shots", "fix --save-sheet --save-mask"])
def test_directory_batch_ignores_own_outputs(options, processed_stems):
    write_defective_images("shots/a.png")
    assert run_with_boxes(f"{options} reference.png shots") == 1
    names = sorted(os.listdir("shots"))
    assert run_with_boxes(f"{options} reference.png shots") == 1
    assert sorted(os.listdir("shots")) == names


def test_control_characters_in_names_are_escaped(capsys):
    write_defective_images("shots/a\x1b[2J\n.png")
    Path("shots/b\x1b[2J.txt").touch()
    run_with_boxes("check reference.png shots")
    output = "".join(capsys.readouterr())
    assert "\x1b" not in output
    assert r"a\x1b[2J\n.png: defects" in output


def test_only_changed_jobs_run_again(processed_stems):
    write_defective_images("a.png", "b.png", "c.png")
    jobs = write_jobs(*(JOB | {"generated": f"{stem}.png"} for stem in "abc"))

    def run_batch(*options):
        processed_stems.clear()
        assert main(["fix", *jobs, *options]) == 1
        assert read_values("generated") == ["a.png", "b.png", "c.png"]
        return "".join(processed_stems)

    assert (run_batch(), run_batch(), run_batch("--restart")) == ("abc", "", "abc")
    os.remove("a.fixed.png")
    images.write("c.png", draw_label("LXWQN"))
    assert (run_batch(), run_batch("--rounds", "1")) == ("ac", "abc")
    os.remove("report.jsonl")
    assert run_batch("--rounds", "1") == "abc"


@pytest.mark.parametrize("subcommand", ["check", "fix"])
def test_partial_run_keeps_other_lines(subcommand, processed_stems):
    write_defective_images("a.png", "b.png", "c.png")
    main([subcommand, *write_jobs(*(JOB | {"generated": f"{stem}.png"} for stem in "abcd"))])
    before = read_report()
    job = JOB | {"generated": str(Path("b.png").absolute()), "boxes": [TOP.pad(2)]}
    assert main([subcommand, *write_jobs(job), "--restart"]) == 1
    after = read_report()
    assert after.pop(1)["regions"][0]["box"] == [*TOP.pad(2)]
    assert after == [before[0], *before[2:]]


def test_killed_run_resumes(processed_stems):
    write_defective_images("a.png", "b.png", "c.png")
    jobs = write_jobs(*(JOB | {"generated": f"{stem}.png"} for stem in "abc"))
    # The process is killed while it writes its second output.
    script = """
import os, sys
from critic_core.api import Critic
from critic_core.cli import main
Critic.fix, fsync = Critic.check, os.fsync
os.fsync = lambda descriptor: os._exit(9) if os.path.exists("a.fixed.png") else fsync(descriptor)
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, "fix", *jobs], timeout=300).returncode == 9
    (first_line,) = read_report()
    with open("report.jsonl", "a") as file:
        file.write('{"format": 1, "gener')
    assert main(["fix", *jobs]) == 1
    assert processed_stems == ["b", "c"]
    assert read_report()[0] == first_line
    assert read_values("output") == ["a.fixed.png", "b.fixed.png", "c.fixed.png"]


def test_best_selects_highest_fidelity_for_each_reference(monkeypatch, capsys):
    results = iter([("needs_review", 0.4), ("clean", 0.9), ("no_match", 0.95), ("clean", 0.2)])

    def detect_defects(generated, references, *arguments, **options):
        status, fidelity = next(results)
        return replace(Inspection(generated, references, status), fidelity=fidelity)

    monkeypatch.setattr(api, "detect_defects", detect_defects)
    write_defective_images("a.png", "b.png", "c.png", "d.png", "other.png")
    jobs = [JOB | {"generated": f"{stem}.png"} for stem in "abc"] + [
        JOB | {"reference": "other.png", "generated": "d.png"}
    ]
    assert main(["check", *write_jobs(*jobs), "--best"]) == 0
    assert read_values("best") == [False, True, False, True]
    expected = ["best: b.png (clean, fidelity 0.900)", "best: d.png (clean, fidelity 0.200)"]
    assert capsys.readouterr().out.splitlines()[-2:] == expected


def test_two_processes_equal_one():
    words = ["LEWQN", "LXMON", None]
    for word in filter(None, words):
        images.write(f"{word}.png", draw_label(word))
    jobs = write_jobs(*(JOB | {"generated": f"{word}.png"} for word in words))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), "-m", "critic_core.cli"]
    process = subprocess.run([*launcher, "fix", *jobs, "-o", "out"], capture_output=True, text=True, timeout=300)
    assert "[1/2] LEWQN.png" in process.stdout, process.stderr
    assert "\nLXMON.png" in f"\n{process.stdout}"

    def read_results():
        outputs = {path.name: path.read_bytes() for path in Path("out").iterdir()}
        return [line | {"seconds": 0} for line in read_report()], outputs

    distributed_results = read_results()
    assert not list(Path().glob("*.part*"))
    assert main(["fix", *jobs, "-o", "out", "--restart"]) == 3
    assert read_results() == distributed_results
    assert len(distributed_results[1]) == 2


def test_memory_is_flat_over_100_images(monkeypatch):
    images.write("generated.png", np.pad(DEFECTIVE_IMAGE, ((0, 300), (0, 380), (0, 0))))
    resident_sizes, check = [], Critic.check

    def record_memory(*arguments, **hints):
        resident_sizes.append(psutil.Process().memory_info().rss)
        return check(*arguments, **hints)

    monkeypatch.setattr(Critic, "check", record_memory)
    assert main(["check", *write_jobs(*[JOB] * 100)]) == 1
    assert len(resident_sizes) == 100
    # Retaining each image would add 460 MB, and retaining only its 8-bit samples 115 MB.
    assert max(resident_sizes[80:]) - max(resident_sizes[:20]) < 40e6
