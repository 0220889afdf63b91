"""The example workflows and the review widget, in ComfyUI's real front end. Diffusion models have random weights."""

import itertools
import json

import numpy as np
import pytest
from generate.designs import DESIGNS
from generate.workflows import WORKFLOW_DIRECTORY, build_workflow_files
from PIL import Image
from playwright.sync_api import expect
from support.comfyui import browser, workflows
from support.comfyui.install import REPO, find_latest_frontend
from support.comfyui.server import run_server
from support.comfyui.workflows import EMBLEM_BOX, GENERATED_PATH, NAME_BOX, find_node_id, get_verdicts
from support.images import read_text

from critic_core.imaging.conversion import from_pil
from critic_core.imaging.geometry import Box

pytestmark = pytest.mark.comfy
each_design = pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)

RELEASED_DIRECTORY = REPO / "tests/release/data/workflows"
# A line of the sample that has no defect, and the same line in the reference.
BRAND_BOX, REFERENCE_BRAND_BOX = Box(330, 460, 595, 522), Box(245, 585, 715, 700)
# The front end draws no labels below about 57%.
MIN_ZOOM = 0.75
GET_NODE_BOXES = """() => Object.fromEntries(app.graph.nodes.map(node => {
    const [x, y, width, height] = node.getBounding(), toScreen = point => app.canvas.ds.convertOffsetToCanvas(point);
    return [node.id, [...toScreen([x, y]), ...toScreen([x + width, y + height])].map(Math.round)];
}))"""


@pytest.fixture(scope="module")
def page(comfy, comfy_page):
    workflows.install_fake_models(comfy)
    comfy_page.evaluate("app.refreshComboInNodes()")
    return comfy_page


@pytest.fixture(params=["pinned", "latest"])
def frontend(request, chromium, tmp_path):
    """A server and a page, for the front end that ComfyUI pins and for the newest."""
    if request.param == "pinned":
        yield request.getfixturevalue("comfy"), request.getfixturevalue("page")
        return
    with (
        run_server(tmp_path, "--front-end-root", str(find_latest_frontend())) as server,
        browser.open_frontend(chromium, server) as page,
    ):
        yield server, page


def get_screen_box(locator):
    bounds = locator.bounding_box()
    x, y = bounds["x"], bounds["y"]
    return Box(*map(round, (x, y, x + bounds["width"], y + bounds["height"])))


def to_screen(page, pane, point):
    """Convert a pixel of the image in one of the viewer's panes to window coordinates."""
    script = "(svg, [x, y]) => { const p = new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()); return [p.x, p.y] }"
    return page.locator(f".viewer .{pane} > svg").evaluate(script, list(point))


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def assert_disjoint(boxes):
    for first, second in itertools.combinations(boxes, 2):
        assert first.intersect(second).area == 0


def assert_result_in_view(page, prompt):
    """Assert that the result and the review are readable without panning, and that no nodes overlap."""
    result_id = find_node_id(prompt, "Result")
    # ComfyUI enlarges a node to fit its image, so the layout is checked after the run.
    page.wait_for_function("id => app.graph.getNodeById(id).imgs?.length", arg=result_id)
    boxes = {node_id: Box(*edges) for node_id, edges in page.evaluate(GET_NODE_BOXES).items()}
    window = Box(0, 0, *browser.VIEWPORT.values())
    close_ups = [get_screen_box(page.locator(f".viewer .{name}")) for name in ("before", "after", "reference")]
    for box in boxes[result_id], get_screen_box(page.locator(".viewer")), *close_ups:
        assert box.intersect(window) == box
        assert box.width >= 250
    assert page.evaluate("app.canvas.ds.scale") >= MIN_ZOOM
    assert_disjoint(boxes.values())
    assert_disjoint(map(get_screen_box, page.locator(".viewer .label").all()))


@each_design
def test_workflow_files_match_design_and_schemas(page, design):
    def get_content(text):
        """Sizes are omitted, because they depend on the installed fonts."""
        canvas = json.loads(text)
        nodes = [
            (each["type"], each.get("widgets_values"), each["properties"].get("models")) for each in canvas["nodes"]
        ]
        return nodes, canvas["links"]

    (canvas_path, canvas), (api_path, api) = build_workflow_files(page, design).items()
    assert json.loads(api_path.read_bytes()) == json.loads(api), "Run scripts/regenerate.py."
    assert get_content(canvas_path.read_bytes()) == get_content(canvas), "Run scripts/regenerate.py."


@each_design
def test_template_runs_and_shows_result(comfy, page, design):
    posted_bodies, prompt = [], workflows.load_api_workflow(design.name)

    def adapt_request(route):
        posted_bodies.append(body := route.request.post_data_json)
        route.continue_(post_data=json.dumps(body | {"prompt": workflows.adapt_to_fake_models(body["prompt"])}))

    browser.open_template(page, WORKFLOW_DIRECTORY / f"{design.name}.json")
    page.route("**/api/prompt", adapt_request, times=1)
    path, report = workflows.get_saved_result(comfy, prompt, browser.run_workflow(page))
    assert posted_bodies[0]["prompt"] == prompt
    if not design.models:
        assert (report["status"], report["engine"]) == ("fixed", "transfer"), report
        workflows.assert_changed_only(path, EMBLEM_BOX, NAME_BOX)
        assert read_text(from_pil(Image.open(path)), NAME_BOX) == "mountaintea"
        summary = "2 fixed"
    elif design.name == "generate_then_critic":
        assert report["status"] == "no_match", "Random weights generate noise."
        summary = "The product was not found"
    else:
        assert report["engine"] == {"critic": "kontext", "klein": "klein", "another_editor": "external"}[design.name]
        assert get_verdicts(report, EMBLEM_BOX, NAME_BOX) == ["rolled_back"] * 2, "Noise is never kept."
        summary = "2 need review"
    expect(page.locator(".viewer .summary")).to_have_text(summary)
    assert_result_in_view(page, prompt)


@pytest.mark.parametrize("path", sorted(RELEASED_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_released_workflow_keeps_its_inputs_and_runs(comfy, page, path):
    browser.drop_workflow(page, path)
    prompt = page.evaluate("app.graphToPrompt().then(({output}) => output)")
    released_prompt = json.loads((RELEASED_DIRECTORY / "api" / path.name).read_bytes())
    for node_id, node in released_prompt.items():
        assert {name: prompt[node_id]["inputs"].get(name) for name in node["inputs"]} == node["inputs"]
    prompt_id = comfy.execute(workflows.adapt_to_fake_models(released_prompt))[-1]["data"]["prompt_id"]
    _, report = workflows.get_saved_result(comfy, released_prompt, prompt_id)
    expected = {"generate_then_critic": "no_match", "critic": "needs_review", "another_editor": "needs_review"}
    assert report["status"] == expected.get(path.stem, "fixed")


def test_mask_editor_stroke_on_cutout_replaces_detection_and_keeps_alpha(comfy, page):
    prompt = workflows.load_api_workflow("paint_a_mask")
    loader_id = find_node_id(prompt, "Generated picture")
    pixels = np.array(Image.open(GENERATED_PATH).convert("RGBA"))
    pixels[..., 3] = 0
    pixels[100:820, 220:680, 3] = 255
    pixels[100:356, 219, 3] = np.arange(256)
    Image.fromarray(pixels).save(comfy.base / "input/cutout.png")
    canvas = (WORKFLOW_DIRECTORY / "paint_a_mask.json").read_text(encoding="utf-8")
    (comfy.base / "cutout.json").write_text(canvas.replace("imagecritic_generated.png", "cutout.png"), encoding="utf-8")
    browser.drop_workflow(page, comfy.base / "cutout.json")
    browser.paint_mask(page, loader_id, NAME_BOX)
    path, report = workflows.get_saved_result(comfy, prompt, browser.run_workflow(page))
    assert [(region["kind"], region["verdict"]) for region in report["regions"]] == [("given", "fixed")]
    workflows.assert_changed_only(path, NAME_BOX)
    assert np.array_equal(np.asarray(Image.open(path))[..., 3], pixels[..., 3])


def test_review_widget_applies_and_saves_decisions(frontend):
    server, page = frontend
    prompt = workflows.load_api_workflow("quick_fix")
    buttons = page.locator(".viewer .entries button")
    browser.open_template(page, WORKFLOW_DIRECTORY / "quick_fix.json")
    browser.run_workflow(page)
    expect(page.locator(".viewer .summary")).to_have_text("2 fixed")
    assert_result_in_view(page, prompt)

    page.mouse.click(*to_screen(page, "overview", EMBLEM_BOX.center))
    page.get_by_role("button", name="Reject", exact=True).click()
    drag_mouse(page, *(to_screen(page, "overview", point) for point in (BRAND_BOX[:2], BRAND_BOX[2:])))
    page.keyboard.press("p")
    for pane, box in ("overview", BRAND_BOX), ("pin-reference", REFERENCE_BRAND_BOX):
        for index, corner in enumerate(((box.x0, box.y0), (box.x1, box.y0), (box.x1, box.y1), (box.x0, box.y1))):
            handle = get_screen_box(page.locator(f".viewer .{pane} [data-corner='{index}']"))
            drag_mouse(page, handle.center, to_screen(page, pane, corner))
    page.keyboard.press("p")

    saved_path = server.base / "reviewed.json"
    saved_path.write_text(page.evaluate("JSON.stringify(app.graph.serialize())"), encoding="utf-8")
    browser.drop_workflow(page, saved_path)
    prompt_id = browser.run_workflow(page)
    path, report = workflows.get_saved_result(server, prompt, prompt_id)
    messages = dict(server.get(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])
    assert find_node_id(prompt, "Inconsistency Detect") in messages["execution_cached"]["nodes"]
    assert get_verdicts(report, EMBLEM_BOX, NAME_BOX) == [None, "fixed"]
    (added_region,) = (region for region in report["regions"] if region["decision"] == "added")
    assert np.abs(np.subtract(added_region["box"], BRAND_BOX)).max() <= 4
    assert np.abs(np.subtract(added_region["reference_box"], REFERENCE_BRAND_BOX)).max() <= 12
    result, original = (np.asarray(Image.open(each).convert("RGB")) for each in (path, GENERATED_PATH))
    (rejected_box,) = (Box(*box) for box in report["decisions"]["reject_boxes"])
    assert rejected_box.iou(EMBLEM_BOX) > 0.5
    assert np.array_equal(result[rejected_box.slices], original[rejected_box.slices])
    assert read_text(from_pil(Image.open(path)), NAME_BOX) == "mountaintea"
    expect(buttons.filter(has_text="× rejected by you")).to_have_count(1)

    # The shortcut must reach the viewer, and not delete the node.
    buttons.filter(has_text="rejected").click()
    page.keyboard.press("Delete")
    buttons.filter(has_text="pinned").click()
    page.get_by_role("button", name="Undo", exact=True).click()
    path, report = workflows.get_saved_result(server, prompt, browser.run_workflow(page))
    assert get_verdicts(report, EMBLEM_BOX, NAME_BOX) == ["fixed", "fixed"]
    assert report["decisions"]["corner_pins"] == []
