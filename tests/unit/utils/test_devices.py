"""The device and dtype policy. Hardware is simulated by patching torch's capability queries."""

import math

import pytest
import torch

from critic_core.errors import CriticError
from critic_core.utils.devices import get_free_bytes, select_detector_dtype, select_device, select_dtype


def simulate_accelerator(monkeypatch, device_type, device_count=1):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: device_type and torch.device(device_type))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: device_count)


@pytest.mark.parametrize(("accelerator", "expected"), [(None, "cpu"), ("cuda", "cuda"), ("mps", "mps")])
def test_select_device_prefers_accelerator(monkeypatch, accelerator, expected):
    simulate_accelerator(monkeypatch, accelerator)
    assert select_device() == torch.device(expected)


@pytest.mark.parametrize("name", ["cpu", "cuda", "cuda:1"])
def test_select_device_accepts_available_device(monkeypatch, name):
    simulate_accelerator(monkeypatch, "cuda", 2)
    assert select_device(name) == torch.device(name)


@pytest.mark.parametrize("name", ["cuda:2", "mps", "meta", "gpu"])
def test_select_device_rejects_unavailable_device(monkeypatch, name):
    simulate_accelerator(monkeypatch, "cuda", 2)
    with pytest.raises(CriticError, match=f"'{name}' is not available.*cpu, cuda:0, cuda:1"):
        select_device(name)


@pytest.mark.parametrize(
    ("device_type", "is_recent", "expected_large", "expected_detector"),
    [
        ("cpu", True, torch.bfloat16, torch.bfloat16),
        ("cpu", False, torch.float32, torch.float32),
        ("cuda", True, torch.bfloat16, torch.float32),
        ("cuda", False, torch.float16, torch.float32),
        ("mps", True, torch.bfloat16, torch.float32),
        ("mps", False, torch.float16, torch.float32),
    ],
)
def test_default_dtype_follows_hardware(monkeypatch, device_type, is_recent, expected_large, expected_detector):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_recent})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0) if is_recent else (7, 5))
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: is_recent)
    assert select_dtype(torch.device(device_type)) == expected_large
    assert select_detector_dtype(torch.device(device_type), "auto") == expected_detector


@pytest.mark.parametrize("select", [select_dtype, select_detector_dtype])
@pytest.mark.parametrize("requested", ["float16", torch.float16])
def test_requested_dtype_overrides_default(select, requested):
    assert select(torch.device("cpu"), requested) == torch.float16


@pytest.mark.parametrize("requested", ["fp16", torch.int8])
def test_unknown_dtype_is_rejected(requested):
    with pytest.raises(CriticError, match="auto, float32, bfloat16, float16"):
        select_dtype(torch.device("cpu"), requested)


def test_free_bytes_are_limited_on_accelerators(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5, 10))
    assert [get_free_bytes(torch.device(name)) for name in ("mps", "cuda", "cpu")] == [70, 5, math.inf]
