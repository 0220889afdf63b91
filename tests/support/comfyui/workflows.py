"""Helpers for tests of the shipped workflows."""

import json

import numpy as np
from generate import designs
from PIL import Image

from critic_core.imaging.conversion import from_pil
from critic_core.imaging.geometry import Box
from support.comfyui.install import REPO
from support.models import files, klein, layouts

REFERENCE_PATH, GENERATED_PATH = REPO / "samples/reference.jpg", REPO / "samples/generated.png"
# The two defects of the sample.
EMBLEM_BOX, NAME_BOX = Box(395, 305, 535, 450), Box(340, 538, 586, 582)
_SMALL_SETTINGS = {"steps": 2, "resolution": 64, "width": 64, "height": 64, "megapixels": 0.01, "rounds": 1}


def load_sample_images():
    """Return the generated image and the reference."""
    return from_pil(Image.open(GENERATED_PATH).convert("RGB")), from_pil(Image.open(REFERENCE_PATH))


def load_api_workflow(name):
    return json.loads((REPO / "workflows/api" / f"{name}.json").read_bytes())


def find_node_id(prompt, title):
    return next(node_id for node_id, node in prompt.items() if node["_meta"]["title"] == title)


def install_fake_models(server):
    """Link stand-in weights under the names of the real files."""
    for model, path in {
        designs.KONTEXT: files.get_kontext_path("narrow"),
        designs.CLIP_L: files.get_comfy_component_path("clip_l"),
        designs.T5: files.get_comfy_component_path("t5xxl"),
        designs.VAE: files.get_comfy_component_path("ae"),
        designs.LORA: files.get_lora_path("narrow"),
        designs.ENCODER: files.get_small_detail_encoder_path(),
        designs.KLEIN: klein.get_transformer_path(),
        designs.QWEN: klein.get_text_encoder_path(),
        designs.FLUX2_VAE: klein.get_vae_path(),
    }.items():
        link = server.base / "probes" / model.name
        if not link.exists():
            link.symlink_to(path)
        server.add_model(model.directory, link)


def adapt_to_fake_models(prompt):
    """Return the graph with few steps, small sizes and a CLIP loader that accepts narrow text encoders."""
    if not any(node["class_type"] == "UNETLoader" for node in prompt.values()):
        return prompt
    configs = json.dumps({"model_config": layouts.CLIP_CONFIG, "t5xxl_model_config": layouts.T5_CONFIG})
    adapted = {}
    for node_id, node in prompt.items():
        class_type = node["class_type"]
        inputs = {name: _SMALL_SETTINGS.get(name, value) for name, value in node["inputs"].items()}
        if class_type == "DualCLIPLoader":
            class_type = "SmallDualCLIPLoader"
            inputs = {name: inputs[name] for name in ("clip_name1", "clip_name2")} | {"configs": configs}
        elif class_type == "CLIPLoader":
            class_type = "SmallKleinCLIPLoader"
            inputs = {"clip_name": inputs["clip_name"], "config": json.dumps(klein.TEXT_ENCODER_CONFIG)}
        adapted[node_id] = node | {"class_type": class_type, "inputs": inputs}
    return adapted


def get_saved_result(server, prompt, prompt_id):
    """Return the path of the saved image and the report of a finished job."""
    server.assert_job_listed(prompt_id)
    outputs = server.get_outputs(prompt_id)
    image = outputs[find_node_id(prompt, "Result")]["images"][0]
    return server.base / "output" / image["filename"], json.loads(outputs[find_node_id(prompt, "Report")]["text"][0])


def get_verdicts(report, *boxes):
    """Return the verdict of the region that covers most of each box, or None if no region does."""
    return [
        next(
            (each["verdict"] for each in report["regions"] if box.intersection_over_area(Box(*each["box"])) > 0.5), None
        )
        for box in boxes
    ]


def assert_changed_only(path, *boxes):
    """Assert that the image differs visibly from the sample in each box, and is identical far from them."""
    result, original = (np.asarray(Image.open(each), int)[..., :3] for each in (path, GENERATED_PATH))
    difference = np.abs(result - original).max(-1)
    for box in boxes:
        assert (difference[box.slices] > 40).mean() > 0.03
    for box in boxes:
        difference[box.pad(48).slices] = 0
    assert not difference.any()
