"""Train the head that tells print from three-dimensional structure in DINOv2 patch features, and write its weights.

python -m detector_training.train_print_classifier ASSET_DIRECTORY OUTPUT.safetensors      (from scripts/)
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from critic_core.imaging.geometry import Box
from critic_core.model_store import ModelStore
from critic_core.models.print_classifier import create_print_classifier
from critic_core.registration.features import extract_region_features

from .assets import Assets, premultiply_alpha
from .graphics import draw_emblem
from .layers import HEIGHT, WIDTH, Array, PrintPair, sample_color, sample_noise, sample_print_color
from .text import draw_line, draw_text_block, sample_key

PATCH_COLUMNS = 24
SIDE = PATCH_COLUMNS * 14


def place_layer(rng: Generator, layer: Array, scale: float, center: np.ndarray, max_angle: float) -> Array:
    """Return `layer` scaled, randomly rotated and centered at `center` on a transparent canvas."""
    layer = cv2.resize(layer, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    middle = layer.shape[1] / 2, layer.shape[0] / 2
    matrix = cv2.getRotationMatrix2D(middle, rng.uniform(-max_angle, max_angle), 1)
    matrix[:, 2] += center - middle
    return cv2.warpAffine(layer, matrix, (SIDE, SIDE))


def sample_photo(assets: Assets, rng: Generator) -> Array:
    photo = Image.open(assets.sample_file(rng, "photos/*")).convert("RGB")
    side = min(photo.size) * rng.uniform(0.35, 1)
    x, y = rng.uniform(0, np.subtract(photo.size, side))
    pixels = np.asarray(photo.resize((SIDE, SIDE), box=(x, y, x + side, y + side)), np.float32) / 255
    return np.ascontiguousarray(np.rot90(pixels, rng.choice([0, 0, 1, 2, 3])))


def draw_material(assets: Assets, rng: Generator, color: Array) -> Array:
    """Return a surface with shading, creases, seams, fasteners and highlights."""
    relief = np.abs(sample_noise(rng, (SIDE, SIDE), rng.uniform(50, 160))) * rng.uniform(0, 25) * (rng.random() < 0.6)
    surface = np.tile(color, (SIDE, SIDE, 1))
    for _ in range(rng.integers(7)):
        start, end = rng.integers(-40, SIDE + 40, (2, 2)).tolist()
        if rng.random() < 0.3:
            end = (start + rng.integers(-25, 25, 2) * rng.integers(2)).tolist()
        part = np.zeros((SIDE, SIDE), np.float32)
        cv2.line(part, start, end, 1, int(rng.integers(2, 14)))
        relief += (
            cv2.GaussianBlur(part, (0, 0), 1.5) * rng.uniform(-4, 4)
            + part * sample_noise(rng, part.shape, 3) * rng.random() * 0.4
        )
        surface += (sample_color(rng) - surface) * part[..., None] * rng.random()
    y_slope, x_slope = np.gradient(relief)
    shading = np.tanh(x_slope * rng.uniform(-1, 1) + y_slope * rng.uniform(-1, 1))[..., None]
    surface = surface * (1 + 0.7 * shading) + np.clip(shading - 0.4, 0, 1) * rng.random()
    return surface + (sample_photo(assets, rng) - 0.5) * rng.random() ** 3 * 0.7


def draw_print(assets: Assets, rng: Generator, color: Array) -> Array:
    """Return a premultiplied RGBA layer with text or an emblem."""
    pair, kind = PrintPair(1, color), rng.random()
    if kind < 0.3:
        draw_text_block(pair, assets, rng, "none")
    elif kind < 0.42:
        draw_line(pair, assets, rng, HEIGHT / 2, rng.uniform(30, 60), edit="none", length=int(rng.integers(1, 4)))
    else:
        print_color = sample_print_color(rng, color)
        style = sample_key(rng, {"icon": 0.4, "emoji": 0.3, "line art": 0.15, "badge": 0.15})
        return draw_emblem(
            assets, rng, (WIDTH / 2, HEIGHT / 2), 90, (print_color, sample_print_color(rng, print_color)), style
        )
    return pair.reference


def draw_sample(assets: Assets, rng: Generator) -> tuple[Array, Array]:
    """Return an image of printed objects, and the coverage of its print."""
    image = (
        sample_photo(assets, rng) if rng.random() < 0.5 else np.full((SIDE, SIDE, 3), rng.uniform(0.7, 1), np.float32)
    )
    surface_mask = np.zeros((SIDE, SIDE), np.float32)
    for _ in range(rng.integers(1, 3)):
        shape = premultiply_alpha(Image.open(assets.sample_file(rng, "objects/*")))
        shape = place_layer(rng, shape, SIDE / len(shape) * rng.uniform(0.8, 1.6), rng.uniform(0.3, 0.7, 2) * SIDE, 20)
        material_weight = np.clip(rng.uniform(0, 1.4), 0.1, 1)
        material = draw_material(assets, rng, sample_color(rng)) * shape[..., 3:]
        image = image * (1 - shape[..., 3:]) + shape[..., :3] * (1 - material_weight) + material * material_weight
        surface_mask = np.maximum(surface_mask, shape[..., 3])
    coverage = np.zeros((SIDE, SIDE), np.float32)
    for _ in range(rng.integers(7)):
        center = rng.uniform(0.15, 0.85, 2) * SIDE
        color = image[int(center[1]), int(center[0])].clip(0, 1).astype(np.float32)
        layer = place_layer(rng, draw_print(assets, rng, color), np.exp(rng.uniform(-1.7, 0.3)), center, 25)
        layer *= surface_mask[..., None] * rng.uniform(0.75, 1)
        image, coverage = image * (1 - layer[..., 3:]) + layer[..., :3], np.maximum(coverage, layer[..., 3])
    image = image * np.exp(0.15 * sample_noise(rng, image.shape, 120))[..., None] + rng.normal(
        0, 0.012 * rng.random(), image.shape
    )
    return cv2.GaussianBlur(image.clip(0, 1).astype(np.float32), (0, 0), rng.uniform(0.2, 0.8)), coverage


def extract_examples(assets: Assets, rng: Generator, image_count: int) -> tuple[Tensor, Tensor]:
    """Return the features and labels of the patches that are clearly print or clearly not."""
    models, features, labels = ModelStore(), [], []
    for _ in range(image_count):
        image, coverage = draw_sample(assets, rng)
        vectors = extract_region_features(models, image, Box.from_image(image), PATCH_COLUMNS**2).vectors
        near, far = (
            cv2.resize(
                cv2.dilate(coverage, np.ones((size, size), np.uint8)),
                (PATCH_COLUMNS,) * 2,
                interpolation=cv2.INTER_AREA,
            ).ravel()
            for size in (5, 15)
        )
        is_labelled = (near > 0.35) | (far < 0.02)
        features.append(torch.from_numpy(vectors[is_labelled]))
        labels.append(torch.from_numpy(near[is_labelled] > 0.35))
    return torch.cat(features), torch.cat(labels).float()


def train_classifier(features: Tensor, labels: Tensor, step_count: int = 1500) -> torch.nn.Module:
    classifier = create_print_classifier()
    optimizer = torch.optim.AdamW(classifier.parameters(), 1e-2, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        indices = torch.randint(len(labels), (512,))
        logits = classifier(F.dropout(features[indices], 0.2))[:, 0]
        F.binary_cross_entropy_with_logits(logits, labels[indices], pos_weight=torch.tensor(2.0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    examples = extract_examples(Assets(arguments.assets), np.random.default_rng(arguments.seed), arguments.images)
    save_file(train_classifier(*examples).state_dict(), arguments.output)
