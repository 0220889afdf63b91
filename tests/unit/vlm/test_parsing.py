import pytest

from critic_core.errors import CriticError
from critic_core.imaging.geometry import Box, Size
from critic_core.vlm.interface import TruncatedReply, select_convention
from critic_core.vlm.parsing import MAX_BOXES, parse_boxes, parse_tag, parse_yes_no

IMAGE_SIZE = Size(2000, 1000)
VIEW_SIZE = Size(980, 490)
FIRST_BOX = Box(200, 200, 600, 400)
SECOND_BOX = Box(1000, 500, 1200, 600)


def parse_reply(reply):
    return parse_boxes(reply, "thousandths", VIEW_SIZE, IMAGE_SIZE)


@pytest.mark.parametrize(
    ("model_name", "reply"),
    [
        ("Qwen/Qwen3-VL-8B-Instruct", "[100,200,300,400]"),
        ("qwen3-vl:4b", "[100,200,300,400]"),
        ("Qwen/Qwen2-VL-7B-Instruct", "<|box_start|>(100,200),(300,400)<|box_end|>"),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "[98,98,294,196]"),
        ("qwen2_5_vl", "[98,98,294,196]"),
        ("gemini-2.5-flash", "[200,100,400,300]"),
    ],
)
def test_select_convention_follows_model_name(model_name, reply):
    assert parse_boxes(reply, select_convention(model_name), VIEW_SIZE, IMAGE_SIZE).boxes == (FIRST_BOX,)


def test_select_convention_prefers_requested_value():
    assert select_convention("Qwen3-VL", "pixels") == "pixels"
    with pytest.raises(CriticError, match="percent"):
        select_convention("Qwen3-VL", "percent")


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n[{"bbox_2d": [100, 200, 300, 400], "label": "a"},\n{"bbox_2d": [500, 500, 600, 600]}]\n```',
        "[[100, 200, 300, 400], [500, 500, 600, 600]]",
        '[{"bbox_2d": [100, 200, 300, 400,],}, {"bbox_2d": [500.0, 500, 600, 600]},]',
        "I see [300, 400, 100, 200], again [100, 200, 300, 400], and [500, 500, 600, 600].",
        '{"defects": [{"box": ["100", "200", "300", "400"]}, {"region": [500, 500, 600, 600]}]}',
    ],
)
def test_parse_boxes_accepts_common_formats(reply):
    answer = parse_reply(reply)
    assert answer.boxes == (FIRST_BOX, SECOND_BOX)
    assert answer.complete


@pytest.mark.parametrize(
    "extra",
    [
        '"confidence": 0.9',
        '"point_2d": [150, 250]',
        '"reference_bbox": [5, 5, 60, 60]',
        '"reference": {"bbox_2d": [5, 5, 60, 60], "label": "other"}',
        '"note": "reads } [5 ml"',
    ],
)
@pytest.mark.parametrize("template", ['[{%s, "bbox_2d": BOX, "label": "a"}]', '[{"label": "a", "bbox_2d": BOX, %s}]'])
def test_parse_boxes_ignores_extra_keys(template, extra):
    answer = parse_reply(template.replace("BOX", "[100, 200, 300, 400]") % extra)
    assert (answer.boxes, answer.labels, answer.complete) == ((FIRST_BOX,), ("a",), True)


@pytest.mark.parametrize(
    "template",
    [
        "<think>THOUGHT</think>ANSWER",
        "THOUGHT</think>\n\nANSWER",
        "<think>THOUGHT</think><answer><|begin_of_box|>ANSWER<|end_of_box|></answer>",
        "<thinking>THOUGHT</thinking>ANSWER",
        "<thought>THOUGHT</thought>ANSWER",
        "[THINK]THOUGHT[/THINK]ANSWER",
        "◁think▷THOUGHT◁/think▷ANSWER",
        "<|channel>thought\nTHOUGHT<channel|>ANSWER",
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_parse_boxes_ignores_reasoning(template, repeat_count):
    reply = template.replace("THOUGHT", "Perhaps [1, 2, 30, 40]? " * repeat_count)
    answer = parse_reply(reply.replace("ANSWER", "[[100, 200, 300, 400]]"))
    assert (answer.boxes, answer.complete) == ((FIRST_BOX,), True)
    assert parse_reply(reply.replace("ANSWER", "[]")).clean


def test_parse_boxes_keeps_each_label_with_its_box():
    reply = (
        '[{"label": "a", "bbox_2d": [1, 2, 30, 40]}, {"bbox_2d": [5, 5, 60, 60]}, {"bbox_2d": [7,7,9,9], "label": "c"}]'
    )
    assert parse_reply(reply).labels == ("a", "", "c")


@pytest.mark.parametrize(
    "suffix",
    ['{"bbox_2d": [500, 500, 600, 6', "[1, 2, 3]]", "[1, 2, 3, 4, 5]]", "[5, 5, 5, 9]]", '{"bbox_2d": null}]'],
)
def test_parse_boxes_keeps_valid_box_before_invalid_one(suffix):
    answer = parse_reply('[{"bbox_2d": [100, 200, 300, 400]}, ' + suffix)
    assert answer.boxes == (FIRST_BOX,)
    assert not answer.complete


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Both look the same.",
        "I cannot see an image. []",
        "[",
        "[2000, 2000, 3000, 3000]",
        "[{}]",
        "<think>[]",
        "<think>Perhaps [1, 2, 30, 40]",
        "<think>[]</think>",
        "[]<think>Or perhaps",
        TruncatedReply("[]"),
        pytest.param('{"a":' * 4000, id="deeply nested"),
    ],
)
def test_parse_boxes_does_not_report_unreadable_reply_as_clean(reply):
    answer = parse_reply(reply)
    assert not answer.boxes
    assert not answer.clean


@pytest.mark.parametrize("reply", ["[]", "```json\n[ ]\n```"])
def test_parse_boxes_reports_empty_list_as_clean(reply):
    assert parse_reply(reply).clean


def test_parse_boxes_clips_to_image():
    assert parse_reply("[-50, 900, 100, 1200]").boxes == (Box(0, 900, 200, 1000),)


def test_parse_boxes_limits_reply_length():
    answer = parse_reply("".join(f"[0, 0, {index % 900 + 9}, 50]," for index in range(50_000)))
    assert len(answer.boxes) == MAX_BOXES
    assert not answer.complete
    assert not parse_reply("[]" + " " * 10**6 + "[1, 2, 3, 4]").clean


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" Bottle.", "bottle"),
        ('"Running shoe"\nIt has laces.', "running shoe"),
        ("The object is a T-shirt. It is red.", "t-shirt"),
        ("apple", "apple"),
        ("<think>A can?</think>Jar", "jar"),
        (TruncatedReply("A bottle. It is ma"), "bottle"),
        (TruncatedReply("A bot"), None),
        ("<think>A can.", None),
        ("I am sorry but I cannot help with that", None),
        ("[1, 2]", None),
        ("", None),
    ],
)
def test_parse_tag_returns_short_noun_phrase(reply, expected):
    assert parse_tag(reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("**Yes**, it is.", True), ("1. No", False), ("Nothing, yes", None), ("<think>Yes?</think>No", False)],
)
def test_parse_yes_no_reads_first_word(reply, expected):
    assert parse_yes_no(reply) is expected
