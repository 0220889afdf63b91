"""The critic's LoRA. It is added to layer outputs and never merged into the weights.

Merging into quantized weights rounds away much of the update. `proj` also differs from an ordinary LoRA: its input is
the layer's output.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import CriticError

Stream = Literal["double", "single"]
Role = Literal["q", "k", "v", "proj"]
ROLES: dict[Stream, tuple[Role, ...]] = {"double": ("q", "k", "v", "proj"), "single": ("q", "k", "v")}


class LoraTarget(NamedTuple):
    """The projection that one pair of factors adapts."""

    stream: Stream
    block_index: int
    role: Role


class Factors(NamedTuple):
    # (rank, width) and (width, rank). The update is `up @ down`, with no further scale.
    down: Tensor
    up: Tensor


class ModelShape(NamedTuple):
    width: int
    double_blocks: int
    single_blocks: int

    @property
    def lora_targets(self) -> list[LoraTarget]:
        block_counts: dict[Stream, int] = {"double": self.double_blocks, "single": self.single_blocks}
        return [
            LoraTarget(stream, block_index, role)
            for stream, block_count in block_counts.items()
            for block_index in range(block_count)
            for role in ROLES[stream]
        ]

    def __str__(self) -> str:
        return f"width {self.width} with {self.double_blocks} double and {self.single_blocks} single blocks"


@dataclass(frozen=True, eq=False)
class CriticLoRA:
    # In the order of `ModelShape.lora_targets`.
    factors: Mapping[LoraTarget, Factors]
    # Used in error messages.
    name: str = "The LoRA"

    @property
    def shape(self) -> ModelShape:
        streams = [target.stream for target in self.factors if target.role == "q"]
        return ModelShape(len(next(iter(self.factors.values())).up), streams.count("double"), streams.count("single"))

    def require_shape(self, model_shape: ModelShape) -> None:
        if self.shape != model_shape:
            raise CriticError(
                f"{self.name} is for a Flux of {self.shape}, but the model has {model_shape}. "
                "Use the base model that it was trained on (FLUX.1 Kontext dev for the released file)."
            )

    def scale(self, strength: float) -> CriticLoRA:
        if strength == 1:
            return self
        factors = {target: Factors(down, up.float() * strength) for target, (down, up) in self.factors.items()}
        return CriticLoRA(factors, self.name)

    def fuse(self, get_layer_name: Callable[[LoraTarget], str]) -> FusedLoRA:
        """Stack the factors of targets that share a layer. They update consecutive output columns, from column 0."""
        targets_by_layer: dict[str, list[LoraTarget]] = {}
        for target in self.factors:
            targets_by_layer.setdefault(get_layer_name(target), []).append(target)
        return FusedLoRA(
            {
                name: _LayerUpdate(
                    down=torch.cat([self.factors[target].down for target in targets]),
                    up=torch.stack([self.factors[target].up.T for target in targets]),
                    reads_output=targets[0].role == "proj",
                )
                for name, targets in targets_by_layer.items()
            }
        )


class _LayerUpdate(NamedTuple):
    # (target_count * rank, width) and (target_count, rank, width)
    down: Tensor
    up: Tensor
    reads_output: bool


@dataclass(frozen=True, eq=False)
class FusedLoRA:
    """A LoRA bound to one backend's layer names. It costs two matrix products for each layer."""

    updates: Mapping[str, _LayerUpdate]

    @property
    def parameter_count(self) -> int:
        return sum(update.down.numel() + update.up.numel() for update in self.updates.values())

    def to(self, device: torch.device, dtype: torch.dtype) -> FusedLoRA:
        return FusedLoRA(
            {
                name: update._replace(down=update.down.to(device, dtype), up=update.up.to(device, dtype))
                for name, update in self.updates.items()
            }
        )

    @contextmanager
    def patch_model(self, model: nn.Module) -> Generator[None]:
        """Apply the LoRA to `model` inside the context.

        Layers are replaced instead of hooked. torch.compile guards on a layer's class but not on its hooks, so it would
        reuse a graph that was traced without the LoRA.
        """
        original_layers = {name: model.get_submodule(name) for name in self.updates}
        try:
            for name, update in self.updates.items():
                model.set_submodule(name, _LoraLayer(original_layers[name], update))
            yield
        finally:
            for name, layer in original_layers.items():
                model.set_submodule(name, layer)


class _LoraLayer(nn.Module):
    def __init__(self, layer: nn.Module, update: _LayerUpdate) -> None:
        super().__init__()
        self.layer = layer
        self.down, self.up, self.reads_output = update

    def forward(self, x: Tensor) -> Tensor:
        output = self.layer(x)
        target_count, rank, width = self.up.shape
        hidden = F.linear(output if self.reads_output else x, self.down).view(-1, target_count, rank).transpose(0, 1)
        if torch.compiler.is_compiling():
            # The compiler fuses an addition into the next kernel, but would copy the output for an in-place product.
            update = (hidden @ self.up).transpose(0, 1).reshape(*output.shape[:-1], -1)
            return output + F.pad(update, (0, output.shape[-1] - update.shape[-1]))
        columns = output[..., : target_count * width].view(-1, target_count, width)
        columns.transpose(0, 1).baddbmm_(hidden, self.up)
        return output
