"""The pack as ComfyUI Manager installs it from a git URL, and the Python package as pip installs it."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.chat_server import run_chat_server
from support.comfyui import server, workflows
from support.comfyui.install import REPO, find_comfyui
from support.user_environment import UserEnvironment, find_distributions, read_requirements

from critic_core import images, model_store
from critic_core.cli import main
from critic_core.imaging.geometry import Box
from critic_core.vlm.server import URL_VARIABLE

PIP = sys.executable, "-m", "pip", "--quiet"
# The oldest transformers that ComfyUI accepts, which the pack must upgrade, and an OpenCV that it must keep.
USER_PACKAGES = (
    "transformers==4.50.3",
    "tokenizers==0.21.*",
    "huggingface_hub==0.36.*",
    "opencv-contrib-python-headless==4.*",
    # Manager clones through GitPython, whose latest release needs a newer git than Debian 12 has.
    "GitPython==3.1.*",
)
USER_BUILD_PATTERN = re.compile(r"torch(vision|audio)?|numpy|opencv.*|onnx.*")
MANAGER_CONFIG = "[default]\nallow_git_url_install = true\nnetwork_mode = offline\nuse_uv = true\n"
VLM_REPLIES = {"Qwen3-VL": '```json\n[{"bbox_2d": [100, 200, 300, 400]},]\n```', "Qwen3-VL-prose": "It looks fine."}


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree, without the files that .comfyignore leaves out of the registry's archive."""
    directory = tmp_path_factory.mktemp("published") / server.PACK_NAME
    settings = f"core.excludesFile={REPO / '.comfyignore'}", "user.name=test", "user.email=test@example.com"
    git = ["git", *(argument for setting in settings for argument in ("-c", setting))]
    subprocess.run([*git, "init", "-q", directory], check=True)
    for command in (["add", "--all"], ["commit", "-q", "--no-gpg-sign", "--no-verify", "-m", "All"]):
        subprocess.run([*git, f"--git-dir={directory / '.git'}", f"--work-tree={REPO}", *command], cwd=REPO, check=True)
    # Manager accepts only a URL that has a host.
    return f"file://localhost{directory}"


@pytest.fixture(scope="module")
def installation(git_url, tmp_path_factory):
    """A ComfyUI with only its own requirements, Manager, OpenCV and onnxruntime, after Manager installed the pack."""
    requirements = [*read_requirements(find_comfyui()), *map(Requirement, ["comfyui-manager", "onnxruntime", "pip"])]
    environment = UserEnvironment(tmp_path_factory.mktemp("venv"), find_distributions(requirements).values())
    environment.run_uv_pip("install", "--no-deps", *USER_PACKAGES)
    versions_before = environment.get_versions()

    base = tmp_path_factory.mktemp("managed")
    (base / "user/__manager").mkdir(parents=True)
    (base / "user/__manager/config.ini").write_text(MANAGER_CONFIG)
    options = {"env": environment.variables, "python": environment.python, "pack": None}
    with server.run_server(base, "--enable-manager-legacy-ui", **options) as comfy:
        route = f"{comfy.url}/v2/customnode/install/git_url"
        response = comfy.http.post(route, json={"url": git_url}, timeout=server.TIMEOUT_SECONDS)
        assert response.ok, comfy.log()
        # Manager answers 200 even if a requirement or install.py failed.
        assert "install script failed" not in comfy.log(), comfy.log()
    return SimpleNamespace(base=base, environment=environment, versions_before=versions_before)


@pytest.fixture(scope="module")
def managed_comfy(installation):
    """The restarted server. Its user already has an input file with the name of a sample."""
    base, environment = installation.base, installation.environment
    (base / "input/imagecritic_reference_side.jpg").write_text("user's file")
    model_directory = base / "detector_models"
    with run_chat_server(VLM_REPLIES) as address:
        variables = {"PYTHONPROFILEIMPORTTIME": "1", model_store.DIRECTORY_VARIABLE: str(model_directory)}
        env = environment.variables | variables | {URL_VARIABLE: address}
        with server.run_server(base, env=env, python=environment.python, pack=None) as comfy:
            comfy.vlm_address = address
            comfy.startup_log = comfy.log()
            comfy.downloaded_at_startup = model_directory.exists()
            model_directory.symlink_to(model_store.get_default_directory(), target_is_directory=True)
            yield comfy


def run_api_client(comfy, *arguments):
    command = [sys.executable, REPO / "samples/api_client.py", *arguments, "--server", comfy.url]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.comfy
def test_manager_keeps_user_builds(installation):
    before, after = installation.versions_before, installation.environment.get_versions()
    user_builds = set(filter(USER_BUILD_PATTERN.fullmatch, before))
    assert {"torch", "numpy", "opencv-contrib-python-headless", "onnxruntime"} <= user_builds
    assert set(filter(USER_BUILD_PATTERN.fullmatch, after)) == user_builds
    assert {name: after[name] for name in user_builds} == {name: before[name] for name in user_builds}
    assert "open-clip-torch" in after.keys() - before.keys()
    assert after["transformers"] != before["transformers"]
    assert not after.keys() & {"accelerate", "diffusers", "peft", "pyvips", "rapidocr"}


@pytest.mark.comfy
def test_startup_has_no_side_effects(managed_comfy):
    imported_modules = set(re.findall(r"^import time:.*\| +([\w.]+)$", managed_comfy.startup_log, re.M))
    assert "torch" in imported_modules
    assert not imported_modules & {"open_clip", "timm", "openai"}
    assert not managed_comfy.downloaded_at_startup
    assert (managed_comfy.base / "input/imagecritic_reference_side.jpg").read_text() == "user's file"


@pytest.mark.comfy
def test_api_client_saves_result_of_quick_fix(managed_comfy, tmp_path):
    # The second job comes from ComfyUI's cache, so it reports no progress.
    for name, expected_progress in (("first", "Inconsistency Detect\n"), ("second", "")):
        path = tmp_path / f"{name}.png"
        process = run_api_client(managed_comfy, workflows.REFERENCE_PATH, workflows.GENERATED_PATH, path)
        assert process.returncode == 0, process.stderr
        assert expected_progress in process.stdout
        assert json.loads(path.with_suffix(".report.json").read_text())["status"] == "fixed"
        workflows.assert_changed_only(path, workflows.EMBLEM_BOX, workflows.NAME_BOX)


@pytest.mark.comfy
def test_critic_workflow_runs_without_diffusers(managed_comfy):
    workflows.install_fake_models(managed_comfy)
    prompt = workflows.adapt_to_fake_models(workflows.load_api_workflow("critic"))
    events = managed_comfy.execute(prompt)
    assert events[-1]["type"] == "execution_success", events[-1]
    progress_node_ids = [event["data"]["node"] for event in events if event["type"] == "progress"]
    assert workflows.find_node_id(prompt, "Critic Correct") in progress_node_ids


@pytest.mark.comfy
def test_api_client_reports_error_and_keeps_inputs(managed_comfy, tmp_path):
    broken_path = tmp_path / "broken.png"
    broken_path.write_text("not an image")
    process = run_api_client(managed_comfy, workflows.REFERENCE_PATH, broken_path, tmp_path / "fixed.png")
    assert process.returncode == 1
    assert process.stderr.startswith("LoadImage: ")
    assert not (tmp_path / "fixed.png").exists()
    assert run_api_client(managed_comfy, workflows.REFERENCE_PATH, broken_path, broken_path).returncode == 2
    assert broken_path.read_text() == "not an image"


@pytest.mark.comfy
def test_vlm_box_on_background_is_doubtful_in_node_and_command(managed_comfy, tmp_path):
    background_box = Box(200, 200, 600, 400)
    reference = images.read(workflows.REFERENCE_PATH).pixels
    generated = np.full((1000, 2000, 3), 240 / 255, np.float32)
    generated[:, 1000:1960] = reference[100:1100]
    graph = managed_comfy.graph()
    vlm = graph.node("CriticVLM", source="server", model="Qwen3-VL")
    agent = graph.node("CriticAgent", image=graph.image(generated), reference=graph.image(reference), vlm=vlm)
    result = graph.run(image=agent["image"], report=agent["report"])
    assert np.array_equal(result.image[0], generated)

    def run_fix(model):
        output_flags = ["-o", tmp_path / f"{model}.png", "--report", tmp_path / f"{model}.jsonl"]
        arguments = map(str, [workflows.REFERENCE_PATH, tmp_path / "generated.png", *output_flags])
        assert main(["fix", *arguments, "--vlm", model, "--vlm-server", managed_comfy.vlm_address]) == 1
        return json.loads(output_flags[-1].read_text())

    images.write(tmp_path / "generated.png", generated)
    for report in json.loads(result.report), run_fix("Qwen3-VL"):
        verdicts = [(region["box"], region["verdict"]) for region in report["regions"]]
        assert verdicts == [(list(background_box), "doubtful")]
    assert run_fix("Qwen3-VL-prose")["status"] == "needs_review"


def test_install_script_adds_opencv_and_keeps_numpy(tmp_path):
    distributions = find_distributions(map(Requirement, ["numpy", "uv"]))
    environment = UserEnvironment(tmp_path, distributions.values())
    environment.run_python(REPO / "install.py")
    assert environment.get_versions()["numpy"] == np.__version__
    environment.run_python("-c", "import cv2")


def test_wheel_from_git_url_contains_only_core_and_fixes_sample(git_url, tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", f"git+{git_url}"], cwd=tmp_path, check=True)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    source_paths = (path for path in (REPO / "critic_core").rglob("*.*") if path.suffix != ".pyc")
    assert names == {path.relative_to(REPO).as_posix() for path in source_paths}

    site_directory = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site_directory, wheel_path], check=True)
    (distribution,) = metadata.distributions(path=[str(site_directory)])
    declared = {canonicalize_name(item.name) for item in map(Requirement, distribution.requires) if not item.marker}
    node_requirements = {canonicalize_name(requirement.name) for requirement in read_requirements(REPO)}
    assert node_requirements | {"accelerate", "diffusers", "peft"} <= declared

    command = [site_directory / "bin/critic", "fix", workflows.REFERENCE_PATH, workflows.GENERATED_PATH]
    env = os.environ | {"PYTHONPATH": str(site_directory)}
    subprocess.run([*command, "-o", "fixed.png"], cwd=tmp_path, env=env, check=True)
    workflows.assert_changed_only(tmp_path / "fixed.png", workflows.EMBLEM_BOX, workflows.NAME_BOX)
