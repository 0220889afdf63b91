"""The coordinator of `critic fix --interactive`. It shows each step's image, and reads yes, no, a box or a tag."""

from __future__ import annotations

import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from .. import images, vlm
from ..agent.correction_loop import Coordinator, Ruling
from ..agent.inspection import Assistant, localize_findings
from ..compositing.blending import blend_patches
from ..detection.annotations import create_box_findings, parse_box, parse_boxes
from ..errors import CriticError
from ..imaging.geometry import Box, Size
from ..imaging.types import ImageArray
from ..regions import AlignedPatch, Correspondence, Finding, Inspection
from ..reporting.report import Outcome, Region
from ..reporting.visualization import draw_preview, draw_sheet, draw_source_preview
from .console import print_line

_NUMBER = r"-?\d+(?:\.\d+)?"
_BOX = re.compile(rf"[\[(]?\s*{_NUMBER}(?:[\s,]+{_NUMBER}){{3}}\s*[\])]?")


@dataclass(frozen=True)
class Reply:
    is_yes: bool = False
    boxes: tuple[Box, ...] = ()
    tag: str = ""

    @classmethod
    def parse(cls, text: str, bounds: Box) -> Reply:
        """Parse one line of input. If it contains a box, its words are ignored."""
        if matches := _BOX.findall(text):
            return cls(boxes=tuple(parse_box(parse_boxes(match)[0], bounds) for match in matches))
        words = text.strip()
        if words.lower() in ("y", "yes", "n", "no"):
            return cls(is_yes=words.lower().startswith("y"))
        if not any(map(str.isalpha, words)):
            raise CriticError("Answer yes, no, a box as x0, y0, x1, y1, or a tag in words.")
        return cls(tag=words)


class TerminalCoordinator(Coordinator):
    automatic = False

    def __init__(self, assistant: Assistant | None) -> None:
        self._assistant = assistant
        self._image_directory = tempfile.TemporaryDirectory(prefix="critic-steps-")
        self._step_count = 0

    def on_findings(self, inspection: Inspection) -> Inspection:
        while True:
            self._show_image(draw_preview(inspection))
            for number, finding in enumerate(inspection.findings, 1):
                note = " (doubtful: unchanged unless you give its box)" if finding.doubtful else ""
                print_line(f"  {number}. {list(finding.box)} {finding.reason}{note}", sys.stderr)
            question = "Repair these regions?" if inspection.findings else f"Accept the status {inspection.status}?"
            boxes = self._request_boxes(question, inspection.generated)
            if boxes is None:
                return inspection
            if not boxes:
                reason = "the user refused the findings; give the box of any defect"
                return replace(inspection, status="needs_review", findings=(), reason=reason)
            findings = create_box_findings(boxes, Size.from_image(inspection.generated))
            inspection = replace(inspection, status="defects", findings=findings, reason="")

    def on_sources(self, inspection: Inspection) -> Inspection:
        findings = [each if each.doubtful else self._confirm_source(inspection, each) for each in inspection.findings]
        return replace(inspection, findings=tuple(findings))

    def on_repair(self, inspection: Inspection, patch: AlignedPatch) -> Ruling:
        regions = tuple(Region(finding, "fixed") for finding in patch.findings)
        image, mask = blend_patches(inspection.generated, [patch])
        self._show_image(draw_sheet(Outcome(inspection, image, mask, regions, patch.engine)))
        reply = _read_reply("Keep this repair? A box or a tag repeats it with that box or tag.", inspection.generated)
        if not reply.boxes:
            return Ruling(reply.is_yes, tag=reply.tag or None)
        findings = create_box_findings([Box.union(reply.boxes)], Size.from_image(inspection.generated))
        located = self.on_sources(localize_findings(replace(inspection, findings=findings), assistant=self._assistant))
        return Ruling(accepted=False, finding=located.findings[0])

    def _confirm_source(self, inspection: Inspection, finding: Finding) -> Finding:
        view = finding.source.view if finding.source else 0
        while True:
            self._show_image(draw_source_preview(inspection, finding))
            location = f"is at {list(finding.source.box)} in" if finding.source else "was not found in"
            question = f"{list(finding.box)} {location} view {view}. Is that correct?"
            boxes = self._request_boxes(question, inspection.references[view])
            if boxes is None:
                return finding
            if not boxes:
                return replace(finding, source=None)
            finding = replace(finding, source=Correspondence.from_boxes(finding.box, view, Box.union(boxes)))

    def _request_boxes(self, question: str, image: ImageArray) -> tuple[Box, ...] | None:
        """Return None for yes, or else the replacement boxes. There are none if the user wants no change."""
        reply = _read_reply(question, image)
        if reply.is_yes:
            return None
        while True:
            if reply.tag and self._assistant and (box := vlm.ground(self._assistant.model, image, reply.tag)):
                return (box,)
            if reply.boxes:
                return reply.boxes
            if reply.tag:
                print_line("The VLM gave no box for that." if self._assistant else "A tag needs --vlm.", sys.stderr)
            reply = _read_reply("Give a box or a tag, or answer no to change nothing.", image)
            if not (reply.tag or reply.boxes or reply.is_yes):
                return ()

    def _show_image(self, pixels: ImageArray) -> None:
        self._step_count += 1
        path = Path(self._image_directory.name, f"step-{self._step_count}.png")
        images.write(path, pixels)
        print_line(f"Look at {path}", sys.stderr)
        if sys.stdin.isatty():
            with Image.open(path) as image:
                image.show()


def _read_reply(question: str, image: ImageArray) -> Reply:
    width, height = Size.from_image(image)
    while True:
        print(f"{question} [yes / no / x0,y0,x1,y1 in {width}x{height} / a tag] ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise KeyboardInterrupt
        try:
            return Reply.parse(line, Box.from_image(image))
        except CriticError as error:
            print_line(str(error), sys.stderr)
