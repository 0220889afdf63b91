"""`critic eval` and CriticScore, on the real CLIP, DINO and OCR weights."""

import json
import re
import sys

import pytest

from critic_core import images
from critic_core.cli import main
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.evaluation import Scorer
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.morphology import get_bounding_box
from critic_core.model_store import get_default_store

PAIR = make_pair(3, ["garbled", "wrong_emblem", "smeared"], Size(640, 640), height=0.8)
SUBJECT_BOX = get_bounding_box(PAIR.subject > 0.5)
NO_MODEL_FLAGS = "--before-only", "--metrics", "", "--region", "whole"


@pytest.fixture
def run_eval(tmp_path, monkeypatch):
    """A function that evaluates jobs into result.json, and returns the exit code."""
    monkeypatch.setitem(sys.modules, "dreamsim", None)
    for name, image in {"reference": PAIR.reference, "shot": PAIR.generated, "fixed/shot": PAIR.truth}.items():
        images.write(tmp_path / f"{name}.png", image)

    def run_jobs(jobs, *flags):
        lines = [json.dumps({"reference": "reference.png", "generated": "shot.png"} | job) for job in jobs]
        (tmp_path / "jobs.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
        return main(["eval", str(tmp_path / "jobs.jsonl"), "-o", str(tmp_path / "result.json"), *map(str, flags)])

    return run_jobs


def read_result(directory):
    return json.loads((directory / "result.json").read_bytes())


def test_eval_scores_correction_higher_and_reports_missing_dreamsim(run_eval, tmp_path, capsys):
    images.write(tmp_path / "unchanged.png", PAIR.generated)
    jobs = [{"generator": "one"}, {"generator": "two | 2", "output": "unchanged.png"}]
    assert run_eval([job | {"subject_box": SUBJECT_BOX} for job in jobs], "--fixed", tmp_path / "fixed") == 1
    result = read_result(tmp_path)
    assert result["unavailable"] == {"dreamsim": "the dreamsim package is not installed"}
    assert "dreamsim" not in result["all"]
    assert re.fullmatch(r"facebook/dinov2-small \(weights [0-9a-f]{12}\)", result["checkpoints"]["dino"])
    corrected, unchanged = result["generators"].values()
    for metric in ("clip", "dino", "ocr"):
        assert corrected[metric]["after"] > corrected[metric]["before"] + 1
        assert unchanged[metric] == dict.fromkeys(("before", "after"), corrected[metric]["before"])
        expected_mean = (corrected[metric]["after"] + unchanged[metric]["after"]) / 2
        assert result["all"][metric]["after"] == pytest.approx(expected_mean)
    table = (tmp_path / "result.md").read_text()
    assert table == capsys.readouterr().out
    assert f"{corrected['dino']['before']:.1f} -> {corrected['dino']['after']:.1f} (+" in table
    assert "two \\| 2" in table


def test_eval_takes_subject_and_boxes_from_detector(run_eval, tmp_path):
    truth = {
        "true_boxes": [defect.box for defect in PAIR.defects],
        "true_sources": [defect.reference_box for defect in PAIR.defects],
    }
    jobs = [truth | {"generator": "correct"}, {"generator": "disjoint", "true_boxes": [[0, 0, 20, 20]]}]
    assert run_eval(jobs, "--before-only", "--metrics", "") == 0
    result = read_result(tmp_path)
    assert Box(*result["pictures"][0]["subject_box"]).iou(SUBJECT_BOX) > 0.7
    correct, disjoint = result["generators"].values()
    print(correct)
    assert correct["mean_iou"] > 70
    assert correct["map50"] == 100
    assert (disjoint["mean_iou"], disjoint["map50"]) == (0, 0)


def test_eval_continues_after_invalid_jobs(run_eval, tmp_path):
    images.write(tmp_path / "small.png", PAIR.truth[:320])
    jobs = [{"generated": "gone.png"}, {"generated": 5}, {"output": "small.png"}, {"output": "fixed/shot.png"}]
    assert run_eval([job | {"subject_box": SUBJECT_BOX} for job in jobs], "--metrics", "dino") == 3
    result = read_result(tmp_path)
    assert ["error" in row for row in result["pictures"]] == [True, True, True, False]
    assert result["all"]["pictures"] == 1


def test_eval_replaces_its_earlier_result(run_eval, tmp_path):
    assert run_eval([{"generator": "first"}, {"generated": "gone.png"}], *NO_MODEL_FLAGS) == 3
    assert run_eval([{"generator": "second"}], *NO_MODEL_FLAGS) == 0
    assert list(read_result(tmp_path)["generators"]) == ["second"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", '{"format": 1}'),
        ("result.json", "[]"),
        ("result.md", "# Notes"),
        ("result.md", "{table}Notes\n"),
    ],
)
def test_eval_keeps_unrelated_file(run_eval, tmp_path, capsys, name, content):
    assert run_eval([{}], *NO_MODEL_FLAGS) == 0
    content = content.replace("{table}", (tmp_path / "result.md").read_text())
    (tmp_path / name).write_text(content)
    assert run_eval([{}], *NO_MODEL_FLAGS) == 2
    assert f"{name} exists and is not an evaluation result" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == content


def test_eval_keeps_job_file(tmp_path, capsys):
    (jobs_path := tmp_path / "jobs.json").write_text(line := '{"reference": "a.png", "generated": "b.png"}')
    (tmp_path / "link").symlink_to(tmp_path)
    assert main(["eval", str(jobs_path), "-o", str(tmp_path / "link/jobs.json")]) == 2
    assert "would overwrite an input" in capsys.readouterr().err
    assert jobs_path.read_text() == line


@pytest.mark.comfy
def test_score_node_equals_scorer_on_batch(comfy):
    graph = comfy.graph()
    batches = {"before": graph.image(PAIR.generated, PAIR.truth), "after": graph.image(PAIR.truth, PAIR.truth)}
    node = graph.node("CriticScore", reference=graph.image(PAIR.reference), clip=False, ocr=False, **batches)
    outputs = graph.run(table=node[0], result=node[1])
    corrected, unchanged = json.loads(outputs.result)["pictures"]
    expected = Scorer(get_default_store(), ["dino"]).score_images(
        PAIR.reference, {"before": PAIR.generated, "after": PAIR.truth}, Box(*corrected["subject_box"])
    )
    assert corrected["scores"]["dino"] == pytest.approx(expected["dino"], abs=0.01)
    assert unchanged["scores"]["dino"]["before"] == unchanged["scores"]["dino"]["after"]
    assert list(outputs.ui[node.id]["text"]) == [outputs.table]
