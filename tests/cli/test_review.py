"""The page of `critic review`, opened from disk in Chromium."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.comfyui.browser import VIEWPORT, launch_chromium
from support.command import JOB, is_repaired, read_pixels, read_report, read_values, write_jobs
from support.image_files import save_image_file
from support.images import BOTTOM, TOP, draw_label, get_max_abs_error

from critic_core import images
from critic_core.cli import main

pytestmark = pytest.mark.usefixtures("label_files")

DEFECTIVE = draw_label("LEWQN", "TQNIG")
MARKUP = '</script><img src=x onerror="document.title=1">$data'


@pytest.fixture(scope="module")
def chromium():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    errors = []
    with chromium.new_context(viewport=VIEWPORT, offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def open_review(page, *arguments):
    assert main(["review", *arguments, "-o", "pages/review.html"]) == 0
    page.goto(Path("pages/review.html").absolute().as_uri())


def get_image_sizes(page):
    """Return the decoded size of the before, after and reference images."""
    return page.locator(".close-ups image").evaluate_all(
        """(elements) => Promise.all(elements.map(async (element) => {
            const image = Object.assign(new Image(), { src: element.getAttribute("href") });
            await image.decode();
            return [image.naturalWidth, image.naturalHeight];
        }))"""
    )


def drag_box(page, box):
    """Drag from corner to corner of `box`, in pixels of the overview's image."""
    bounds = page.locator(".overview image").bounding_box()
    factor = bounds["width"] / DEFECTIVE.shape[1]
    page.mouse.move(bounds["x"] + box.x0 * factor, bounds["y"] + box.y0 * factor)
    page.mouse.down()
    page.mouse.move(bounds["x"] + box.x1 * factor, bounds["y"] + box.y1 * factor, steps=3)
    page.mouse.up()


def export_jobs(page):
    """Download the job file into another directory, and return the arguments of the command that the page shows."""
    with page.expect_download() as download:
        page.keyboard.press("e")
    download.value.save_as(Path("downloads", download.value.suggested_filename))
    return shlex.split(page.locator("#command").inner_text())[1:]


def test_exported_decisions_redo_only_changed_images(page, monkeypatch):
    names = ["a #1?.png", "b%20 照片.png", "c.png"]
    for name in names:
        images.write(name, DEFECTIVE)
    main(["fix", *write_jobs(*(JOB | {"generated": name} for name in [*names, "absent.png"])), "-o", "out"])
    old_lines, old_time = read_report(), Path("out/c.png").stat().st_mtime_ns
    open_review(page, "report.jsonl")
    expect(page.locator("li bdi")).to_have_text(["absent.png", *names])
    page.get_by_role("button", name="fixed (3)").click()
    expect(page.locator("li:visible")).to_have_count(3)
    assert get_image_sizes(page) == [[420, 300]] * 3

    page.keyboard.press("r")
    page.keyboard.press("ArrowDown")
    drag_box(page, BOTTOM)
    page.keyboard.press("ArrowDown")
    page.get_by_role("button", name="Reject", exact=True).click()
    page.get_by_role("button", name="Undo").click()
    page.reload()
    expect(page.locator("li.changed bdi")).to_have_text(names[:2])
    arguments = export_jobs(page)
    rejected_job, added_job = read_report("downloads/decisions.jsonl")
    assert (rejected_job["reject_boxes"], added_job["add_boxes"]) == ([[*TOP]], [pytest.approx([*BOTTOM], abs=1)])

    # The drawn label is too plain for registration.
    added_job["reference_boxes"] += added_job["add_boxes"]
    Path("downloads/decisions.jsonl").write_text(f"{json.dumps(rejected_job)}\n{json.dumps(added_job)}\n")
    with monkeypatch.context() as context:
        context.chdir("downloads")
        assert main(arguments) == 1
    assert get_max_abs_error(read_pixels(f"out/{names[0]}"), DEFECTIVE) == 0
    assert [is_repaired(read_pixels(f"out/{names[1]}"), box) for box in (TOP, BOTTOM)] == [True, True]
    assert (read_report()[2:], Path("out/c.png").stat().st_mtime_ns) == (old_lines[2:], old_time)
    assert read_values("decisions")[0]["reject_boxes"] == [[*TOP]]

    open_review(page, "report.jsonl")
    expect(page.locator("#export")).to_have_text("Export 0 changed images")


def test_page_lists_1000_images_worst_first_and_keeps_text_as_text(page):
    main(["check", *write_jobs(JOB)])
    (line,) = read_report()
    line["regions"][0]["reason"] = MARKUP
    lines = [
        line | {"generated": f"{index}.png", "status": "clean", "fidelity": 1 - index / 1000} for index in range(999)
    ]
    Path("report.jsonl").write_text("".join(json.dumps(each) + "\n" for each in [*lines, line | {"generated": MARKUP}]))
    requested_urls = set()
    page.on("request", lambda request: requested_urls.add(request.url))
    open_review(page, "report.jsonl")
    expect(page.locator("li")).to_have_count(1000)
    assert page.locator("li bdi").all_text_contents()[:3] == [MARKUP, "998.png", "997.png"]
    expect(page.locator(".details")).to_contain_text(MARKUP)
    assert (page.title(), page.locator("img").count()) == ("ImageCritic review", 0)
    assert {url.rpartition("/")[2] for url in requested_urls} <= {"review.html", "generated.png", "reference.png"}


def test_formats_that_browsers_lack_are_converted(page):
    save_image_file(DEFECTIVE, Path("16-bit.tif"))
    save_image_file(draw_label(), Path("rotated.HEIC"))
    main(["fix", *write_jobs(JOB | {"reference": "rotated.HEIC", "generated": "16-bit.tif"})])
    open_review(page, "report.jsonl")
    assert get_image_sizes(page) == [[420, 300]] * 3


@pytest.mark.parametrize("options", [["--jobs", "batch/jobs.jsonl"], ["--reference", "batch/reference.jpg"]])
def test_page_reads_report_of_first_release(page, options):
    shutil.copytree(Path(__file__).parents[1] / "release/data/batch", "batch")
    open_review(page, "batch/fixed/report.jsonl", *options)
    page.get_by_role("option", name="generated.png").click()
    expect(page.locator(".summary")).to_have_text("2 fixed")
    assert get_image_sizes(page)[:2] == [[390, 560]] * 2
    page.keyboard.press("r")
    export_jobs(page)
    (job,) = read_report("downloads/decisions.jsonl")
    paths = [os.path.relpath(path) for path in (*job["reference"], job["generated"], job["output"])]
    assert paths == ["batch/reference.jpg", "batch/generated.png", "batch/fixed/generated.png"]
    assert job["reject_boxes"] == [[122, 99, 270, 252]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report.jsonl -o notes.html", "not a review page"),
        ("report.jsonl -o report.jsonl", "suffix .html"),
        ("jobs.jsonl", "is not a report"),
        ("absent.jsonl", "does not exist"),
    ],
)
def test_invalid_path_is_fatal(arguments, message, capsys):
    main(["check", *write_jobs(JOB)])
    Path("notes.html").write_text("notes")
    assert main(["review", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert Path("notes.html").read_text() == "notes"
