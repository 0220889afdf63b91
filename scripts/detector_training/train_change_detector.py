"""Train the change detector from a seed, and write its weights.

python -m detector_training.train_change_detector ASSET_DIRECTORY OUTPUT.safetensors      (from scripts/)
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from critic_core.models.change_detector import ChangeDetector
from critic_core.utils.devices import has_native_bfloat16, select_device

from .assets import Assets
from .samples import SampleGenerator

BATCH_SIZE = 24
# Rendering a sample costs more than training on it, so samples are kept and replayed with flips.
STEPS_PER_CHUNK = 3
INITIAL_CHUNK_COUNT = 60
MAX_BUFFER_SIZE = 20_000
LABEL_STRIDE = 4


def sample_batch(buffer: list[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Return the reference, the generated image and the labels, randomly flipped and with permuted channels."""
    batch = torch.stack([buffer[index] for index in rng.integers(len(buffer), size=BATCH_SIZE)]) / 255
    reference, generated, labels = batch.flip([axis for axis in (2, 3) if rng.random() < 0.3]).split([3, 3, 2], 1)
    channels = rng.permutation(3).tolist() if rng.random() < 0.3 else [0, 1, 2]
    return [reference[:, channels], generated[:, channels], labels]


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of the defect and occlusion maps. Ambiguous labels are ignored."""
    labels = F.avg_pool2d(labels, LABEL_STRIDE)
    logits = F.adaptive_avg_pool2d(logits, (labels.shape[2], labels.shape[3]))
    is_positive, is_negative = labels > 0.75, labels < 0.15
    weights = is_positive * labels.new_tensor([6.0, 1.0]).view(1, 2, 1, 1)
    weights += is_negative * labels.new_tensor([2.0, 1.0]).view(1, 2, 1, 1)
    pixel_loss = F.binary_cross_entropy_with_logits(logits, is_positive.float(), weights)
    # The detector uses the highest local mean, so each crop's worst false alarm and best hit count too.
    local_means = F.avg_pool2d(logits[:, :1], 3, 1, 1, count_include_pad=False)
    false_alarms = local_means.masked_fill(F.max_pool2d(labels[:, :1], 5, 1, 2) > 0.15, -20).amax((1, 2, 3))
    hits = local_means.masked_fill(~is_positive[:, :1], -20).amax((1, 2, 3))
    has_defect = is_positive[:, 0].sum((1, 2)) > 3
    return 2 * pixel_loss + 0.15 * (F.softplus(false_alarms) + F.softplus(-hits) * has_defect).mean()


def train_model(arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed)
    rng, device = np.random.default_rng(arguments.seed), select_device(arguments.device)
    generator = SampleGenerator(Assets(arguments.assets), rng, device)
    model = ChangeDetector()
    if arguments.initial_weights:
        model.load_state_dict(load_file(arguments.initial_weights))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 50, 1.5 * (1 - step / arguments.steps))
    )
    buffer = [sample for _ in range(INITIAL_CHUNK_COUNT) for sample in generator.generate_chunk()]
    losses = []
    for step in range(1, arguments.steps + 1):
        if step % STEPS_PER_CHUNK == 0:
            buffer = [*buffer, *generator.generate_chunk()][-MAX_BUFFER_SIZE:]
        reference, generated, labels = sample_batch(buffer, rng)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device)):
            logits = model(reference, generated)
        loss = compute_loss(logits.float(), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == arguments.steps:
            print(f"step {step}: loss {np.mean(losses[-100:]):.4f}", flush=True)
            weights = {name: value.half() if value.ndim > 1 else value for name, value in model.state_dict().items()}
            save_file({name: value.contiguous() for name, value in weights.items()}, arguments.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--initial-weights", type=Path, help="weights to fine-tune; by default training starts anew")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--learning-rate", type=float, default=1.5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    train_model(parser.parse_args())
