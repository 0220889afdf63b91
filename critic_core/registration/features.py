"""DINOv2 patch features, which match a part of the product across changes of lighting and pose."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ..imaging.affine import Affine, compose_transforms, get_box_transform, transform_points
from ..imaging.conversion import to_tensor
from ..imaging.geometry import Box, Size
from ..imaging.resampling import make_pixel_grid, remap_antialiased
from ..imaging.types import ImageArray
from ..model_store import ModelStore
from ..models import loaders
from ..models.dinov2 import PATCH

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
# The last block encodes the object class. This earlier one still separates the parts of an object.
_PART_BLOCK_INDEX = 8
_POSITION_BASIS_RANK = 12


@dataclass(frozen=True, eq=False)
class PatchFeatures:
    # Unit vectors, as (rows, columns, channels).
    grid: NDArray[np.float32]

    @property
    def vectors(self) -> NDArray[np.float32]:
        return self.grid.reshape(-1, self.grid.shape[2])

    def get_centers(self, size: Size) -> NDArray[np.float32]:
        """Return the center of each patch, as (count, 2), in an image of `size`."""
        return (make_pixel_grid(Box.from_image(self.grid)) * size.xy / Size.from_image(self.grid).xy).reshape(-1, 2)


def get_feature_input_size(size: Size, patch_count: int) -> Size:
    """Return the size with about the aspect ratio of `size` that holds about `patch_count` whole patches."""
    scale = (patch_count / (size.width * size.height)) ** 0.5
    return Size(*(PATCH * int(np.clip(round(side * scale), 4, patch_count // 4)) for side in size))


def extract_region_features(
    models: ModelStore, image: ImageArray, box: Box, patch_count: int, to_image: Affine | None = None
) -> PatchFeatures:
    """Return the features of `box`. `to_image` maps the coordinates of `box` to those of `image`, if they differ."""
    canvas = Box(0, 0, *get_feature_input_size(box.size, patch_count))
    to_box = get_box_transform(canvas, box)
    matrix = to_box if to_image is None else compose_transforms(to_box, to_image)
    tokens = _compute_tokens(models, remap_antialiased(image, transform_points(matrix, make_pixel_grid(canvas))))
    basis = models.get(_compute_position_basis)
    vectors = F.normalize(tokens - tokens @ basis.T @ basis, dim=-1).cpu().numpy()
    return PatchFeatures(vectors.reshape(canvas.height // PATCH, canvas.width // PATCH, -1))


@torch.inference_mode()
def _compute_tokens(models: ModelStore, image: ImageArray) -> torch.Tensor:
    model = models.get(loaders.load_dinov2)
    states = model(to_tensor((image - _IMAGENET_MEAN) / _IMAGENET_STD))
    return torch.cat([F.normalize(model.norm(states[i])[0].float(), dim=-1) for i in (_PART_BLOCK_INDEX, -1)], -1)


def _compute_position_basis(models: ModelStore) -> torch.Tensor:
    """Return the feature directions that encode a patch's position, which would bias matches to equal positions.

    They are the principal components of the features of noise, which has no other content.
    """
    noise = np.random.default_rng(0).uniform(0.4, 0.6, (18 * PATCH, 18 * PATCH, 3)).astype(np.float32)
    tokens = _compute_tokens(models, noise).cpu()
    return torch.linalg.svd(tokens - tokens.mean(0), full_matrices=False).Vh[:_POSITION_BASIS_RANK].to(models.device)
