"""The correctors, and the strategies with which each retries a region that failed verification."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from .. import defaults
from ..crops import get_correctable_findings, plan_crops
from ..regions import AlignedPatch, AnyPatch, CropPair, Inspection, Patch, RejectedPatch
from ..utils.progress import enter_stage
from ..verification.verifier import select_patches


@dataclass(frozen=True)
class CorrectionRequest:
    """The settings of one attempt. Only generative correctors use them."""

    seed: int
    tag: str
    pack_crops: bool = False


@dataclass(frozen=True, eq=False)
class RetryStrategy:
    # Reported as `way` and `engine` of an attempt.
    name: str
    engine: str
    # Several patches for one finding are alternatives, of which verification selects one.
    propose_patches: Callable[[Inspection, CorrectionRequest], Sequence[AnyPatch]]


@dataclass(frozen=True, eq=False)
class Corrector:
    name: str
    strategies: tuple[RetryStrategy, ...]
    # Whether the result depends on the seed and the tag, so that repeating a strategy can succeed.
    generative: bool = False
    # Tried once each before `strategies`. They do not count as rounds.
    initial_strategies: tuple[RetryStrategy, ...] = ()
    pack_crops: bool = False

    def get_schedule(self, round_count: int) -> list[RetryStrategy]:
        """Return the strategies to try on one region, in order."""
        strategies = itertools.cycle(self.strategies) if self.generative else self.strategies
        return [*self.initial_strategies, *itertools.islice(strategies, round_count)]


class Paint(Protocol):
    """An image editor that returns one patch for each crop pair."""

    def __call__(self, inspection: Inspection, pairs: Sequence[CropPair], *, tag: str, seed: int) -> list[Patch]: ...


def critic(paint: Paint, resolution: int = defaults.RESOLUTION, name: str = "kontext") -> Corrector:
    """Return a generative corrector that edits crops of about `resolution` squared pixels with `paint`."""

    def propose_patches(
        inspection: Inspection, request: CorrectionRequest, context: float = 1, black_out: bool = False
    ) -> list[Patch]:
        pairs = plan_crops(inspection, resolution, context, pack=request.pack_crops)
        editor_input = _black_out_findings(inspection) if black_out else inspection
        return paint(editor_input, pairs, tag=request.tag, seed=request.seed)

    strategies = (
        RetryStrategy("as found", name, propose_patches),
        RetryStrategy("more context", name, functools.partial(propose_patches, context=2)),
        RetryStrategy("blacked out", name, functools.partial(propose_patches, black_out=True)),
    )
    return Corrector(name, strategies, generative=True)


def create_cascade(corrector: Corrector) -> Corrector:
    """Return a corrector that tries the transfer first, and calls `corrector` only for the regions that fail."""
    return replace(corrector, name="cascade", initial_strategies=TRANSFER.strategies, pack_crops=True)


def transfer_all(inspection: Inspection) -> list[AlignedPatch | RejectedPatch]:
    """Return one transfer patch for each correctable finding: the candidate that verification ranks first."""
    findings = get_correctable_findings(inspection)
    selected_patches = {}
    for is_wider, start, end in ((False, 0, 0.7), (True, 0.7, 1)):
        middle = (start + end) / 2
        with enter_stage("transfer", start, middle):
            candidates = _propose_transfers(replace(inspection, findings=tuple(findings)), is_wider=is_wider)
        with enter_stage("transfer", middle, end):
            selections = select_patches(inspection, candidates)
        selected_patches |= {each: patch for each, (patch, result) in selections.items() if result.kept or not is_wider}
        findings = [each for each, (_, result) in selections.items() if not (result.kept or each.optional)]
    return list(selected_patches.values())


def _black_out_findings(inspection: Inspection) -> Inspection:
    """Set the pixels of the findings to black. The model tends to copy a nearly correct region unchanged."""
    generated = inspection.generated.copy()
    for finding in inspection.findings:
        generated[finding.box.slices][finding.mask > 0, :3] = 0
    return replace(inspection, generated=generated)


def _propose_transfers(inspection: Inspection, *, is_wider: bool = False) -> list[AlignedPatch | RejectedPatch]:
    from ..transfer.corrector import propose_transfers

    return propose_transfers(inspection, is_wider=is_wider)


TRANSFER = Corrector(
    "transfer",
    (
        RetryStrategy("as found", "transfer", lambda inspection, _: _propose_transfers(inspection)),
        RetryStrategy("wider", "transfer", lambda inspection, _: _propose_transfers(inspection, is_wider=True)),
    ),
)
