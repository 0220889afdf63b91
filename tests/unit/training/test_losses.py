import pytest
import torch
from support.models import files
from support.models.tensors import TOLERANCE, get_oracle_noise, get_oracle_text, get_relative_error, load_oracle_outputs

from critic_core.kontext.attention.recorder import AttentionMaps
from critic_core.kontext.backend import Condition
from critic_core.kontext.diffusers_backend.transformer import predict_velocity
from critic_core.kontext.tokens import get_token_grid_size, unpack_tokens
from critic_core.training.lora_model import create_lora_model
from critic_core.training.losses import compute_alignment_loss, compute_flow_loss

pytestmark = pytest.mark.training


def test_peft_model_matches_oracle_velocity_maps_and_loss():
    paths = files.get_kontext_directory("narrow"), files.get_lora_path("narrow"), files.get_small_detail_encoder_path()
    backend = create_lora_model(*paths, seed=0, device=torch.device("cpu"), dtype=torch.float32).backend
    oracle, noise = load_oracle_outputs(), get_oracle_noise()
    token_embeddings, pooled_embedding = get_oracle_text()
    token_embeddings[0, [4, 18]] = oracle["trigger_rows"]
    latents = (oracle[f"{name}_latent"].reshape(noise.shape) for name in ("reference", "target"))
    condition = Condition(token_embeddings, pooled_embedding, *latents)
    maps, grid = AttentionMaps(condition, range(2)), get_token_grid_size(noise)
    with torch.no_grad():
        tokens = predict_velocity(backend.transformer, condition, noise, torch.ones(1), 3.5, attention_hook=maps)
    velocity = unpack_tokens(tokens[:, : grid.width * grid.height], grid)
    assert get_relative_error(velocity, oracle["velocity_step0"]) < TOLERANCE
    for index, name in enumerate(["map_reference", "map_target"]):
        assert get_relative_error(maps.stack_layers()[:, 0, index].flatten(), oracle[name].flatten()) < TOLERANCE
    subject_mask = oracle["subject_mask"].float().reshape(1, 1, grid.height, grid.width)
    assert (
        get_relative_error(compute_alignment_loss(maps.stack_layers(), subject_mask), oracle["alignment_loss"])
        < TOLERANCE
    )


def test_flow_loss_weights_subject_by_inverse_area_per_sample():
    subject_mask = torch.zeros(2, 1, 32, 32)
    subject_mask[0, :, :16, :16] = subject_mask[1, :, :8, :8] = 1
    velocity = torch.ones(2, 16, 4, 4)
    assert compute_flow_loss(velocity, 0 * velocity, subject_mask).tolist() == [1 + 3 / 4, 1 + 15 / 16]


@pytest.mark.parametrize("mask_value", [0.0, 1.0])
def test_losses_are_finite_for_constant_mask(mask_value):
    subject_mask = torch.full((1, 1, 32, 32), mask_value)
    velocity = torch.ones(1, 16, 4, 4, requires_grad=True)
    # The reference's map is a ramp, and the generated image's map is constant.
    maps = torch.tensor([[0.0, 1, 2, 4], [3, 3, 3, 3]]).reshape(1, 1, 2, 2, 2).requires_grad_()
    flow_loss = compute_flow_loss(velocity, torch.zeros(()), subject_mask)
    alignment_loss = compute_alignment_loss(maps, subject_mask)
    assert flow_loss.item() == 1
    assert alignment_loss.item() == pytest.approx((1 - mask_value) * (1 / 16 + 1 / 4 + 1) / 4)
    for gradient in torch.autograd.grad(flow_loss + alignment_loss, [velocity, maps]):
        assert gradient.isfinite().all()
