import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import fake_vlms, tiny_pipelines
from support.fake_vlms import ScriptedVlm
from support.models import files, miniature
from support.triplets import make_triplet

from critic_core import images, vlm
from critic_core.cli import main
from critic_core.datasets.curation import pipeline
from critic_core.datasets.curation.models import load_scene_generator, load_segmenter
from critic_core.datasets.curation.pipeline import CurationConfig, SampleDroppedError, curate_sample, enhance_target
from critic_core.datasets.synthetic.glyph_grid import draw_test_label
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.datasets.triplets import TripletDataset
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.morphology import get_bounding_box
from critic_core.kontext.corrector import SamplingConfig
from critic_core.model_store import ModelStore, get_default_store
from critic_core.vlm.parsing import parse_yes_no

PAIR = make_pair(3, 2, Size(512, 512), height=0.8)
SUBJECT_BOX = get_bounding_box(PAIR.subject > 0.5)
ACCEPTING_REPLIES = {
    "quality": "Yes",
    "tag": "Bottle.",
    "ground": str([round(edge * 1000 / 512) for edge in SUBJECT_BOX]),
    "verify": "yes",
    "filter": "No.",
}


def run_curate(*arguments):
    return main(["curate", *map(str, arguments)])


def read_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def curate_pair(reference=PAIR.reference, generated=PAIR.truth, resolution=512, **options):
    config = CurationConfig(models=get_default_store(), resolution=resolution, **options)
    return curate_sample(config, reference, generated, np.random.default_rng(0))


def get_critic_flags():
    paths = files.get_kontext_directory("narrow"), files.get_lora_path("narrow"), files.get_small_detail_encoder_path()
    return [f"{flag}={path}" for flag, path in zip(("--base", "--lora", "--detail-encoder"), paths, strict=True)]


def assert_valid_triplets(root, expected_count):
    directories = TripletDataset(root).directories
    assert len(directories) == expected_count
    for directory in directories:
        names = "generated_with_degradation.png", "generated.png", "mask.png"
        degraded, target, mask = (np.asarray(Image.open(directory / name)) for name in names)
        is_subject = mask > 127
        is_in_box = np.zeros_like(is_subject)
        is_in_box[Box(*json.loads((directory / "record.json").read_text())["degraded_box"]).slices] = True
        is_changed = (degraded != target).any(-1)
        assert is_changed.any()
        assert not is_changed[~(is_subject & is_in_box)].any()
        assert 0.2 <= is_in_box[is_subject].mean() <= 0.7
        assert (directory / "image_shape.txt").read_text() == f"{target.shape[1]} {target.shape[0]}"


def test_curate_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    flags = ["--count", 3, "--resolution", 256]
    assert run_curate("-o", tmp_path / "uninterrupted", *flags) == 0
    assert_valid_triplets(tmp_path / "uninterrupted", 3)
    written_paths = []

    def interrupt_sixth_write(path, pixels, write=images.write):
        written_paths.append(path)
        if len(written_paths) == 6:
            raise KeyboardInterrupt
        write(path, pixels)

    monkeypatch.setattr(images, "write", interrupt_sixth_write)
    assert run_curate("-o", tmp_path / "resumed", *flags) == 130
    assert len(TripletDataset(tmp_path / "resumed")) == 1
    assert run_curate("-o", tmp_path / "resumed", *flags) == 0
    assert len(written_paths) == 6 + 2 * 4
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


def test_curate_stages_photos_and_retries_unreadable_file(tmp_path):
    photos, output = tmp_path / "photos", tmp_path / "dataset"
    images.write(photos / "瓶 one.png", PAIR.reference)
    (photos / "two.png").write_bytes(b"not an image")
    flags = [photos, "-o", output, "--count", 1, "--resolution", 256, "--tag", "T-shirt (red)"]
    assert run_curate(*flags) == 3
    assert "two.png" in json.loads((output / "dropped/two.png-000.json").read_text())["reason"]
    images.write(photos / "two.png", np.dstack([PAIR.truth, PAIR.subject]))
    assert run_curate(*flags) == 0
    assert not any((output / "dropped").iterdir())
    assert_valid_triplets(output, 2)
    assert "use the T-shirt (red) in " in TripletDataset(output)[0].prompt.text


def test_curate_keeps_other_datasets_and_unrelated_files(tmp_path, capsys):
    flags = ["-o", tmp_path / "dataset", "--resolution", 64]
    assert run_curate(*flags, "--count", 1) == 0
    (tmp_path / "dataset/drawn-00001").mkdir()
    (tmp_path / "dataset/drawn-00001/product.png").write_text("unrelated")
    expected = read_files(tmp_path)
    for arguments, message in (
        ([*flags, "--seed", 1], "seed was 0, now 1"),
        ([*flags, "--count", 2], "drawn-00001 exists"),
        (["-o", tmp_path], "is not a dataset"),
        (["--enhance", tmp_path, "-o", tmp_path / "new", "--lora=a", "--detail-encoder=b"], "inside the input"),
    ):
        assert run_curate(*arguments) == 2
        assert message in capsys.readouterr().err
    assert read_files(tmp_path) == expected


def test_curate_rejects_samples_with_same_output_name(tmp_path, capsys):
    for name in ("a/b", "a-b"):
        make_triplet(0).write_files(tmp_path / "dataset" / name)
    assert run_curate("--enhance", tmp_path / "dataset", "-o", tmp_path / "new", "--lora=a", "--detail-encoder=b") == 2
    assert "output name 'a-b'" in capsys.readouterr().err


def test_curate_keeps_only_scenes_without_defects(tmp_path):
    scenes = {
        "correct": PAIR.truth,
        "defective": PAIR.generated,
        "blurry": apply_gaussian_blur(PAIR.truth, 5),
        "unrelated": np.random.default_rng(0).random((64, 64, 1)).round().repeat(8, 0).repeat(8, 1).repeat(3, 2),
    }
    for name, image in scenes.items():
        images.write(tmp_path / f"scenes/{name}.png", image)
    images.write(tmp_path / "product.png", PAIR.reference)
    flags = ["--pictures", tmp_path / "scenes", "-o", tmp_path / "dataset", "--resolution", 512]
    assert run_curate(tmp_path / "product.png", *flags) == 0
    assert_valid_triplets(tmp_path / "dataset", 1)
    drop_paths = (tmp_path / "dataset/dropped").iterdir()
    steps = {path.name.partition(".")[0]: json.loads(path.read_text())["step"] for path in drop_paths}
    assert steps == {"defective": "verify", "blurry": "quality", "unrelated": "ground"}


def test_curate_sample_takes_tag_and_box_from_vlm():
    triplet, record = curate_pair(vlm_model=ScriptedVlm(*ACCEPTING_REPLIES.values()))
    assert record["tag"] == "bottle"
    assert "the bottle in" in triplet.prompt.text
    assert get_bounding_box(triplet.subject > 0) == SUBJECT_BOX


@pytest.mark.parametrize(
    ("step", "reply"),
    [("quality", "No"), ("tag", "?"), ("ground", "Over there."), ("verify", "no"), ("filter", "Yes"), ("filter", "Hm")],
)
def test_curate_sample_drops_sample_on_vlm_rejection(step, reply):
    with pytest.raises(SampleDroppedError) as caught:
        curate_pair(vlm_model=ScriptedVlm(*(ACCEPTING_REPLIES | {step: reply}).values()))
    assert caught.value.step == step


@pytest.mark.parametrize(("color_shift", "reason"), [(0, "nothing"), (0.5, "surface")])
def test_curate_sample_drops_invisible_or_excessive_degradation(color_shift, reason):
    with pytest.raises(SampleDroppedError, match=reason):
        curate_pair(None, None, resolution=256, inpainter=lambda image, *_: (image + color_shift) % 1.001)


def test_sam2_segmenter_improves_on_box():
    segmenter = load_segmenter("facebook/sam2.1-hiera-tiny", get_default_store().device)
    triplet, _ = curate_pair(vlm_model=ScriptedVlm(*ACCEPTING_REPLIES.values()), segmenter=segmenter)
    actual, expected = triplet.subject > 0.5, PAIR.subject > 0.5
    assert expected.sum() / SUBJECT_BOX.area < 0.9
    assert (actual & expected).sum() / (actual | expected).sum() > 0.9


def test_smolvlm_gives_parsable_answer_to_every_question(tmp_path):
    """The real replies are recorded and then overridden, so that every question is reached."""
    model, replies = vlm.LocalVlm(fake_vlms.link_smolvlm(tmp_path), models=ModelStore()), []

    class RecordingVlm(ScriptedVlm):
        def ask(self, images, prompt, max_tokens):
            replies.append(model.ask(images, prompt, max_tokens))
            return super().ask(images, prompt, max_tokens)

    curate_pair(None, None, resolution=256, tag="jar", vlm_model=RecordingVlm("yes", "yes", "no"))
    assert [type(parse_yes_no(reply)) for reply in replies] == [bool] * 3


def test_scene_generator_is_deterministic_and_uses_reference(tmp_path):
    from diffusers import FluxKontextPipeline

    generate_scene = load_scene_generator(
        tiny_pipelines.save_pipeline(FluxKontextPipeline, tmp_path), 2, torch.device("cpu")
    )
    references = PAIR.reference, PAIR.reference, 1 - PAIR.reference
    first, repeated, inverted = (generate_scene(reference, "on a desk", Size(96, 64), 1) for reference in references)
    assert first.shape == (64, 96, 3)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, inverted)


def test_curate_filters_output_of_random_inpainter(tmp_path, monkeypatch):
    from diffusers import FluxFillPipeline

    flags = ["--fill", tiny_pipelines.save_pipeline(FluxFillPipeline, tmp_path / "fill"), "--count", 1, "--steps", 2]
    assert run_curate("-o", tmp_path / "filtered", "--resolution", 128, *flags) == 1
    monkeypatch.setattr(pipeline, "MAX_COLOR_CHANGE", 1)
    assert run_curate("-o", tmp_path / "kept", "--resolution", 128, *flags) == 0
    assert_valid_triplets(tmp_path / "kept", 1)


def test_enhance_target_changes_only_subject():
    label = draw_test_label(2)
    subject = np.ones_like(label.triplet.subject)
    subject[:, :4] = 0
    defective = replace(label.triplet, target=label.triplet.degraded, subject=subject)
    sampling = SamplingConfig(steps=8)
    config = CurationConfig(
        models=get_default_store(), resolution=128, critic=miniature.load_backend(), sampling=sampling
    )
    enhanced = enhance_target(config, defective)
    assert label.get_restored_glyphs(enhanced.target).all()
    assert np.array_equal(enhanced.target[:, :4], defective.target[:, :4])


def test_curate_drops_target_that_critic_replaces_with_noise(tmp_path):
    assert run_curate("-o", tmp_path / "dataset", "--count", 1, "--resolution", 128) == 0
    expected = read_files(tmp_path / "dataset")
    flags = [*get_critic_flags(), "--steps", 1, "--resolution", 64]
    assert run_curate("--enhance", tmp_path / "dataset", "-o", tmp_path / "enhanced", *flags) == 1
    assert json.loads((tmp_path / "enhanced/dropped/drawn-00000.json").read_text())["step"] == "enhance"
    assert read_files(tmp_path / "dataset") == expected
