"""The pack as ComfyUI lists it."""

import numpy as np
import pytest
from generate.designs import DESIGNS
from generate.help_pages import build_help_files
from generate.workflows import WORKFLOW_DIRECTORY
from support.comfyui.install import REPO
from support.comfyui.server import PACK_NAME

pytestmark = pytest.mark.comfy


def test_probes_carry_floats_exactly(comfy):
    pixels = np.random.default_rng(0).random((5, 7, 3), np.float32)
    graph = comfy.graph()
    result = graph.run(image=graph.node("ImageInvert", image=graph.image(pixels)))
    assert np.array_equal(result.image[0].numpy(), 1 - pixels)
    assert "ImageInvert" in result.ran


def test_every_node_has_description_and_input_tooltips(comfy):
    schemas = {name: node for name, node in comfy.get("/object_info").items() if PACK_NAME in node["python_module"]}
    assert {"LoadCriticLoRA", "CriticReview"} <= schemas.keys()
    for name, schema in schemas.items():
        assert schema["description"], name
        for input_name, (_, options) in (schema["input"]["required"] | schema["input"].get("optional", {})).items():
            assert options.get("tooltip"), f"{name}.{input_name}"


def test_help_pages_match_schemas_and_are_served(comfy):
    pages = build_help_files(comfy.get("/object_info"))
    assert {path: path.read_text(encoding="utf-8") for path in pages} == pages, "Run scripts/regenerate.py."
    for path in (REPO / "web/docs").iterdir():
        assert comfy.http.get(f"{comfy.url}/extensions/{PACK_NAME}/docs/{path.name}").content.decode() == pages[path]


def test_template_browser_lists_each_workflow_with_thumbnail(comfy):
    names = comfy.get("/api/workflow_templates")[PACK_NAME]
    assert sorted(names) == sorted(design.name for design in DESIGNS)
    for file_name in (f"{name}.{suffix}" for name in names for suffix in ("json", "jpg")):
        response = comfy.http.get(f"{comfy.url}/api/workflow_templates/{PACK_NAME}/{file_name}")
        assert response.content == (WORKFLOW_DIRECTORY / file_name).read_bytes()
