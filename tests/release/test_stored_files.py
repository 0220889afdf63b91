"""Open, run or resume the files that release 0.1.0 wrote, through the command alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from critic_core.cli import main

TRAIN_FLAGS = "--resolution 64 --batch 1 --validation-steps 1 --mixed-precision no --learning-rate 1e-2"


def run_command(arguments, *extra_arguments):
    return main([*arguments.split(), *map(str, extra_arguments)])


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_schema(actual, expected, path="$"):
    """Assert that every key of `expected` is in `actual`, in the same order and with a value of the same type."""
    if isinstance(expected, dict):
        assert [key for key in actual if key in expected] == list(expected), path
        for key, value in expected.items():
            assert_same_schema(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list), path
        assert len(actual) >= min(len(expected), 1), path
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=False)):
            assert_same_schema(actual_item, expected_item, f"{path}[{index}]")
    elif expected is not None and actual is not None:
        assert isinstance(actual, str if isinstance(expected, str) else int | float), path


def test_fix_reruns_stored_batch_with_same_report_schema(working_copy, monkeypatch):
    monkeypatch.chdir("batch")
    stored = read_json_lines("fixed/report.jsonl")
    assert run_command("fix --jobs jobs.jsonl -o fixed") == 3
    lines = read_json_lines("fixed/report.jsonl")
    assert_same_schema(lines, stored)
    for key in ("format", "generated", "status", "engine", "size", "output"):
        assert [line.get(key) for line in lines] == [line.get(key) for line in stored]
    assert {region["verdict"] for region in lines[0]["regions"]} == {"fixed"}


def test_fix_keeps_output_names(working_copy, monkeypatch):
    monkeypatch.chdir("batch")
    arguments = "reference.jpg generated.png --box 69,336,318,384 --reference-box 148,353,333,384"
    assert run_command(f"fix {arguments} --save-sheet --save-layer --save-mask --report fix.jsonl") == 0
    assert run_command(f"check {arguments} --preview previews --report check.jsonl") == 1
    assert run_command("fix reference.jpg") == 2
    (fixed,), (checked,) = read_json_lines("fix.jsonl"), read_json_lines("check.jsonl")
    paths = [Path(path) for path in (*map(fixed.get, ("output", "sheet", "layer", "mask")), checked["preview"])]
    expected_suffixes = ["fixed", "fixed.sheet", "fixed.layer", "fixed.mask", "preview"]
    assert [path.name for path in paths if path.is_file()] == [f"generated.{name}.png" for name in expected_suffixes]
    assert (checked["status"], checked["regions"][0]["verdict"]) == ("defects", "found")


def test_eval_replaces_stored_result_with_same_schema(working_copy, monkeypatch):
    monkeypatch.chdir("batch")
    stored = json.loads(Path("result.json").read_bytes())
    assert run_command("eval jobs.jsonl --fixed fixed --metrics dino,ocr -o result.json") == 3
    result = json.loads(Path("result.json").read_bytes())
    assert_same_schema(result, stored | {"unavailable": {}})
    assert result["unavailable"] == {}
    assert result["all"]["dino"] == pytest.approx(stored["all"]["dino"], abs=3)
    assert result["all"]["ocr"]["after"] == stored["all"]["ocr"]["after"]
    assert "| drawn " in Path("result.md").read_text()


def test_curate_resumes_stored_dataset(working_copy):
    dataset = working_copy / "dataset"
    stored = read_files(dataset)
    assert run_command("curate -o dataset --count 6 --resolution 64") == 0
    # The release dropped the sample of this name, so it is not made again.
    shutil.copy("batch/generated.png", "scene.png")
    assert run_command("curate batch/reference.jpg --pictures scene.png -o dataset --resolution 64") == 1
    files = read_files(dataset)
    assert {path: files.get(path) for path in stored} == stored
    old_sample, new_sample = dataset / "drawn-00000", max(dataset.glob("drawn-*"))
    assert new_sample.name > "drawn-00003"
    assert read_files(new_sample).keys() == read_files(old_sample).keys()
    assert_same_schema(*(json.loads((sample / "record.json").read_bytes()) for sample in (new_sample, old_sample)))


@pytest.mark.training
@pytest.mark.usefixtures("training_state")
def test_train_resumes_stored_state_as_release_did(working_copy):
    def read_weights(path):
        return torch.cat([tensor.float().flatten() for _, tensor in sorted(load_file(path).items())])

    def read_metadata(path):
        with safe_open(path, "pt") as file:
            return file.metadata()

    model_path, expected_path = "small_model_run/model.safetensors", "small_model_step_3.safetensors"
    before, sizes = read_weights(model_path), read_metadata(model_path)["sizes"]
    assert run_command(f"train dataset -o small_model_run --steps 3 {TRAIN_FLAGS} --from-scratch", sizes) == 0
    expected = read_weights(expected_path)
    assert (read_weights(model_path) - expected).norm() < 0.05 * (expected - before).norm()
    assert read_metadata(model_path) == read_metadata(expected_path)
    assert {path.name for path in Path("small_model_run").iterdir()} >= {"state.pt", "logs", "validation"}
