import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from critic_core.kontext.lora import CriticLoRA, Factors, ModelShape

WIDTH = 8
RANK = 3


@pytest.fixture
def lora():
    generator = torch.Generator().manual_seed(0)
    return CriticLoRA(
        {
            target: Factors(
                torch.randn(RANK, WIDTH, generator=generator), torch.randn(WIDTH, RANK, generator=generator)
            )
            for target in ModelShape(WIDTH, 1, 0).lora_targets
        }
    )


@pytest.fixture
def model():
    # As in a single block of ComfyUI, q, k and v are followed by columns that the LoRA must not change.
    return nn.ModuleDict({"qkv": nn.Linear(WIDTH, 5 * WIDTH), "proj": nn.Linear(WIDTH, WIDTH)}).requires_grad_(False)


def get_layer_name(target):
    return "proj" if target.role == "proj" else "qkv"


@pytest.mark.parametrize("is_compiling", [False, True])
def test_fused_lora_equals_separate_updates_for_batch(lora, model, monkeypatch, is_compiling):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    x = torch.randn(2, 7, WIDTH)
    q, k, v, proj = (up @ down for down, up in lora.factors.values())
    expected_qkv = model["qkv"](x) + x @ torch.cat([q, k, v, torch.zeros(2 * WIDTH, WIDTH)]).T
    expected_proj = model["proj"](x) + model["proj"](x) @ proj.T
    with lora.fuse(get_layer_name).patch_model(model):
        torch.testing.assert_close(model["qkv"](x), expected_qkv)
        torch.testing.assert_close(model["proj"](x), expected_proj)


def test_fused_lora_adds_two_operators_to_qkv_layer(lora, model):
    operators = []

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
                operators.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    x = torch.randn(1, 7, WIDTH)
    with lora.fuse(get_layer_name).patch_model(model), OperatorRecorder():
        model["qkv"](x)
    assert operators == ["addmm", "mm", "baddbmm_"]
