"""The correction loop: correct, verify and retry until every region is repaired or has no attempts left."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from .. import defaults
from ..compositing.patch_alignment import align_patch
from ..regions import AlignedPatch, Finding, Inspection
from ..reporting.report import Outcome, Region
from ..utils.progress import enter_stage
from .correctors import TRANSFER, CorrectionRequest, Corrector, RetryStrategy
from .inspection import is_overlapping
from .optional_findings import find_suspects
from .outcome import RepairSession, is_user_directed, record_attempt


@dataclass(frozen=True)
class Ruling:
    """A person's answer to a repair. A refused region is retried with `finding` or `tag`, where one is given."""

    accepted: bool
    finding: Finding | None = None
    tag: str | None = None


class Coordinator:
    """Reviews the result of each step. This base class accepts everything."""

    # Whether defects that the inspection of the repaired image finds are corrected too.
    automatic = True

    def on_findings(self, inspection: Inspection) -> Inspection:
        return inspection

    def on_sources(self, inspection: Inspection) -> Inspection:
        return inspection

    def on_repair(self, inspection: Inspection, patch: AlignedPatch) -> Ruling:
        return Ruling(accepted=True)


@dataclass(eq=False)
class _RegionState:
    region: Region
    remaining_strategies: list[RetryStrategy]
    tag: str


@dataclass(frozen=True)
class CorrectionLoop:
    corrector: Corrector
    round_count: int = defaults.ROUNDS
    seed: int = defaults.SEED
    feather: int = defaults.FEATHER
    # Gets one attempt at each region after the last attempt of `corrector`.
    fallback: Corrector | None = None
    coordinator: Coordinator = field(default_factory=Coordinator)

    def run(self, inspection: Inspection, tag: str) -> Outcome:
        """Correct the findings of `inspection`. `tag` names the product in a generative corrector's prompt."""
        session = RepairSession(inspection)
        states = [self._create_state(finding, self.round_count, tag) for finding in inspection.findings]
        # Regions that the user chose are the only ones that may change.
        may_add_regions = self.coordinator.automatic and not is_user_directed(inspection)
        may_add_suspects = may_add_regions and TRANSFER.strategies[0] in self.corrector.get_schedule(1)
        round_number = 0
        # The number of rounds is unknown, so each step advances the progress by half of what remains.
        stages = ((1 - 0.5**index, 1 - 0.5 ** (index + 1)) for index in range(2**16))
        while any(state.remaining_strategies for state in states):
            while pending := [state for state in states if state.remaining_strategies]:
                round_number += 1
                with enter_stage("correct", *next(stages)):
                    for group in _group_by_strategy(pending):
                        self._attempt_group(session, group, round_number)
                    # A verified repair confirms that the image is faulty.
                    if may_add_suspects and any(state.region.changed for state in states):
                        may_add_suspects = False
                        suspects = find_suspects(replace(inspection, generated=session.image))
                        if group := [self._create_state(finding, 1, tag) for finding in suspects]:
                            self._attempt_group(session, group, round_number)
                            states += group
            remaining_rounds = self.round_count + len(self.corrector.initial_strategies) - round_number
            with enter_stage("check the result", *next(stages)):
                final_inspection = session.reinspect()
            if final_inspection and may_add_regions and remaining_rounds > 0:
                states += [
                    self._create_state(finding, min(remaining_rounds, self.round_count), tag)
                    for finding in final_inspection.findings
                    if not any(
                        is_overlapping(finding.box, state.region.finding.box)
                        for state in states
                        if state.region.changed or not state.region.finding.optional
                    )
                ]
        regions = [state.region for state in states]
        return session.build_outcome(regions, self.corrector.name, tag if self.corrector.generative else None)

    def _create_state(self, finding: Finding, round_count: int, tag: str) -> _RegionState:
        region = Region.from_finding(finding)
        strategies = [
            *self.corrector.get_schedule(round_count),
            *(self.fallback.strategies[:1] if self.fallback else ()),
        ]
        if finding.optional:
            strategies = list(TRANSFER.strategies[:1])
        return _RegionState(region, strategies if region.verdict == "found" else [], tag)

    def _attempt_group(self, session: RepairSession, group: Sequence[_RegionState], round_number: int) -> None:
        """Apply the next strategy of `group`, which its regions share, and update their states."""
        strategy = group[0].remaining_strategies[0]
        states = {state.region.finding: state for state in group}
        inspection = replace(session.inspection, generated=session.image, findings=tuple(states))
        request = CorrectionRequest(self.seed + round_number - 1, group[0].tag, self.corrector.pack_crops)
        with enter_stage("correct", 0, 0.7):
            proposals = strategy.propose_patches(inspection, request)
        with enter_stage("verify", 0.7, 1):
            aligned = [align_patch(session.image, patch, self.feather) for patch in proposals]
            verified_patches, results = session.verify_patches(inspection.findings, aligned)

        rulings = [(patch, self.coordinator.on_repair(inspection, patch)) for patch in verified_patches]
        refused_findings = {finding for patch, ruling in rulings if not ruling.accepted for finding in patch.findings}
        for finding, state in states.items():
            result = results[finding]
            if finding in refused_findings:
                result = replace(result, kept=False, reason="refused by the user")
            state.region = record_attempt(state.region, result, round_number, strategy.engine, strategy.name)
            state.remaining_strategies = [] if result.kept else state.remaining_strategies[1:]
        for patch, ruling in rulings:
            if not ruling.accepted and (ruling.finding or ruling.tag):
                self._restart_regions([states[finding] for finding in patch.findings], ruling)
        session.apply_patches([patch for patch, ruling in rulings if ruling.accepted])

    def _restart_regions(self, states: Sequence[_RegionState], ruling: Ruling) -> None:
        """Reset the strategies of a refused patch's regions. `ruling.finding` replaces all of those regions."""
        for index, state in enumerate(states):
            if ruling.finding and index:
                state.region = replace(state.region, verdict="skipped")
                state.remaining_strategies = []
                continue
            finding = ruling.finding or state.region.finding
            initial = self._create_state(finding, self.round_count, ruling.tag or state.tag)
            state.region = replace(initial.region, attempts=state.region.attempts)
            state.remaining_strategies = initial.remaining_strategies
            state.tag = initial.tag


def _group_by_strategy(states: Iterable[_RegionState]) -> list[list[_RegionState]]:
    """Group regions by their next strategy and tag, so that neighbors share a crop."""
    groups: dict[tuple[RetryStrategy, str], list[_RegionState]] = {}
    for state in states:
        groups.setdefault((state.remaining_strategies[0], state.tag), []).append(state)
    return list(groups.values())
