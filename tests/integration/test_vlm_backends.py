"""The VLM back ends on their real libraries. Only SmolVLM has trained weights; the Qwen models are random."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from support import fake_vlms
from support.comfyui.install import find_comfyui

from critic_core import vlm
from critic_core.errors import ModelError
from critic_core.imaging.conversion import from_pil
from critic_core.model_store import ModelStore
from critic_core.utils.progress import observe_progress

IMAGE = np.zeros((64, 64, 3), np.float32)
EXPECTED_TAGS = {"bottle", "wine", "wine bottle"}


def draw_bottle():
    image = Image.new("RGB", (320, 320), "white")
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((115, 110, 205, 305), 24, fill="darkgreen")
    draw.polygon([(117, 125), (146, 70), (146, 25), (174, 25), (174, 70), (203, 125)], fill="darkgreen")
    draw.rectangle((143, 12, 177, 32), fill="goldenrod")
    draw.rectangle((115, 170, 205, 250), fill="ivory")
    draw.text((160, 210), "OLIVA", "black", anchor="mm", font_size=24)
    return from_pil(image)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return fake_vlms.link_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    return fake_vlms.save_tiny_qwen3_vl(tmp_path_factory.mktemp("qwen"))


@contextlib.contextmanager
def run_transformers_server(model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1"]
    process = subprocess.Popen([*command, "--port", str(port), "--device", "cpu"])
    try:
        deadline = time.monotonic() + 240
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.25)
        else:
            pytest.fail("transformers serve did not start")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def test_local_smolvlm_writes_tag(smolvlm):
    assert vlm.write_tag(vlm.LocalVlm(smolvlm, models=ModelStore()), draw_bottle()) in EXPECTED_TAGS


def test_served_smolvlm_writes_tag(smolvlm):
    with run_transformers_server(smolvlm) as address:
        assert vlm.write_tag(vlm.ServerVlm(smolvlm, address), draw_bottle()) in EXPECTED_TAGS


def test_local_qwen_reply_depends_on_both_images(tiny_qwen):
    model = vlm.LocalVlm(tiny_qwen, models=ModelStore())
    bottle = draw_bottle()
    replies = [model.ask([first, bottle], "?", 8) for first in (bottle[:200], bottle[:200], 1 - bottle[:200])]
    assert replies[0] == replies[1]
    assert replies[0] != replies[2]
    assert isinstance(replies[0], vlm.TruncatedReply)
    assert model.convention == "thousandths"


def test_local_qwen_noise_is_not_clean(tiny_qwen):
    assert not vlm.find_inconsistencies(vlm.LocalVlm(tiny_qwen, models=ModelStore()), IMAGE, IMAGE).clean


def test_local_reply_includes_delimiter_opened_by_template(tiny_qwen, tmp_path):
    shutil.copytree(tiny_qwen, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "chat_template.jinja").open("a") as template:
        template.write("<think>\n")
    assert vlm.LocalVlm(str(tmp_path), models=ModelStore()).ask([IMAGE], "?", 4).startswith("<think>")


def test_local_model_declares_its_size_in_requested_dtype(tiny_qwen):
    class RecordingStore(ModelStore):
        def reserve_memory(self, byte_count):
            reservations.append(byte_count)

    reservations = []
    models = RecordingStore(dtype="float16")
    vlm.LocalVlm(tiny_qwen, models=models).ask([IMAGE], "?", 1)
    parameter_count = sum(tensor.numel() for tensor in load_file(Path(tiny_qwen, "model.safetensors")).values())
    assert models.get_loaded_bytes() == pytest.approx(2 * parameter_count, rel=0.01)
    assert reservations == [models.get_loaded_bytes()]


def test_local_generation_can_be_cancelled_within_first_token(tiny_qwen):
    def cancel_at_third_check(*_):
        if next(check_indices) == 2:
            raise KeyboardInterrupt

    check_indices = itertools.count()
    with pytest.raises(KeyboardInterrupt), observe_progress(cancel_at_third_check):
        vlm.LocalVlm(tiny_qwen, models=ModelStore()).ask([IMAGE], "?", 1)


def test_local_model_reports_empty_directory(tmp_path):
    with pytest.raises(ModelError, match="Cannot load"):
        vlm.write_tag(vlm.LocalVlm(str(tmp_path)), IMAGE)


def test_local_model_reports_truncated_weights(tiny_qwen, tmp_path):
    shutil.copytree(tiny_qwen, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(ModelError, match="Cannot load"):
        vlm.write_tag(vlm.LocalVlm(str(tmp_path), models=ModelStore()), IMAGE)


@pytest.mark.comfy
def test_comfy_qwen_reply_depends_on_both_images():
    command = [sys.executable, Path(fake_vlms.__file__).with_name("comfy_qwen_probe.py")]
    output = subprocess.run(command, cwd=find_comfyui(), stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    first, repeated, different = result["replies"]
    assert first == repeated
    assert first != different
    assert result["embedding_lookups"] == []
    assert result["convention"] == "thousandths"
    assert "accepts 0 of the 1 images" in result["rejection"]
