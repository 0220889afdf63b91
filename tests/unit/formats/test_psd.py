from pathlib import Path

import numpy as np
import pytest
from psd_tools import PSDImage
from psd_tools.composite import composite
from psd_tools.constants import Resource
from support.image_files import save_image_file
from support.images import BOTTOM, SIZE, TOP, FakeEditor, add_alpha, draw_label

from critic_core import agent, images
from critic_core.api import Critic
from critic_core.formats.color import normalize_samples
from critic_core.imaging.geometry import Box

REFERENCE, DEFECTIVE = draw_label(), draw_label("LEWQN", "TQNIG")
# Two neighboring regions share one patch.
BOXES = [Box(TOP.x0, TOP.y0, 112, TOP.y1), Box(112, TOP.y0, TOP.x1, TOP.y1), BOTTOM]


def render_layers(document):
    """Return the samples that the visible layers give, in the convention of an image file."""
    colors, _, alpha = composite(document, force=True)
    return (1 - colors if colors.shape[2] == 4 else colors), alpha[..., 0]


@pytest.mark.parametrize("name", ["plain.png", "16-bit p3.tif", "cmyk.jpg", "alpha.png"])
def test_psd_composite_equals_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected_alpha = np.linspace(0.4 if name == "alpha.png" else 1, 1, SIZE.width)
    images.write(name, add_alpha(DEFECTIVE, expected_alpha)) if name == "alpha.png" else save_image_file(
        DEFECTIVE, Path(name)
    )
    critic = Critic(corrector=agent.critic(FakeEditor(REFERENCE), 128), rounds=1)
    result = critic.fix(REFERENCE, name, boxes=BOXES, reference_boxes=BOXES, accept_boxes=BOXES)
    result.save("out.tif")
    result.save_psd("out.psd")

    document, original, output = PSDImage.open("out.psd"), images.read(name), images.read("out.tif")
    assert [layer.name.partition(":")[0] for layer in document] == ["Original", "Repair 1", "Repair 2", "Repair 3"]
    assert [layer.has_mask() for layer in document] == [False, True, True, True]
    assert document.image_resources.get_data(Resource.ICC_PROFILE) == original.raster.color_space.profile
    colors, alpha = render_layers(document)
    channels = np.s_[..., : colors.shape[2]]
    np.testing.assert_allclose(colors, normalize_samples(output.samples)[channels], atol=1e-5)
    np.testing.assert_allclose(alpha, np.broadcast_to(expected_alpha, alpha.shape), atol=1 / 255)
    if name in ("plain.png", "alpha.png"):
        np.testing.assert_allclose(
            np.asarray(document.composite(), int), output.samples, atol=2 * (name != "plain.png")
        )

    document[3].visible = False
    colors, _ = render_layers(document)
    np.testing.assert_allclose(colors[150:], normalize_samples(original.samples)[150:][channels], atol=1e-5)
    np.testing.assert_allclose(colors[:150], normalize_samples(output.samples)[:150][channels], atol=1e-5)
