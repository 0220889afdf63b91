"""The training loop.

A sample's global index (step * batch + offset) determines its dataset entry, noise and timestep, so results do not
depend on the number of processes or on interruptions.
"""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from numpy.typing import NDArray
from torch import nn
from tqdm import tqdm

from .. import images
from ..datasets.triplets import Triplet
from ..errors import CriticError
from ..imaging.geometry import Size
from ..kontext.corrector import SamplingConfig
from ..utils.devices import select_device, select_dtype
from .checkpoint import VALIDATION_DIRECTORY, TrainingState, check_output_directory
from .config import TrainingConfig
from .objective import Objective, TrainableModel

MAX_GRADIENT_NORM = 1.0


def create_accelerator(config: TrainingConfig, output_directory: Path, input_paths: Sequence[Path] = ()) -> Accelerator:
    """Validate the run and create its accelerator. Call this before loading the models, which need its device."""
    check_output_directory(output_directory, input_paths)
    device = select_device(None)
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=config.mixed_precision or ("bf16" if select_dtype(device) == torch.bfloat16 else "no"),
        log_with="tensorboard",
        project_dir=str(output_directory),
        # Processes can run different numbers of forward passes in a step, so a forward pass must not communicate.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    if config.batch % accelerator.num_processes:
        raise CriticError(f"batch={config.batch} is not divisible by the {accelerator.num_processes} processes.")
    return accelerator


def train_model(
    accelerator: Accelerator,
    model: TrainableModel,
    dataset: Sequence[Triplet],
    output_directory: Path,
    config: TrainingConfig,
    validation_samples: Sequence[Triplet] = (),
) -> None:
    """Train up to `config.steps`, resuming from the state in `output_directory` if there is one."""
    objective = Objective(model.backend)
    if config.gradient_checkpointing:
        objective.transformer.enable_gradient_checkpointing()
    parameters = objective.get_trainable_parameters()
    optimizer = torch.optim.AdamW(parameters.values(), weight_decay=1e-4, fused=True)
    state = TrainingState(output_directory, _get_run_identity(config, dataset, objective), parameters, optimizer)
    first_step = state.restore_step()
    distributed_objective = accelerator.prepare(objective)
    # purge_step discards the events that an interrupted run logged after its last checkpoint.
    accelerator.init_trackers("logs", init_kwargs={"tensorboard": {"purge_step": first_step + 1}})

    steps = range(first_step, config.steps)
    index_batches = [
        range(step * config.batch + accelerator.process_index, (step + 1) * config.batch, accelerator.num_processes)
        for step in steps
    ]
    loader = _prefetch_batches(dataset, index_batches, config.seed)
    disable_progress = None if accelerator.is_main_process else True
    progress = tqdm(loader, "Training", config.steps, initial=first_step, disable=disable_progress)
    for step, global_indices, triplets in zip(steps, index_batches, progress, strict=True):
        losses = _accumulate_gradients(accelerator, distributed_objective, triplets, global_indices, config)
        gradient_norm = nn.utils.clip_grad_norm_(parameters.values(), MAX_GRADIENT_NORM)
        if not gradient_norm.isfinite():
            raise CriticError(f"The gradient at step {step + 1} is not finite. Resume with a lower learning rate.")
        optimizer.param_groups[0]["lr"] = learning_rate = config.get_learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log(losses | {"gradient_norm": gradient_norm.item(), "learning_rate": learning_rate}, step + 1)
        progress.set_postfix(losses, refresh=False)
        if (step + 1) % config.save_every == 0 or step + 1 == config.steps:
            if accelerator.is_main_process:
                state.save_step(step + 1)
                _export_weights(model, output_directory)
                _write_validation_images(accelerator, model, validation_samples, config, output_directory, step + 1)
            accelerator.wait_for_everyone()
    if not steps and accelerator.is_main_process:
        # The previous run may have been killed between saving the state and exporting the weights.
        _export_weights(model, output_directory)
    accelerator.end_training()


def _get_run_identity(config: TrainingConfig, dataset: Sequence[Triplet], objective: Objective) -> dict[str, object]:
    """Return the values that must not change on resume. Stored runs contain these exact keys and strings."""
    width, height = Size.from_image(dataset[0].target)
    return {
        "batch": config.batch,
        "seed": config.seed,
        "alignment_weight": config.alignment_weight,
        "the data": f"{len(dataset)} samples, the first at {width}x{height}",
        "the digest of the base model and vision tower": objective.compute_frozen_digest(),
    }


def _prefetch_batches(dataset: Sequence[Triplet], index_batches: Sequence[range], seed: int) -> Iterator[list[Triplet]]:
    """Yield each batch while reading the next. This uses a thread, because libvips deadlocks in a forked process."""

    def read_sample(global_index: int) -> Triplet:
        epoch, offset = divmod(global_index, len(dataset))
        return dataset[int(_get_permutation(len(dataset), seed, epoch)[offset])]

    with ThreadPoolExecutor(1) as executor:
        submitted = ([executor.submit(read_sample, index) for index in batch] for batch in [*index_batches, ()])
        for futures, _ in itertools.pairwise(submitted):
            yield [future.result() for future in futures]


@functools.lru_cache(1)
def _get_permutation(sample_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(sample_count)


def _accumulate_gradients(
    accelerator: Accelerator,
    objective: nn.Module,
    triplets: Sequence[Triplet],
    global_indices: range,
    config: TrainingConfig,
) -> dict[str, float]:
    """Accumulate the gradient of the whole batch in the parameters, and return the mean losses by log name."""
    seeds = [int(np.random.SeedSequence([config.seed, index]).generate_state(1)[0]) for index in global_indices]
    micro_batches = _split_micro_batches(triplets, config.micro_batch)
    totals = torch.zeros(2, device=accelerator.device)
    for indices in micro_batches:
        with nullcontext() if indices is micro_batches[-1] else accelerator.no_sync(objective):
            losses = objective([triplets[index] for index in indices], [seeds[index] for index in indices])
            flow_loss, alignment_loss = (loss.sum() / len(triplets) for loss in losses)
            accelerator.backward(flow_loss + config.alignment_weight * alignment_loss)
        totals += torch.stack([flow_loss, alignment_loss]).detach()
    means: Any = accelerator.reduce(totals, "mean")
    return dict(zip(("loss/flow", "loss/alignment"), means.tolist(), strict=True))


def _split_micro_batches(triplets: Sequence[Triplet], max_size: int) -> list[tuple[int, ...]]:
    """Group the indices of `triplets` by image shape, with at most `max_size` in a group."""
    indices_by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, triplet in enumerate(triplets):
        indices_by_shape.setdefault(triplet.target.shape, []).append(index)
    return [group for indices in indices_by_shape.values() for group in itertools.batched(indices, max_size)]


def _export_weights(model: TrainableModel, output_directory: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".saving") as temporary_directory:
        model.save_weights(Path(temporary_directory))
        for path in Path(temporary_directory).iterdir():
            path.replace(output_directory / path.name)


def _write_validation_images(
    accelerator: Accelerator,
    model: TrainableModel,
    triplets: Sequence[Triplet],
    config: TrainingConfig,
    output_directory: Path,
    step: int,
) -> None:
    tracker: Any = accelerator.get_tracker("tensorboard")
    for index, triplet in enumerate(triplets):
        with accelerator.autocast():
            corrected = triplet.correct_degraded(model.backend, SamplingConfig(steps=config.validation_steps))
        sheet = np.hstack([triplet.reference, triplet.degraded, corrected, triplet.target])
        images.write(output_directory / VALIDATION_DIRECTORY / f"{step:06d}-{index}.png", sheet)
        tracker.log_images({f"validation/{index}": sheet[None]}, step, dataformats="NHWC")
