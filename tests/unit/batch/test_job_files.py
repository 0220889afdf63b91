import json
from pathlib import Path

import pytest

from critic_core.batch.job_files import read_jobs
from critic_core.errors import CriticError

HEADER, ROW = "reference,generated,boxes,sku", 'café.jpg,shots/a b.png,"1,2,30,40",007'
RECORD = {"reference": "a.jpg", "generated": "b.png"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text_jobs(text, name="jobs.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_jobs(Path(name))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{HEADER}\n{ROW}\n", "utf-8"),
        (f"{HEADER}\r\n{ROW}\r\n,,,\r\n", "utf-8-sig"),
        (f"{HEADER}\r{ROW}", "cp1252"),
        ("sep=;\nreference;generated;boxes;sku\ncafé.jpg;shots\\a b.png;1,2,30,40;007\n", "utf-8"),
        ("reference\tgenerated\tboxes\tsku\r\ncafé.jpg\tshots/a b.png\t1,2,30,40\t007\r\n", "utf-16"),
        (f"Spring campaign,,,,\n\n,Reference , GENERATED,Boxes,SKU\n0,{ROW}\n", "utf-8"),
    ],
    ids=["plain", "BOM and empty row", "code page", "semicolons", "Unicode text", "title and index column"],
)
def test_csv_as_spreadsheets_save_it(text, encoding):
    (job,) = read_text_jobs(text, encoding=encoding)
    assert (job.error, job.references, job.generated) == (None, (Path("café.jpg"),), Path("shots/a b.png"))
    assert (job.hints, job.extra) == ({"boxes": "1,2,30,40"}, {"sku": "007"})


def test_csv_has_views_in_columns_and_numbers_in_text():
    (job,) = read_text_jobs("reference,Reference 2,generated,reference view,scale,tag\na.jpg,b.jpg,照片.png,1.0,1.5,\n")
    assert (job.references, job.name) == ((Path("a.jpg"), Path("b.jpg")), "照片.png")
    assert job.hints == {"reference_view": 1, "scale": 1.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reference,generated,boxes\na.jpg,b.png,1,2,30,40", "row 2 has a cell under no heading"),
        ("reference,generated,box\na.jpg,b.png,1 2 30 40", "Write 'boxes'"),
        ("reference;generated;scale\na.jpg;b.png;1,5", "'scale' must be a number"),
        ("reference,generated\na.jpg,", "'generated' is missing"),
    ],
)
def test_invalid_csv_row_is_job_error(text, message):
    (job,) = read_text_jobs(text)
    assert message in job.error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,b.png", "header row"),
        (HEADER, "has no jobs"),
        (f'{HEADER}\na.jpg,b.png,,"7\nc.jpg,d.png,,8', "quotation marks"),
        ("reference,generated,generated\na,b,c", "more than one column 'generated'"),
        (json.dumps([RECORD]), "not JSON Lines"),
        (json.dumps(RECORD, indent=1), "not JSON Lines"),
    ],
)
def test_invalid_job_file_is_rejected(text, message):
    with pytest.raises(CriticError, match=message):
        read_text_jobs(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_from_windows_or_data_frame(encoding):
    Path("batch").mkdir()
    record = RECORD | {"tag": float("nan"), "reference_view": 0.0, "mask": "", "sale": True}
    jobs = read_text_jobs(f"{json.dumps(RECORD)}\r\n\r\n{json.dumps(record)}\r\n", "batch/jobs.jsonl", encoding)
    assert [(job.error, job.generated) for job in jobs] == [(None, Path("batch/b.png"))] * 2
    assert jobs[1].hints == {"reference_view": 0}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"reference": ', "line 1 is not JSON"),
        (json.dumps({"generated": "b.png"}), "'reference' is missing"),
        (json.dumps(RECORD | {"reject_box": [1, 2, 3, 4]}), "Write 'reject_boxes'"),
        (json.dumps(RECORD | {"tag": 7}), "'tag' must be text"),
        (json.dumps(RECORD | {"reference": [1]}), "'reference' must be a path or a list of paths"),
        (json.dumps(RECORD | {"output": "fixed\new.png"}), "control character"),
        (json.dumps(RECORD | {"output": "C:\\fixed\\a.png"}), "Windows drive"),
    ],
)
def test_invalid_json_line_is_job_error(line, message):
    (job,) = read_text_jobs(line, "jobs.jsonl")
    assert message in job.error
