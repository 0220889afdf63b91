import io
import sys

import pytest
from PIL import Image
from support.command import read_pixels, read_values, run_with_boxes
from support.images import BOTTOM, TOP, draw_label, get_max_abs_error

from critic_core import images

pytestmark = pytest.mark.usefixtures("label_files")


@pytest.mark.parametrize(
    ("answers", "expected_verdicts"),
    [
        (["yes", "y", "yes"], [(TOP, "fixed")]),
        (["no", "no"], []),
        (["yes", "no", "no"], [(TOP, "not_located")]),
        (["yes", "yes", "no", "no", "no"], [(TOP, "rolled_back")]),
        (
            ["5,5,5,5", "?!", "the lid", "the word [246, 216, 390, 248]", "yes", "246 216 390 248", "yes", "yes"],
            [(BOTTOM, "fixed")],
        ),
    ],
    ids=["accept", "refuse the findings", "refuse the reference box", "refuse the repairs", "box overrides words"],
)
def test_coordinator_takes_yes_no_box_or_tag(answers, expected_verdicts, monkeypatch, capsys):
    generated = draw_label("LEWQN", "TQNIG")
    images.write("generated.png", generated)
    shown_sizes = []

    class RecordingInput(io.StringIO):
        def readline(self):
            lines = capsys.readouterr().err.splitlines()
            shown_sizes.extend(Image.open(line[8:]).size for line in lines if line.startswith("Look at "))
            return super().readline()

    monkeypatch.setattr(sys, "stdin", RecordingInput("\n".join(answers) + "\n"))
    run_with_boxes("fix reference.png generated.png --interactive --report report.jsonl")
    assert shown_sizes
    assert [(tuple(each["box"]), each["verdict"]) for each in read_values("regions")[0]] == expected_verdicts
    for box in (TOP, BOTTOM):
        is_changed = get_max_abs_error(read_pixels("generated.fixed.png"), generated, box) > 0
        assert is_changed == ((box, "fixed") in expected_verdicts)
