"""Training hyperparameters and the small model's architecture. The field names are released flags and JSON keys."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from typing import Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from .. import defaults
from ..errors import CriticError

DEFAULT_RANK = 128


class TrainingConfig(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The defaults are the paper's. A field with a description is a numeric flag of `critic train`."""

    steps: PositiveInt = Field(default=20_000, description="optimizer steps")
    batch: PositiveInt = Field(default=8, description="samples per step, over all processes")
    micro_batch: PositiveInt = Field(default=1, description="maximum samples per forward pass")
    learning_rate: PositiveFloat = Field(default=1e-4, description="peak learning rate of AdamW")
    warmup_steps: NonNegativeInt = Field(default=0, description="initial steps of linear learning rate warmup")
    decay_steps: NonNegativeInt = Field(default=0, description="final steps of linear learning rate decay")
    alignment_weight: NonNegativeFloat = Field(default=1.0, description="weight of the attention alignment loss")
    seed: NonNegativeInt = Field(default=defaults.SEED, description="seed of the sample order, noise and new weights")
    save_every: PositiveInt = Field(default=500, description="steps between checkpoints and validation images")
    validation_steps: PositiveInt = Field(default=defaults.STEPS, description="sampling steps per validation image")
    # None selects bf16 on a device that supports it natively.
    mixed_precision: Literal["bf16", "no"] | None = None
    gradient_checkpointing: bool = True

    def get_learning_rate(self, step: int) -> float:
        warmup_factor = (step + 1) / max(self.warmup_steps, 1)
        decay_factor = (self.steps - step) / max(self.decay_steps, 1)
        return self.learning_rate * min(warmup_factor, 1, decay_factor)


class SmallModelConfig(BaseModel, frozen=True, extra="forbid", strict=True):
    """The architecture for `--from-scratch`. Checkpoints store it under the metadata key `sizes`."""

    heads: PositiveInt = 4
    head_width: int = Field(default=32, ge=16, multiple_of=16)
    double_blocks: PositiveInt = 2
    single_blocks: PositiveInt = 2
    text_length: int = Field(default=4, ge=2)
    text_width: PositiveInt = 32
    # 0 omits the detail encoder.
    encoder_depth: NonNegativeInt = 1
    encoder_width: PositiveInt = 32
    encoder_image_size: PositiveInt = 32
    encoder_patch_size: PositiveInt = 8

    @model_validator(mode="after")
    def _check_patch_size(self) -> Self:
        if self.encoder_image_size < self.encoder_patch_size:
            raise ValueError(f"encoder_image_size must be at least encoder_patch_size={self.encoder_patch_size}")
        return self

    @classmethod
    def parse_json(cls, text: str) -> SmallModelConfig:
        with convert_validation_error(f"model sizes (a JSON object with keys from {', '.join(cls.model_fields)})"):
            return cls.model_validate_json(text)


@contextmanager
def convert_validation_error(subject: str) -> Generator[None]:
    """Raise a pydantic `ValidationError` as a one-line `CriticError` that names the field and its value."""
    try:
        yield
    except ValidationError as error:
        details = error.errors()[0]
        field_prefix = "".join(f"{name}={details['input']!r}: " for name in details["loc"][:1])
        raise CriticError(f"Invalid {subject}: {field_prefix}{details['msg']}.") from None
