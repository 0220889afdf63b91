"""ComfyUI's front end in headless Chromium."""

import contextlib
import json
import shutil

from playwright.sync_api import expect, sync_playwright

VIEWPORT = {"width": 1440, "height": 900}
TIMEOUT_MILLISECONDS = 180_000
# The front end requests release notes and the sizes of missing models from the web, so only loopback is reachable.
CHROMIUM_FLAGS = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@contextlib.contextmanager
def open_frontend(chromium, server):
    """Yield a page on which the pack's nodes are registered."""
    # Without a GPU, redrawing the canvas and CSS animations at the full frame rate occupies a core.
    settings = {"Comfy.TutorialCompleted": True, "LiteGraph.Canvas.MaximumFps": 2}
    server.post("/api/settings", settings).raise_for_status()
    with chromium.new_context(viewport=VIEWPORT) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        expect.set_options(timeout=TIMEOUT_MILLISECONDS)
        page.goto(server.url)
        page.wait_for_function("Boolean(window.app?.graph && window.LiteGraph?.registered_node_types.CriticAgent)")
        page.locator("#splash-loader").wait_for(state="hidden")
        page.add_style_tag(
            content="*, ::before, ::after { animation-duration: 0s !important; transition: none !important }"
        )
        yield page


def drop_workflow(page, path):
    """Drop a workflow file on the canvas, and wait until it is open."""
    page.evaluate(
        """([name, text]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], name, {type: "application/json"}));
            window.workflowLoaded = false;
            const loadGraphData = app.loadGraphData;
            app.loadGraphData = async (...parameters) => {
                app.loadGraphData = loadGraphData;
                await app.loadGraphData(...parameters);
                window.workflowLoaded = true;
            };
            const event = new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true});
            document.querySelector("#graph-canvas").dispatchEvent(event);
        }""",
        [path.name, path.read_text(encoding="utf-8")],
    )
    page.wait_for_function("window.workflowLoaded")


def open_template(page, path):
    """Open a workflow as the template browser does, which ignores the view that is stored in the file."""
    page.evaluate(
        "([graph, name]) => app.loadGraphData(graph, true, true, name, {openSource: 'template'}).then(() => {})",
        [json.loads(path.read_bytes()), path.stem],
    )


def paint_mask(page, node_id, box):
    """Paint over `box` of a LoadImage node's image in the mask editor, and save."""
    node = f"app.graph.getNodeById({node_id})"
    page.wait_for_function(f"{node}.imgs?.[0].naturalWidth")
    width, original_name = page.evaluate(f"[{node}.imgs[0].naturalWidth, {node}.widgets[0].value]")
    page.evaluate(f"app.canvas.selectNode({node})")
    page.evaluate("app.extensionManager.command.execute('Comfy.MaskEditor.OpenMaskEditor')")
    page.wait_for_function(f"document.querySelector('#maskEditorCanvasContainer canvas')?.width === {width}")
    # The editor attaches its brush after it draws the image, and emits no event for it.
    page.wait_for_timeout(2000)
    bounds = page.locator("#maskEditorCanvasContainer").bounding_box()
    zoom = bounds["width"] / width
    for y in range(box.y0, box.y1, 12):
        page.mouse.move(bounds["x"] + box.x0 * zoom, bounds["y"] + y * zoom)
        page.mouse.down()
        page.mouse.move(bounds["x"] + box.x1 * zoom, bounds["y"] + y * zoom, steps=3)
        page.mouse.up()
    page.get_by_role("button", name="Save").last.click()
    page.locator("#maskEditorCanvasContainer").wait_for(state="hidden")
    page.wait_for_function(f"name => {node}.widgets[0].value !== name", arg=original_name)


def run_workflow(page):
    """Press Run, require that the job succeeds, and return its prompt id."""
    page.evaluate(
        """() => {
            window.finalEvent = null;
            for (const type of ["execution_success", "execution_error", "execution_interrupted"])
                app.api.addEventListener(type, event => window.finalEvent = [type, event.detail], {once: true});
        }"""
    )
    with page.expect_response("**/api/prompt") as response:
        # Under load the front end can leave an invisible overlay, which would intercept a real click.
        page.get_by_test_id("queue-button").dispatch_event("click")
    assert response.value.ok, response.value.text()
    assert response.value.json()["node_errors"] == {}
    event_type, detail = page.wait_for_function("window.finalEvent", polling=200).json_value()
    assert event_type == "execution_success", detail
    return detail["prompt_id"]
