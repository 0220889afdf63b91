"""The documentation refers only to files and headings that exist."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
SOURCE_PATH_PATTERN = re.compile(r"(?<![\w/.-])(?:benchmarks|critic_core|nodes|samples|scripts|tests)/[\w/-]+\.\w+")


def get_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_no_broken_reference(page):
    text = page.read_text("utf-8")
    broken = [path for path in SOURCE_PATH_PATTERN.findall(text) if not (REPOSITORY / path).exists()]
    for path, anchor in LINK_PATTERN.findall(text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
