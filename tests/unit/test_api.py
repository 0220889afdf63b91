from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.command import BOX_HINTS, DEFECTIVE_IMAGE, REFERENCE_IMAGE
from support.image_files import save_image_file
from support.images import SIZE, TOP, get_max_abs_error, make_box_mask

from critic_core import images
from critic_core.api import Critic, CriticError
from critic_core.imaging.resampling import resize_image
from critic_core.model_store import ModelStore, get_default_store


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["reference.png", "generated.png", "mask.png", "new/../mask.png"])
@pytest.mark.parametrize("open_image", [str, Image.open])
def test_save_rejects_input_path(name, open_image):
    inputs = {"reference.png": REFERENCE_IMAGE, "generated.png": DEFECTIVE_IMAGE, "mask.png": make_box_mask(SIZE, TOP)}
    for path, pixels in inputs.items():
        images.write(path, pixels)
    reference, generated, mask = map(open_image, inputs)
    result = Critic().check(reference, generated, mask=mask, reference_boxes=[TOP])
    for save in (result.save, result.save_psd):
        with pytest.raises(CriticError, match="one of the inputs"):
            save(name)


def test_pil_input_keeps_profile():
    generated = Image.open(save_image_file(DEFECTIVE_IMAGE, Path("p3.png")))
    result = Critic().check(REFERENCE_IMAGE, generated, **BOX_HINTS)
    result.save("out.png")
    assert get_max_abs_error(result.image, DEFECTIVE_IMAGE) < 0.02
    assert Image.open("out.png").info["icc_profile"] == generated.info["icc_profile"]


def test_uint16_array_keeps_depth():
    generated = np.random.default_rng(0).integers(0, 65536, (*SIZE[::-1], 3), np.uint16)
    Critic().check(REFERENCE_IMAGE, generated, **BOX_HINTS).save("out.png")
    np.testing.assert_array_equal(images.read("out.png").samples, generated)


def test_concurrent_saves_with_common_prefix_do_not_mix():
    results = [
        Critic().check(REFERENCE_IMAGE, np.full((99, 199, 3), value, np.uint8), **BOX_HINTS) for value in range(4)
    ]

    def save_and_read(index):
        results[index % 4].save(path := f"{'n' * 200}_{index}.png")
        return Image.open(path).getpixel((0, 0))[0]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(save_and_read, range(40))) == [0, 1, 2, 3] * 10


def test_device_and_dtype_select_model_store():
    critic = Critic(device="cpu", dtype="float16", models=ModelStore("models"))
    assert (critic.models.directory, critic.models.dtype) == (Path("models"), torch.float16)
    assert Critic(device="cpu", dtype="float16").models.device == torch.device("cpu")
    assert get_default_store().dtype != torch.float16
    with pytest.raises(CriticError, match="device='cuda:99' is not available"):
        Critic(device="cuda:99")


@pytest.mark.parametrize(
    ("settings", "hints"),
    [({"scale": 2}, {}), ({}, {"scale": 2}), ({}, {"upscaled": resize_image(DEFECTIVE_IMAGE, SIZE.scale(2))})],
    ids=["setting", "hint", "upscaled"],
)
def test_fix_enlarges_image(settings, hints):
    result = Critic(**settings).fix(REFERENCE_IMAGE, DEFECTIVE_IMAGE, **BOX_HINTS, **hints)
    result.save("out.png")
    assert (result.report()["scale"], result.report()["size"]) == (2, [840, 600])
    assert get_max_abs_error(images.read("out.png").pixels, result.image) <= 1 / 255


def test_invalid_argument_is_named():
    with pytest.raises(TypeError, match="reject_box"):
        Critic().check(REFERENCE_IMAGE, DEFECTIVE_IMAGE, reject_box=[TOP])
    with pytest.raises(CriticError, match="got bytes"):
        Critic().check(REFERENCE_IMAGE, b"png")
    with pytest.raises(CriticError, match=r"only to Critic\.fix"):
        Critic().check(REFERENCE_IMAGE, DEFECTIVE_IMAGE, scale=2)
