"""Measure seconds and peak memory for one crop in ComfyUI, with a full-size fp8 Kontext, LoRA, detail encoder and VAE.

    TEST_DEVICE=cuda PYTHONPATH=tests python benchmarks/full_size.py --vram 12    with 12 GB of the GPU left free
    PYTHONPATH=tests python benchmarks/full_size.py --resolution 64 --steps 1     on a CPU

Other options are passed to ComfyUI. The weights are stand-ins, in 13 GB of temporary files, and the text encoders are
small. RAM is the server's resident memory without mapped files. Linux only.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from support.comfyui import server
from support.comfyui.graph import Graph, Node
from support.device import DEVICE
from support.models import files, full_size, graphs
from support.models.samples import make_noise_image

from critic_core import defaults

# The inputs of CriticCorrect for each timed run.
VARIANTS = {
    "exact": {"mode": "exact"},
    "fast": {"mode": "fast"},
}


def get_free_vram() -> int:
    return 0 if DEVICE == "cpu" else torch.cuda.mem_get_info()[0]


@contextmanager
def record_memory(process: psutil.Process) -> Generator[list[tuple[int, int]]]:
    """Yield a list that receives (RAM of `process`, free VRAM) every 20 ms."""
    samples = []
    stop_event = threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(0.02):
            memory: Any = process.memory_info()
            samples.append((memory.rss - memory.shared, get_free_vram()))

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()


def add_correction(graph: Graph, weights_directory: Path, resolution: int, **options: Any) -> Node:
    base = graphs.add_kontext_loader(graph, full_size.get_fp8_kontext_path(weights_directory))
    lora_path = full_size.get_lora_path(weights_directory)
    encoder_path = files.get_detail_encoder_path()
    model = graphs.add_lora_loader(graph, base, lora_path, encoder_path)
    vae = graphs.add_vae_loader(graph)
    images = (make_noise_image(seed, resolution, resolution) for seed in (0, 1))
    # The finding covers a tenth of the crop.
    crops = graphs.add_whole_crops(graph, *images, box=[resolution * percent // 100 for percent in (25, 40, 75, 60)])
    clip = graphs.add_clip_loader(graph)
    encoded = graph.node("DetailEncode", crops=crops, clip=clip, vae=vae, detail_encoder=model[1])
    return graph.node("CriticCorrect", encoded=encoded, model=model, vae=vae, **options)


def run_benchmark(directory: Path, arguments: argparse.Namespace, server_flags: list[str]) -> None:
    reserved_bytes = get_free_vram() - int(arguments.vram * 1e9) if arguments.vram else 0
    # While this tensor exists, the server sees the free memory of a smaller GPU.
    _reservation = torch.empty(reserved_bytes, dtype=torch.uint8, device=DEVICE)
    initial_vram = get_free_vram()
    runs: dict[str, dict[str, Any]] = {"loading and one step": {"steps": 1}}
    runs |= {name: options | {"steps": arguments.steps} for name, options in VARIANTS.items()}
    with server.run_server(directory / "comfy", *server_flags) as comfy:
        for name, options in runs.items():
            graph = comfy.graph()
            patches = add_correction(graph, arguments.weights or directory, arguments.resolution, **options)
            with record_memory(psutil.Process(comfy.process.pid)) as samples:
                start = time.perf_counter()
                graph.run(patches=patches)
                seconds = time.perf_counter() - start
            ram, free_vram = zip(*samples, strict=True)
            peaks = f"{max(ram) / 1e9:.1f} GB of RAM, {(initial_vram - min(free_vram)) / 1e9:.1f} GB of VRAM"
            print(f"{name}: {seconds:.1f} s, {peaks}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vram", type=float, help="GB of VRAM to leave free for ComfyUI")
    parser.add_argument("--resolution", type=int, default=defaults.RESOLUTION)
    parser.add_argument("--steps", type=int, default=defaults.STEPS)
    parser.add_argument("--weights", type=Path, help="an existing directory in which to keep the stand-in weights")
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(Path(directory), *parser.parse_known_args())


if __name__ == "__main__":
    main()
