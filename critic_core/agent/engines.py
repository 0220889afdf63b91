"""The generative correctors on diffusers. Their libraries are imported when a model is loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import defaults
from ..regions import CropPair, Inspection, Patch
from ..utils.validation import check_range
from .correctors import Corrector, Paint, create_cascade, critic

if TYPE_CHECKING:
    from ..kontext.corrector import Mode


def kontext(
    base: str | Path | None = None,
    lora: str | Path | None = None,
    detail_encoder: str | Path | None = None,
    *,
    steps: int = defaults.STEPS,
    guidance: float = defaults.GUIDANCE,
    mode: Mode = defaults.MODE,
    resolution: int = defaults.RESOLUTION,
    strength: float = defaults.STRENGTH,
    additive_seed: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    compiled: bool = False,
    lazy: bool = False,
) -> Corrector:
    """Return the critic on FLUX.1 Kontext. It is loaded now, or if `lazy` when a region first needs it."""
    from ..kontext.corrector import SamplingConfig, correct_crops

    config = SamplingConfig(steps=steps, guidance=guidance, mode=mode)

    def load_editor() -> Paint:
        from ..kontext.diffusers_backend.loading import load_kontext

        backend = load_kontext(
            base,
            lora,
            detail_encoder,
            strength=strength,
            additive_seed=additive_seed,
            device=device,
            dtype=dtype,
            compiled=compiled,
        )
        return functools.partial(correct_crops, backend, config=config)

    return _create_corrector("kontext", load_editor, resolution, lazy)


def klein(
    base: str | Path | None = None,
    *,
    steps: int = defaults.KLEIN_STEPS,
    resolution: int = defaults.RESOLUTION,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    compiled: bool = False,
    lazy: bool = False,
) -> Corrector:
    """Return a corrector on FLUX.2 klein 4B. It is loaded now, or if `lazy` when a region first needs it."""
    from ..diffusion.sampling import require_step_count
    from ..klein.corrector import correct_crops

    require_step_count(steps)

    def load_editor() -> Paint:
        from ..klein.diffusers_backend import load_klein

        backend = load_klein(base, device=device, dtype=dtype, compiled=compiled)
        return functools.partial(correct_crops, backend, steps=steps)

    return _create_corrector("klein", load_editor, resolution, lazy)


def cascade(corrector: Corrector | None = None) -> Corrector:
    """Return a corrector that tries the transfer first, and then `corrector` (default: `klein(lazy=True)`)."""
    return create_cascade(corrector or klein(lazy=True))


def _create_corrector(name: str, load_editor: Callable[[], Paint], resolution: int, lazy: bool) -> Corrector:
    check_range("resolution", resolution, defaults.MIN_RESOLUTION, defaults.MAX_RESOLUTION)
    get_editor = functools.cache(load_editor)
    if not lazy:
        get_editor()

    def paint(inspection: Inspection, pairs: Sequence[CropPair], *, tag: str, seed: int) -> list[Patch]:
        return get_editor()(inspection, pairs, tag=tag, seed=seed) if pairs else []

    return critic(paint, resolution, name)
