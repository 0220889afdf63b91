"""The chain of six nodes from detection to compositing, with no manual regions."""

import numpy as np
import pytest
from support.models import graphs

from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.imaging.geometry import Box

pytestmark = pytest.mark.comfy


def test_pipeline_samples_only_defective_image_and_rejects_noise(comfy):
    pair = make_pair(0)
    graph = comfy.graph()
    models = graphs.add_loaders(graph)
    images = graph.image(pair.generated, pair.truth)
    findings = graph.node("InconsistencyDetect", image=images, reference=graph.image(pair.reference))
    crops = graph.node("ReferenceFind", findings=findings, resolution=64)
    patches = graphs.add_critic_correct(graph, models, graphs.add_detail_encode(graph, models, crops))
    composite = graph.node("PatchComposite", crops=crops, patches=patches)
    result = graph.run(image=composite[0], mask=composite[1], notes=composite[2], patches=patches)
    assert all(
        any(Box(**vars(patch.box)).intersect(defect.box).area for patch in result.patches[0]) for defect in pair.defects
    )
    assert result.patches[1] == ()
    # The stand-in weights output noise, which cannot be aligned with the image.
    print(result.notes, result.mask.sum())
    assert not result.mask.any()
    assert np.array_equal(result.image, [pair.generated, pair.truth])
