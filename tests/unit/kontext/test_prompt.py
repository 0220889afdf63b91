import pytest
from support.models import files
from support.models.tensors import SPEC
from transformers import AutoTokenizer

from critic_core.errors import CriticError
from critic_core.imaging.buckets import get_buckets, get_nearest_bucket
from critic_core.imaging.geometry import Size
from critic_core.kontext.prompt import TRIGGER_IDS, PromptTemplate, tokenize_clip, tokenize_t5


@pytest.fixture(scope="module")
def t5():
    return AutoTokenizer.from_pretrained(files.get_kontext_directory("narrow") / "tokenizer_2")


@pytest.fixture(scope="module")
def clip():
    return AutoTokenizer.from_pretrained(files.get_kontext_directory("narrow") / "tokenizer")


@pytest.mark.oracle
@pytest.mark.parametrize("prompt", SPEC["t5_token_ids"])
def test_tokenize_t5_matches_reference_ids(t5, prompt):
    expected = SPEC["t5_token_ids"][prompt]
    assert tokenize_t5(PromptTemplate.parse(prompt), t5) == expected + [0] * (512 - len(expected))


@pytest.mark.parametrize("tag", ["product", "", "  product\n"])
def test_from_tag_defaults_to_training_prompt(tag):
    assert PromptTemplate.from_tag(tag).text == next(iter(SPEC["t5_token_ids"]))


@pytest.mark.parametrize("tag", ["bottle", "very " * 39 + "long"])
def test_tokenize_clip_matches_stock_tokenizer(clip, tag):
    template = PromptTemplate.from_tag(tag)
    assert (
        tokenize_clip(template, clip)
        == clip(template.text, padding="max_length", max_length=77, truncation=True).input_ids
    )


@pytest.mark.parametrize("tag", ["IMG2", "IMG1 IMG2", "</s>", "<pad>", "<extra_id_0>", "<|endoftext|>", "{x}"])
def test_tag_adds_no_trigger_or_special_token(t5, clip, tag):
    ids = tokenize_t5(PromptTemplate.from_tag(tag), t5)
    text_ids = ids[: ids.index(1)]
    assert [token for token in text_ids if token >= 32000 or token == 0] == list(TRIGGER_IDS)
    assert text_ids[-1] == TRIGGER_IDS[1]
    clip_ids = tokenize_clip(PromptTemplate.from_tag(tag), clip)
    assert clip.decode(clip_ids[: clip_ids.index(clip.eos_token_id)]).replace(" ", "").endswith("inimg2")


def test_from_tag_rejects_long_tag():
    with pytest.raises(CriticError, match="limit is 200"):
        PromptTemplate.from_tag("x" * 201)


def test_parse_requires_ordered_triggers():
    with pytest.raises(CriticError, match="IMG1 and then IMG2"):
        PromptTemplate.parse("make IMG2 like IMG1")


def test_buckets_are_token_aligned_and_match_aspect_ratio():
    assert len(get_buckets()) == 17
    assert get_nearest_bucket(Size(300, 700)) == Size(672, 1568)
    assert get_nearest_bucket(Size(600, 400)) == Size(1248, 832)
    assert get_nearest_bucket(Size(99, 100), resolution=64) == Size(64, 64)
    assert all(side % 16 == 0 for size in get_buckets(100) for side in size)
