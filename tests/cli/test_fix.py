"""The options of `critic check` and `critic fix` on one image."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from psd_tools import PSDImage
from support.command import (
    DEFECTIVE_IMAGE,
    JOB,
    is_repaired,
    read_pixels,
    read_report,
    read_values,
    run_with_boxes,
    write_jobs,
)
from support.image_files import save_image_file
from support.images import BOTTOM, SIZE, TOP, draw_label, get_max_abs_error, make_box_mask
from support.models import files, klein

from critic_core import images
from critic_core.cli import main
from critic_core.imaging.conversion import to_pil

pytestmark = pytest.mark.usefixtures("label_files")

SAMPLING_OPTIONS = ["--steps", "1", "--resolution", "64", "--rounds", "1", "--dtype", "float32"]


def get_attempts(line):
    return [(attempt["engine"], attempt["kept"]) for attempt in line["regions"][0]["attempts"]]


def test_fix_prints_engine_and_writes_sidecars(capsys):
    sidecars = "--save-sheet --save-layer --save-mask --save-psd"
    assert run_with_boxes(f"fix reference.png generated.png -o out/a.png {sidecars}") == 0
    captured = capsys.readouterr()
    assert "Engine: transfer" in captured.err
    assert "generated.png: fixed" in captured.out
    assert sorted(os.listdir("out")) == ["a.layer.png", "a.mask.png", "a.png", "a.psd", "a.sheet.png"]
    output, layer = read_pixels("out/a.png"), read_pixels("out/a.layer.png")
    is_unchanged = read_pixels("out/a.mask.png")[..., 0] == 0
    np.testing.assert_array_equal(output[is_unchanged], DEFECTIVE_IMAGE[is_unchanged])
    assert get_max_abs_error(DEFECTIVE_IMAGE + (layer[..., :3] - DEFECTIVE_IMAGE) * layer[..., 3:], output) < 2 / 255
    np.testing.assert_array_equal(PSDImage.open("out/a.psd").composite(), to_pil(output))
    assert is_repaired(output)


def test_named_weights_select_kontext_and_seed_is_reproducible():
    weights = ["--base", files.get_kontext_directory("narrow"), "--lora", files.get_lora_path("narrow")]
    weights += ["--detail-encoder", files.get_small_detail_encoder_path()]
    jobs = write_jobs(JOB | {"output": "a.png"}, JOB | {"output": "b.png"})
    assert main(["fix", *jobs, *map(str, weights), *SAMPLING_OPTIONS, "--fallback"]) == 0
    first, second = read_report()
    # Stand-in weights produce noise, which verification must reject.
    assert get_attempts(first) == [("kontext", False), ("transfer", True)]
    assert first["engine"] == "kontext"
    assert first["regions"] == second["regions"]


def test_klein_engine_samples():
    options = ["--engine", "klein", "--base", str(klein.get_klein_directory()), *SAMPLING_OPTIONS]
    assert main(["fix", *write_jobs(JOB), *options]) == 1
    assert (read_values("engine"), get_attempts(read_report()[0])) == (["klein"], [("klein", False)])


def test_cascade_loads_model_only_for_failed_region(capsys):
    Path("empty").mkdir()
    options = ["--engine", "cascade", *SAMPLING_OPTIONS, "--base"]
    assert main(["fix", *write_jobs(JOB), *options, "empty"]) == 0
    assert (read_values("engine"), get_attempts(read_report()[0])) == (["cascade"], [("transfer", True)])

    # The transfer cannot improve an image that equals its reference.
    jobs = write_jobs(JOB | {"generated": "reference.png"})
    assert main(["fix", *jobs, *options, "empty"]) == 2
    assert "empty" in capsys.readouterr().err.splitlines()[-1]
    assert main(["fix", *jobs, *options, str(klein.get_klein_directory())]) == 1
    attempts = get_attempts(read_report()[-1])
    assert (attempts[0], attempts[-1]) == (("transfer", False), ("klein", False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--engine transfer --lora a --resolution -5 --steps 0", "does not use --steps, --resolution, --lora"),
        ("--seed 0", "transfer engine does not use --seed"),
        ("--fallback --compile", "does not use --compile, --fallback"),
        ("--engine klein --guidance 2 --mode fast", "klein engine does not use --guidance, --mode"),
        ("--engine cascade --cascade-model klein --lora a", "cascade engine on klein does not use --lora"),
        ("--engine kontext --cascade-model klein", "does not use --cascade-model"),
        ("--engine kontext --resolution -5", "resolution must be between"),
        ("--engine klein --steps 0", "steps"),
        ("--vlm-roles tag", "no effect without --vlm"),
        ("--scale 0", "scale must be between"),
        ("--device cuda:99", "is not available"),
    ],
)
def test_ignored_or_invalid_option_is_fatal(options, message, capsys):
    assert run_with_boxes(f"fix reference.png generated.png {options}") == 2
    assert message in capsys.readouterr().err
    assert not Path("generated.fixed.png").exists()


@pytest.mark.parametrize("name", ["rotated.HEIC", "cmyk.jpg", "16-bit p3.tif", "my 照片 [1], é.PNG"])
def test_fix_keeps_color_space_and_unchanged_samples(name):
    save_image_file(DEFECTIVE_IMAGE, Path(name))
    assert run_with_boxes("fix --report report.jsonl reference.png", name) == 0
    before, after = images.read(name), images.read(read_values("output")[0])
    assert after.raster.color_space == before.raster.color_space
    np.testing.assert_array_equal(after.samples[150:], before.samples[150:])
    assert is_repaired(after.pixels)


def test_check_takes_jpeg_mask_and_prints_report(capfd):
    to_pil(1 / 255 + 0.976 * make_box_mask(SIZE, TOP)).save("mask.jpg")
    options = "--mask mask.jpg --reference-box 36,46,170,78 --report - --preview previews"
    assert main(f"check reference.png generated.png {options}".split()) == 1
    line = json.loads(capfd.readouterr().out)
    assert (line["format"], line["status"], [each["box"] for each in line["regions"]]) == (1, "defects", [[*TOP]])
    assert get_max_abs_error(read_pixels("previews/generated.preview.png"), DEFECTIVE_IMAGE) > 0.5


def test_decision_flags_equal_job_keys():
    images.write("generated.png", draw_label("LEWQN", "TQNIG"))
    pins = [{"generated": BOTTOM.pad(9).corners.tolist(), "reference": BOTTOM.pad(9).corners.tolist(), "view": 0}]
    decisions = {"add_boxes": [[*BOTTOM]], "reject_boxes": [[*TOP]], "accept_boxes": [[*BOTTOM]], "corner_pins": pins}
    flags = [text for key, value in decisions.items() for text in (f"--{key.replace('_', '-')}", json.dumps(value))]
    assert run_with_boxes("fix reference.png generated.png -o a.png --report flags.jsonl", *flags) == 0
    assert main(["fix", *write_jobs(JOB | decisions | {"output": "b.png"})]) == 0
    assert read_values("decisions") == read_values("decisions", "flags.jsonl") == [decisions]
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert [is_repaired(read_pixels("a.png"), box) for box in (TOP, BOTTOM)] == [False, True]


def test_job_scale_overrides_flag():
    main(["fix", *write_jobs(JOB | {"output": "a.png"}, JOB | {"output": "b.png", "scale": 1}), "--scale", "1.5"])
    assert [read_pixels(name).shape for name in ("a.png", "b.png")] == [(450, 630, 3), (300, 420, 3)]


def test_vlm_server_key_is_sent_but_never_written(monkeypatch, capsys):
    authorizations = []

    class EchoingHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            authorizations.append(self.headers["authorization"])
            self.send_error(401, explain=authorizations[-1])

    with HTTPServer(("127.0.0.1", 0), EchoingHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("IMAGECRITIC_VLM_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("IMAGECRITIC_VLM_KEY", "made-up-key")
        job = {"reference": "reference.png", "generated": "generated.png", "part": "the name"}
        assert main(["check", *write_jobs(job), "--vlm", "any", "--vlm-server"]) == 3
    assert authorizations == ["Bearer made-up-key"]
    assert "401" in read_values("error")[0]
    assert "made-up-key" not in str(read_report()) + str(capsys.readouterr())
