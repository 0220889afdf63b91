"""Time the authors' recipe, exact mode and fast mode side by side on random weights, and count FLOPs at full size.

    python benchmarks/speed.py --quick    a quarter of the width and of the tokens, in float32 on the CPU
    python benchmarks/speed.py            the full size in bfloat16, on a CUDA GPU with 60 GB

The finding is a line of text that covers a tenth of the crop. The last output line is JSON.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from flops import KontextSize, count_kontext_passes, create_encoded_crop, create_lora, create_transformer
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from critic_core import defaults
from critic_core.imaging.geometry import Box, Size
from critic_core.kontext.corrector import MODES, EncodedCrop, Mode, SamplingConfig
from critic_core.kontext.diffusers_backend.backend import DiffusersBackend
from critic_core.kontext.diffusers_backend.transformer import fuse_qkv, get_layer_name
from critic_core.kontext.lora import CriticLoRA, Factors
from critic_core.kontext.tokens import make_position_ids, pack_latent
from critic_core.regions import CropPair, Finding

# Attention costs tokens / (6 * width) of the linear layers, so dividing both by four preserves the ratio.
QUICK_SIZE = KontextSize(head_count=6, double_blocks=1, single_blocks=2, text_length=128, lora_rank=32)
QUICK_RESOLUTION = 512
# The fewest steps at which fast mode runs every kind of pass, and repeats a sparse one.
WARMUP_STEPS = 6

# Receives the number of steps, and returns the packed latent.
SampleFunction = Callable[[int], Tensor]


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are dispatched, except views, which launch no kernel."""

    operator_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operator_count += not (func.is_view or func is torch.ops.aten._unsafe_view.default)
        return func(*args, **kwargs or {})


def make_crop_pair(resolution: int) -> CropPair:
    box = Box(0, 0, 1000, 1000)
    return CropPair((Finding(Box(250, 400, 750, 600), "text", 1, ""),), box, 0, box, Size(resolution, resolution))


def count_teraflops(mode: Mode) -> float:
    costs = count_kontext_passes(make_crop_pair(defaults.RESOLUTION), mode)
    for cost, pass_count in Counter(costs).items():
        print(f"{mode}: {pass_count} {'sparse' if cost.is_sparse else 'full'} passes of {cost.teraflops:.1f} TFLOP")
    return sum(cost.teraflops for cost in costs)


def sample_plain(transformer: Any, lora: CriticLoRA, crop: EncodedCrop, steps: int) -> Tensor:
    """Run the authors' recipe: all tokens at every step of a stock diffusers transformer, with the LoRA unmerged."""

    def add_update(factors: Factors, reads_output: bool, _layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(output if reads_output else inputs[0], factors.down), factors.up)

    request = SamplingConfig(steps=steps).make_request(crop)
    condition = request.condition.to(transformer.device, transformer.dtype)
    condition_tokens = [pack_latent(condition.reference), pack_latent(condition.generated)]
    tokens = pack_latent(request.noise).to(transformer.device)
    sigmas = request.sigmas.to(transformer.device)
    inputs = {
        "encoder_hidden_states": condition.token_embeddings,
        "pooled_projections": condition.pooled_embedding,
        "img_ids": make_position_ids(condition.generated, condition.reference, condition.generated),
        "txt_ids": tokens.new_zeros(condition.token_embeddings.shape[1], 3),
        "guidance": tokens.new_full((1,), request.guidance),
    }
    with ExitStack() as hooks:
        for target, factors in lora.factors.items():
            layer = transformer.get_submodule(get_layer_name(target))
            hooks.enter_context(layer.register_forward_hook(partial(add_update, factors, target.role == "proj")))
        for step in range(steps):
            hidden_states = torch.cat([tokens.to(transformer.dtype), *condition_tokens], 1)
            velocity = transformer(hidden_states, timestep=sigmas[step, None], **inputs).sample
            tokens = tokens + velocity[:, : tokens.shape[1]].float() * (sigmas[step + 1] - sigmas[step])
    return tokens.cpu()


def sample_with_backend(backend: DiffusersBackend, mode: Mode, crop: EncodedCrop, steps: int) -> Tensor:
    return pack_latent(backend.sample_latents([SamplingConfig(steps=steps, mode=mode).make_request(crop)])[0])


def create_backend(stock: Any, size: KontextSize, lora: CriticLoRA, compiled: bool = False) -> DiffusersBackend:
    """Return a backend that is set up as by `load_kontext`, and shares the weights of `stock`."""
    with torch.device("meta"):
        transformer = create_transformer(size)
    transformer.load_state_dict(stock.state_dict(), assign=True)
    fuse_qkv(transformer)
    unused: Any = None
    return DiffusersBackend(transformer, unused, unused, lora=lora, compiled=compiled, cuda_graphs=compiled)


def create_stock_transformer(size: KontextSize, device: str) -> Any:
    torch.set_default_dtype(torch.float32 if device == "cpu" else torch.bfloat16)
    try:
        with torch.device(device):
            return create_transformer(size)
    finally:
        torch.set_default_dtype(torch.float32)


def create_variants(size: KontextSize, resolution: int, device: str, compiled: bool) -> dict[str, SampleFunction]:
    stock = create_stock_transformer(size, device)
    lora = create_lora(stock, size.lora_rank)
    crop = create_encoded_crop(make_crop_pair(resolution), size.text_length)
    backends = {"": create_backend(stock, size, lora)}
    if compiled:
        backends["_compiled"] = create_backend(stock, size, lora, compiled=True)
    variants: dict[str, SampleFunction] = {"plain": partial(sample_plain, stock, lora, crop)}
    for suffix, backend in backends.items():
        variants |= {mode + suffix: partial(sample_with_backend, backend, mode, crop) for mode in MODES}
    return variants


def count_sparse_operators(device: str) -> int:
    """Return the number of operators in one sparse pass at full depth. It is independent of width and resolution."""
    size = KontextSize(head_count=1, text_length=8, lora_rank=4)
    stock = create_stock_transformer(size, device)
    backend = create_backend(stock, size, create_lora(stock, size.lora_rank))
    counter = OperatorCounter()
    totals = []
    backend.transformer.register_forward_hook(lambda *_: totals.append(counter.operator_count))
    with counter:
        sample_with_backend(backend, "fast", create_encoded_crop(make_crop_pair(128), size.text_length), WARMUP_STEPS)
    # The first pass is a full one, and the next two are sparse.
    return totals[2] - totals[1]


def time_variants(
    variants: Mapping[str, SampleFunction], round_count: int, clock: Callable[[], float]
) -> dict[str, float]:
    """Return the median seconds of each variant. The order alternates between rounds, to cancel drift."""
    expected = variants["plain"](1)
    for name, sample in variants.items():
        start = clock()
        if name.startswith("exact"):
            print(f"{name}: relative error {(sample(1) - expected).norm() / expected.norm():.1e} after one step")
        elif name.startswith("fast"):
            sample(WARMUP_STEPS)
        print(f"{name}: warmed up in {clock() - start:.1f} s", flush=True)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for round_index in range(round_count):
        for name in reversed(list(variants)) if round_index % 2 else variants:
            start = clock()
            variants[name](defaults.STEPS)
            seconds[name].append(clock() - start)
            print(f"{name}: {seconds[name][-1]:.2f} s", flush=True)
    return {name: statistics.median(values) for name, values in seconds.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs of each variant (default %(default)s)")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile with CUDA graphs")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, on a machine with other load")
    arguments = parser.parse_args()
    if not arguments.quick and not torch.cuda.is_available():
        parser.error("the full size requires a CUDA GPU; use --quick")
    torch.manual_seed(0)
    results = {"fast_flop_ratio": count_teraflops("exact") / count_teraflops("fast")}
    setup = (QUICK_SIZE, QUICK_RESOLUTION, "cpu") if arguments.quick else (KontextSize(), defaults.RESOLUTION, "cuda")
    results["sparse_operators"] = count_sparse_operators(setup[-1])
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds = time_variants(create_variants(*setup, arguments.compile), arguments.rounds, clock)
    results |= {f"{name}_speedup": seconds["plain"] / value for name, value in seconds.items() if name != "plain"}
    results |= {f"{name}_seconds": value for name, value in seconds.items()}
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))


if __name__ == "__main__":
    main()
