"""The LoRA has its full effect on every format in which users have Kontext.

The expected effect comes from the stock loader and sampler, on a float32 file of the same rounded weights with the LoRA
merged in.
"""

import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.device import DEVICE
from support.models import files, graphs, layouts
from support.models.samples import make_noise_image
from support.models.tensors import TOLERANCE, get_relative_error, make_activation

pytestmark = pytest.mark.comfy

# A trained LoRA is small relative to its base, so merging it into fp8 would lose much of it.
STRENGTH = 0.05
MAX_ERROR = 0.01
FP8 = torch.float8_e4m3fn
# Both backends use the same guards. cudagraphs needs no C++ build, but conflicts with ComfyUI's CUDA allocator.
COMPILE_BACKEND = os.environ.get("COMPILE_BACKEND", "cudagraphs" if DEVICE == "cpu" else "inductor")


def sample_one_step(comfy, add_model):
    graph = comfy.graph()
    extras = {
        "pooled_output": make_activation("pooled", (1, 768)),
        "reference_latents": [make_activation("ref", (1, 16, 4, 6))],
        # 1000 times this is exact in bfloat16. Random weights amplify the rounding of the default, 3.5.
        "guidance": 4.0,
    }
    conditioning = [[make_activation("text", (1, 8, 4096)), extras]]
    inputs = map(graph.value, (conditioning, {"samples": torch.zeros(1, 16, 4, 6)}, torch.tensor([1.0, 0.0])))
    latent = graphs.add_stock_sampler(graph, add_model(graph), *inputs, graph.node("RandomNoise", noise_seed=0))
    return graph.run(latent=latent).latent["samples"]


def measure_difference(comfy, add_plain_model, add_adapted_model):
    """Run both on one server, as when a user adds the LoRA to a graph that has just run."""
    plain = sample_one_step(comfy, add_plain_model)
    return sample_one_step(comfy, add_adapted_model) - plain


def measure_lora_effect(comfy, add_model, strength=STRENGTH):
    return measure_difference(
        comfy, add_model, lambda graph: graphs.add_lora_loader(graph, add_model(graph), strength=strength)
    )


def measure_merged_effect(comfy, directory, weights, strength=STRENGTH):
    lora = load_file(files.get_lora_path("narrow"))
    loaders = []
    for scale in (0, strength):
        path = directory / f"{directory.name}-merged-{scale}.safetensors"
        save_file(layouts.convert_to_single_file(layouts.merge_lora(weights, lora, scale)), path)
        loaders.append(partial(graphs.add_kontext_loader, path=path))
    return measure_difference(comfy, *loaders)


def add_loader_with_compute_dtype(graph, path, compute_dtype="fp32", **options):
    """`--fp32-unet` does not apply to fp8 models, which a GPU computes in bfloat16."""
    return graph.node("ModelComputeDtype", model=graphs.add_kontext_loader(graph, path, **options), dtype=compute_dtype)


def add_compile_node(graph, model):
    return graph.node("TorchCompileModel", model=model, backend=COMPILE_BACKEND)


def add_compiled_loader(graph):
    return add_compile_node(graph, graphs.add_kontext_loader(graph))


@pytest.fixture(scope="module")
def expected_effect(comfy, tmp_path_factory):
    return measure_merged_effect(comfy, tmp_path_factory.mktemp("unrounded"), files.load_transformer_weights("narrow"))


def test_lora_effect_on_bf16(comfy, expected_effect):
    assert get_relative_error(measure_lora_effect(comfy, graphs.add_kontext_loader), expected_effect) < MAX_ERROR


@pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.skipif(DEVICE == "cpu", reason="Requires a GPU."))]
)
def test_lora_effect_with_offloading(comfy, expected_effect, dynamic):
    def add_model(graph):
        return graph.node("LowVRAM", model=graphs.add_kontext_loader(graph), dynamic=graph.value(dynamic))

    assert get_relative_error(measure_lora_effect(comfy, add_model), expected_effect) < MAX_ERROR


@pytest.mark.parametrize(
    ("stored_dtype", "compute_dtype", "strength", "max_error"),
    [
        (FP8, "fp32", STRENGTH, MAX_ERROR),
        (torch.bfloat16, "fp32", STRENGTH, MAX_ERROR),
        # The effect at STRENGTH is below the rounding noise of bfloat16.
        (FP8, "bf16", 1, 0.03),
    ],
)
def test_lora_effect_on_fp8(comfy, tmp_path, stored_dtype, compute_dtype, strength, max_error):
    weights = {key: value.to(FP8).bfloat16() for key, value in files.load_transformer_weights("narrow").items()}
    path = tmp_path / f"{tmp_path.name}.safetensors"
    save_file({key: value.to(stored_dtype) for key, value in layouts.convert_to_single_file(weights).items()}, path)
    add_model = partial(
        add_loader_with_compute_dtype, path=path, compute_dtype=compute_dtype, weight_dtype="fp8_e4m3fn"
    )
    actual = measure_lora_effect(comfy, add_model, strength)
    assert get_relative_error(actual, measure_merged_effect(comfy, tmp_path, weights, strength)) < max_error


def test_lora_effect_on_scaled_fp8(comfy, tmp_path):
    scale = 0.0013
    weights = files.load_transformer_weights("narrow")
    weights |= {
        key: (value.float() / scale).to(FP8).float() * scale for key, value in weights.items() if value.ndim == 2
    }
    tensors = layouts.convert_to_single_file(weights)
    for key in [key for key, value in tensors.items() if value.ndim == 2]:
        tensors |= {key: (tensors[key] / scale).to(FP8), key.replace(".weight", ".scale_weight"): torch.tensor(scale)}
    save_file(tensors | {"scaled_fp8": torch.zeros(2, dtype=FP8)}, path := tmp_path / "scaled.safetensors")
    actual = measure_lora_effect(comfy, partial(add_loader_with_compute_dtype, path=path))
    assert get_relative_error(actual, measure_merged_effect(comfy, tmp_path, weights)) < MAX_ERROR


@pytest.mark.parametrize("quantization_name", ["Q8_0", "Q4_0"])
def test_lora_effect_on_gguf(comfy, tmp_path, quantization_name):
    import gguf

    def is_quantized(key, value):
        return "blocks" in key and value.ndim == 2

    quantization = gguf.GGMLQuantizationType[quantization_name]
    weights = files.load_transformer_weights("narrow")
    writer = gguf.GGUFWriter(path := tmp_path / "kontext.gguf", "flux")
    for key, value in layouts.convert_to_single_file(weights).items():
        if is_quantized(key, value):
            writer.add_tensor(key, gguf.quantize(value.float().numpy(), quantization), raw_dtype=quantization)
        else:
            writer.add_tensor(key, value.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weights |= {
        key: torch.from_numpy(gguf.dequantize(gguf.quantize(value.float().numpy(), quantization), quantization))
        for key, value in weights.items()
        if is_quantized(key, value)
    }
    actual = measure_lora_effect(comfy, lambda graph: graph.node("GGUFLoader", path=str(path)))
    assert get_relative_error(actual, measure_merged_effect(comfy, tmp_path, weights)) < MAX_ERROR


def test_lora_effect_before_and_after_compile_node(comfy, expected_effect):
    def add_lora_then_compile(graph):
        model = graphs.add_lora_loader(graph, graphs.add_kontext_loader(graph), strength=STRENGTH)
        return add_compile_node(graph, model)

    assert get_relative_error(measure_lora_effect(comfy, add_compiled_loader), expected_effect) < MAX_ERROR
    actual = measure_difference(comfy, add_compiled_loader, add_lora_then_compile)
    assert get_relative_error(actual, expected_effect) < MAX_ERROR
    graph = comfy.graph()
    assert graph.run(count=graph.node("CompiledGraphs", after=graph.value(0))).count >= 2


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_compiled_critic_correct_does_not_reuse_plain_graph(comfy, mode):
    sample_one_step(comfy, add_compiled_loader)
    graph = comfy.graph()
    models = graphs.add_loaders(graph)
    crops = graphs.add_whole_crops(graph, make_noise_image(1), make_noise_image(2), box=(2, 2, 9, 9))
    add_correct = partial(
        graphs.add_critic_correct, graph, models, graphs.add_detail_encode(graph, models, crops), mode=mode, steps=5
    )
    result = graph.run(eager=add_correct(), compiled=add_correct(model=add_compile_node(graph, models.model)))
    assert get_relative_error(result.compiled[0][0].pixels, result.eager[0][0].pixels) < TOLERANCE
