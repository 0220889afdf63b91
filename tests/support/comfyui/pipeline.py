"""Adds the pack's pipeline nodes to a graph. By default they get a drawn label with two wrong words."""

import numpy as np

from critic_core.model_store import get_default_store
from critic_core.ocr.reader import read_lines
from support.images import draw_label

DEFECTIVE_IMAGE, REFERENCE_IMAGE = draw_label("LEWQN", "TQNIG"), draw_label()


def assert_repaired(image, box, expected="LEMON"):
    """Assert that `box` reads exactly `expected`. The crop excludes the frame around the word."""
    crop = np.pad(np.asarray(image)[box.pad(8).slices], ((16, 16), (16, 16), (0, 0)), "edge")
    assert [line.text for line in read_lines(get_default_store(), crop, side=256)] == [expected]


def format_boxes(*boxes):
    return "; ".join(",".join(map(str, box)) for box in boxes)


def add_images(graph, image=DEFECTIVE_IMAGE, reference=REFERENCE_IMAGE):
    """Return the `image` and `reference` inputs. Each argument is an array or a link."""
    values = {"image": image, "reference": reference}
    return {name: graph.image(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}


def add_sample_loaders(graph):
    """Return the `image` and `reference` inputs for the sample pair. ComfyUI caches them between consecutive jobs."""
    return {
        "image": graph.node("LoadImage", image="imagecritic_generated.png"),
        "reference": graph.node("LoadImage", image="imagecritic_reference.jpg"),
    }


def add_detect(graph, image=DEFECTIVE_IMAGE, reference=REFERENCE_IMAGE, **inputs):
    return graph.node("InconsistencyDetect", **add_images(graph, image, reference), **inputs)


def add_find(graph, *boxes, resolution=256, **inputs):
    """Return a ReferenceFind for `boxes`, which are the same in both images. No detector runs."""
    detect = add_detect(graph, **{"boxes": format_boxes(*boxes)} | inputs)
    return graph.node("ReferenceFind", findings=detect, reference_boxes=format_boxes(*boxes), resolution=resolution)


def add_repair(graph, find):
    """Return the CriticVerify of a transfer pipeline."""
    composite = graph.node("PatchComposite", crops=find, patches=graph.node("DetailTransfer", crops=find))
    return graph.node("CriticVerify", crops=find, edited=composite)


def add_agent(graph, *boxes, image=DEFECTIVE_IMAGE, reference=REFERENCE_IMAGE, **inputs):
    """Return a CriticAgent for `boxes`, which are the same in both images."""
    regions = {"boxes": format_boxes(*boxes), "reference_boxes": format_boxes(*boxes)}
    return graph.node("CriticAgent", **add_images(graph, image, reference), **regions | inputs)
