"""The paper's curation models: Kontext generates scenes, SAM 2 segments them, and Flux Fill degrades them."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from ...errors import ModelError
from ...imaging.alpha import flatten_alpha
from ...imaging.conversion import to_pil
from ...imaging.geometry import Box, Size
from ...imaging.types import ImageArray, Mask
from ...utils.devices import select_dtype
from ..triplets import letterbox_reference

# (reference, prompt, size, seed) -> scene
SceneGenerator = Callable[[ImageArray, str, Size, int], ImageArray]
# (image, box) -> mask
Segmenter = Callable[[ImageArray, Box], Mask]
# (image, mask, prompt, seed) -> image
Inpainter = Callable[[ImageArray, Mask, str, int], ImageArray]


def load_scene_generator(name: str, steps: int, device: torch.device) -> SceneGenerator:
    from diffusers import FluxKontextPipeline

    run_pipeline = _load_pipeline(FluxKontextPipeline, name, steps, device)

    def generate_scene(reference: ImageArray, prompt: str, size: Size, seed: int) -> ImageArray:
        # By default the pipeline resizes both the reference and the output to one megapixel.
        options = {"max_area": size.width * size.height, "_auto_resize": False}
        return run_pipeline(letterbox_reference(reference, size), prompt, seed, **options)

    return generate_scene


def load_inpainter(name: str, steps: int, device: torch.device) -> Inpainter:
    from diffusers import FluxFillPipeline

    run_pipeline = _load_pipeline(FluxFillPipeline, name, steps, device)
    return lambda image, mask, prompt, seed: run_pipeline(image, prompt, seed, mask_image=to_pil(mask))


def load_segmenter(name: str, device: torch.device) -> Segmenter:
    from transformers import Sam2Model, Sam2Processor

    with _convert_load_error(name, "SAM 2"):
        processor: Any = Sam2Processor.from_pretrained(name)
        model: Any = Sam2Model.from_pretrained(name)
    model.to(device)

    @torch.no_grad()
    def segment_box(image: ImageArray, box: Box) -> Mask:
        boxes = [[list(map(int, box))]]
        inputs = processor(images=to_pil(flatten_alpha(image)), input_boxes=boxes, return_tensors="pt")
        # The dtype applies to floating point inputs only. MPS has no float64.
        masks = model(**inputs.to(device=device, dtype=torch.float32), multimask_output=False).pred_masks.cpu()
        return processor.post_process_masks(masks, inputs["original_sizes"].cpu())[0][0, 0].float().numpy()

    return segment_box


def _load_pipeline(pipeline_class: Any, name: str, steps: int, device: torch.device) -> Callable[..., ImageArray]:
    with _convert_load_error(name, pipeline_class.__name__):
        pipeline = pipeline_class.from_pretrained(name, dtype=select_dtype(device))
    pipeline.set_progress_bar_config(disable=True)
    if device.type != "cpu":
        # Two Flux pipelines and a VLM do not fit on one GPU together.
        pipeline.enable_model_cpu_offload(device=device)

    def run_pipeline(image: ImageArray, prompt: str, seed: int, **options: Any) -> ImageArray:
        options |= Size.from_image(image)._asdict()
        options |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
        return pipeline(image=to_pil(image), prompt=prompt, output_type="np", **options).images[0].astype(np.float32)

    return run_pipeline


@contextmanager
def _convert_load_error(name: str, model_type: str) -> Generator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        message = f"Cannot load {name} as {model_type}. A gated model needs `hf auth login`. ({error})"
        raise ModelError(message) from error
