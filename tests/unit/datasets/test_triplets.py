from dataclasses import replace

import numpy as np
import pytest
from support.triplets import make_triplet

from critic_core.datasets.triplets import TripletDataset
from critic_core.errors import CriticError


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mask.png", None, "lacks mask.png"),
        ("image_shape.txt", "wide", "a width and a height"),
        ("image_shape.txt", "0 5", "a width and a height"),
        ("prompt.txt", "fix it", "IMG1"),
        ("dataset.json", '{"format": 2}', "version 2"),
    ],
)
def test_dataset_rejects_invalid_sample_on_creation(tmp_path, name, content, message):
    make_triplet(0).write_files(tmp_path)
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(CriticError, match=message):
        TripletDataset(tmp_path)


def test_dataset_round_trips_sample_and_keeps_reference_aspect_ratio(tmp_path):
    tall_reference = np.ones((64, 32, 3), np.float32)
    tall_reference[16:48, 8:24] = 0
    expected = replace(make_triplet(1), reference=tall_reference)
    expected.write_files(tmp_path)
    (actual,) = TripletDataset(tmp_path, 32)
    assert actual.prompt == expected.prompt
    for name in ("degraded", "target", "subject"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)
    is_dark = actual.reference[..., 0] < 0.5
    assert (is_dark.any(0).sum(), is_dark.any(1).sum()) == (8, 16)
