import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import files, layouts
from support.models.tensors import KEYS, SPEC

from critic_core.errors import CriticError
from critic_core.kontext import checkpoint
from critic_core.kontext.detail_encoder import DetailEncoder, EncoderConfig, add_random_init
from critic_core.kontext.lora import ModelShape

READERS = {
    "lora": (lambda: files.get_lora_path("narrow"), checkpoint.read_lora),
    "encoder": (files.get_small_detail_encoder_path, checkpoint.read_detail_encoder),
}


@pytest.fixture(params=READERS)
def checkpoint_case(request):
    get_path, read = READERS[request.param]
    return get_path(), read


def test_layouts_match_released_files():
    assert layouts.get_lora_shapes(SPEC["transformer"]["wide"], 128) == KEYS["lora_wide"]
    shapes = files.get_state_shapes(lambda: DetailEncoder(EncoderConfig()))
    assert {key: list(shape) for key, shape in shapes.items()} == KEYS["detail_encoder"]


def test_reader_names_missing_tensor(checkpoint_case, tmp_path):
    path, read = checkpoint_case
    tensors = load_file(path)
    for key in [key for key in tensors if "fuse_module.mlp" not in key or "mlp1.fc1" in key][::3]:
        save_file({k: v for k, v in tensors.items() if k != key}, tmp_path / "modified.safetensors")
        with pytest.raises(CriticError, match=rf"modified.safetensors.*lacks {key}.*Download"):
            read(tmp_path / "modified.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda tensors, key: tensors | {"extra.weight": torch.ones(1)}, "unknown tensor, extra.weight"),
        (lambda tensors, key: tensors | {key: tensors[key][..., 1:].contiguous()}, "has shape"),
        (lambda tensors, key: tensors | {key: tensors[key] * torch.nan}, "not finite"),
        (lambda tensors, key: {"unet.lora_A.weight": tensors[key]}, "is not an ImageCritic"),
    ],
)
def test_reader_names_invalid_tensor(checkpoint_case, tmp_path, corrupt, cause):
    path, read = checkpoint_case
    tensors = load_file(path)
    save_file(corrupt(tensors, max(tensors)), tmp_path / "modified.safetensors")
    with pytest.raises(CriticError, match=rf"modified.safetensors.*{cause}.*huggingface.co"):
        read(tmp_path / "modified.safetensors")


@pytest.mark.parametrize("byte_count", [0, 5, 1000, -1])
def test_reader_reports_truncated_file(checkpoint_case, tmp_path, byte_count):
    path, read = checkpoint_case
    (tmp_path / "modified.safetensors").write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(CriticError, match=r"modified.safetensors.*truncated.*Download"):
        read(tmp_path / "modified.safetensors")


def test_reader_reports_swapped_files():
    with pytest.raises(CriticError, match=r"detail-encoder-small.safetensors is the critic's detail encoder.*Swap"):
        checkpoint.read_lora(files.get_small_detail_encoder_path())
    with pytest.raises(CriticError, match=r"lora-narrow.safetensors is the critic's LoRA.*Swap"):
        checkpoint.read_detail_encoder(files.get_lora_path("narrow"))


def test_require_shape_rejects_lora_without_last_block(tmp_path):
    tensors = load_file(files.get_lora_path("narrow"))
    save_file({k: v for k, v in tensors.items() if not k.startswith("single_transformer_blocks.1")}, tmp_path / "short")
    with pytest.raises(CriticError, match=r"short is for .* 1 single blocks, but the model has .* 2 single"):
        checkpoint.read_lora(tmp_path / "short").require_shape(ModelShape(256, 2, 2))


def test_writer_round_trips_released_layout(tmp_path):
    checkpoint.write_lora(checkpoint.read_lora(files.get_lora_path("narrow")), tmp_path / "lora")
    torch.testing.assert_close(load_file(tmp_path / "lora"), load_file(files.get_lora_path("narrow")))
    encoder = DetailEncoder(EncoderConfig(32, 8, 24, 2, 48, (4, 6), 16))
    checkpoint.write_detail_encoder(encoder, tmp_path / "encoder")
    loaded = DetailEncoder.from_weights(checkpoint.read_detail_encoder(tmp_path / "encoder"))
    inputs = torch.randn(2, 16), torch.randn(2, 3, 20, 50)
    assert loaded.config == encoder.config
    torch.testing.assert_close(loaded(*inputs), encoder(*inputs))


def test_reader_rejects_newer_format_version(tmp_path):
    save_file(load_file(files.get_lora_path("narrow")), tmp_path / "newer", {checkpoint.FORMAT_KEY: "2"})
    with pytest.raises(CriticError, match=r"format version 2\. Update"):
        checkpoint.read_lora(tmp_path / "newer")


def test_add_random_init_matches_library_initialization():
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    encoder = DetailEncoder(EncoderConfig(56, 14, 256, 3, 512, (128, 128), 256))
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}
    tower = CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes, image_size=56, patch_size=14, projection_dim=128))
    assert tower.state_dict().keys() <= encoder.state_dict().keys()
    initial_weights = encoder.state_dict() | tower.state_dict()
    ones = {key: torch.ones_like(value) for key, value in initial_weights.items()}
    added = add_random_init(ones, seed=3)
    for key, value in initial_weights.items():
        assert float((added[key] - 1).norm()) == pytest.approx(float(value.norm()), rel=0.25), key
    torch.testing.assert_close(add_random_init(ones, seed=3), added, rtol=0, atol=0)
    assert not torch.equal(add_random_init(ones, seed=4)["visual_projection.weight"], added["visual_projection.weight"])
